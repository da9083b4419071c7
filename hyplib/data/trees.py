"""A taxonomy: named nodes under one nameless root, read from paths such as animal > bird > owl."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

from hyplib.data.parsers.chains import ARROW, HIERARCAPS, Chain, chains, split_paths
from hyplib.data.parsers.rows import Table, as_file, open_text
from hyplib.data.readers import is_lines, passed_over, read_rows, read_texts
from hyplib.data.records import Record
from hyplib.errors import HyplibError, file_error
from hyplib.text.captions import normalised

MAX_NODES = 100_000
_NUMBERED = re.compile(r"\d+ - ")  # as in Google's taxonomy "with ids"


def _key(path: Iterable[str]) -> Chain:
    return tuple(normalised(name.replace("_", " ")) for name in path)


class Tree:
    """Nodes are numbered depth first from the root, 0. So those under a node follow it, and so do their leaves.

    Under one parent, names that differ only in case or spacing are one node, in its first spelling.
    """

    def __init__(self, paths: Iterable[Sequence[str]]) -> None:
        root: dict[str, Any] = {}
        for path in dict.fromkeys(map(tuple, paths)):
            children = root
            for key, name in zip(_key(path), path, strict=True):
                children = children.setdefault(key, (name, {}))[1]
        self.paths: list[Chain] = []
        self.parents: list[int] = []  # the root's is itself
        self.leaves: list[int] = []
        self.spans: list[tuple[int, int]] = []  # where in `leaves` each node's own start and stop
        self._add((), root, 0)
        if len(self.leaves) < 2:
            raise HyplibError("a tree needs two or more leaves. Write one path a line, as in: animal > bird > owl.")
        self.numbers = {_key(path): node for node, path in enumerate(self.paths)}

    def _add(self, path: Chain, children: dict[str, Any], parent: int) -> None:
        node, start = len(self.paths), len(self.leaves)
        if node > MAX_NODES:
            raise HyplibError(f"the tree has more than {MAX_NODES:,} nodes, which is the limit. Use a branch of it.")
        self.paths.append(path)
        self.parents.append(parent)
        self.spans.append((start, start))
        self.leaves += [] if children else [node]
        for name, below in children.values():
            self._add((*path, name), below, node)
        self.spans[node] = start, len(self.leaves)

    def lineage(self, node: int) -> list[int]:
        """The node and those above it, up to the root."""
        return list(accumulate(self.paths[node], lambda below, _: self.parents[below], initial=node))

    def leaf_names(self) -> list[str]:
        """Each leaf's name, after as many of its parents' as tell it from the other leaves: "Women Shoes"."""
        paths = [self.paths[leaf] for leaf in self.leaves]
        endings = Counter(key[i:] for key in map(_key, paths) for i in range(len(key)))
        starts = (max((i for i in range(len(x)) if endings[_key(x[i:])] == 1), default=0) for x in paths)
        return [" ".join(path[start:]) for path, start in zip(paths, starts, strict=True)]

    def truths(self, records: Sequence[Record]) -> list[list[int]]:
        """Each photo's true nodes: the ends of its chains, or else the node that its label names."""
        named, leaves = defaultdict(list), set(self.leaves)
        for key, node in self.numbers.items():
            named[key[-1:]].append(node)

        def node_of(photo: str, path: Chain, nodes: list[int]) -> int:
            if len(nodes := [node for node in nodes if node in leaves] or nodes) != 1:
                cause = "names several nodes" if nodes else "is not in the tree"
                raise HyplibError(f"{photo}: {' > '.join(path)!r} {cause}. Give its whole path, as its chain.")
            return nodes[0]

        found = []
        for record in records:
            label = (record.label or "",)
            ends = [(x, [self.numbers[_key(x)]] if _key(x) in self.numbers else []) for x in record.chains]
            found.append([node_of(record.image, *end) for end in ends or [(label, named[_key(label)])]])
        return found


def _lines(path: Path, lines: Iterable[Any]) -> list[Record]:
    numbered = [(row, x) for row, x in enumerate(lines, 1) if str(x).strip() and not str(x).startswith("#")]
    if all(_NUMBERED.match(str(x)) for _, x in numbered):
        numbered = [(row, _NUMBERED.sub("", x, 1)) for row, x in numbered]
    rows = [Record("", row=row, chains=chains(x if isinstance(x, str) else [list(x)])) for row, x in numbered]
    split_paths(path, rows, one_a_row=True)
    depths = [max(map(len, row.chains), default=0) for row in rows]
    if max(depths, default=0) < 2 and len({re.match(r"\s*", str(x))[0] for _, x in numbered}) > 1:  # type: ignore[index]
        raise file_error(path, 0, "its lines are indented. Write each as a whole path, as in: animal > bird > owl.")
    stands_apart = len(rows) > 2 and rows[1].row > rows[0].row + 1 and rows[-1].row - rows[1].row == len(rows) - 2
    if stands_apart and depths[0] == 1 and rows[1].chains[0][:1] != rows[0].chains[0]:
        raise file_error(path, rows[0].row, "this may be a title. Put # before it, or remove the empty line below it.")
    return rows


def _is_listed(source: Table) -> bool:
    return isinstance(source, list | tuple) and all(isinstance(x, str | list | tuple) for x in source)


def read_tree(source: Table) -> Tree:
    """From a text file of one path a line, a list of paths, or a manifest's chains or else its labels."""
    if isinstance(source, Tree):
        return source
    if _is_listed(source):
        rows = _lines(Path("the tree"), source)
    elif is_lines(path := as_file(source)):
        with open_text(path) as file:
            rows = _lines(path, file)
    else:
        rows = read_rows(path, None)[1]
        if not any(row.chains or row.label for row in rows):
            raise file_error(path, 0, f"a tree needs a column named chain. {passed_over(path)}".strip())
    return Tree([chain for row in rows for chain in row.chains] or [(row.label,) for row in rows if row.label])


def holds_tree(source: Table) -> bool:
    """Whether these are paths, and not loose texts. HierarCaps' chains are loose, as its benchmark defines."""
    if _is_listed(source):
        lines = [x if isinstance(x, str) else " > ".join(x) for x in source]
    elif is_lines(path := as_file(source)):
        lines = read_texts(path)
    else:
        name, rows, _ = read_rows(path, None)
        return name != HIERARCAPS and len({chain for row in rows for chain in row.chains if chain[1:]}) > 1
    return len(lines) > 1 and 2 * sum(bool(ARROW.search(x) or re.search(r"[|/\\\t]", x)) for x in lines) > len(lines)
