"""A taxonomy: named nodes under one nameless root, read from paths such as animal > bird > owl."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from hyplib.data.parsers.chains import HIERARCAPS, Chain
from hyplib.data.parsers.memory import Table, as_file
from hyplib.data.parsers.rows import open_text
from hyplib.data.parsers.taxonomies import lines_state_levels, paths_in_lines, paths_in_rank_table
from hyplib.data.readers import ignored_data_hint, is_plain_text, read_rows
from hyplib.data.records import Record
from hyplib.errors import HyplibError, file_error
from hyplib.text.captions import normalised

MAX_NODES = 100_000


def _key(path: Iterable[str]) -> Chain:
    """The form in which two paths count as equal."""
    return tuple(normalised(name.replace("_", " ")) for name in path)


class Tree:
    """A taxonomy whose nodes are numbered depth first from the root, 0. So each subtree is a contiguous range.

    Under one parent, names that differ only in case or spacing are one node, in its first spelling.
    """

    def __init__(self, paths: Iterable[Sequence[str]]) -> None:
        root: dict[str, Any] = {}  # nested as {key: (name, children)}
        for path in dict.fromkeys(map(tuple, paths)):
            children = root
            for key, name in zip(_key(path), path, strict=True):
                _, children = children.setdefault(key, (name, {}))
        self.paths: list[Chain] = []
        self.parents: list[int] = []  # the root is its own parent
        self.leaves: list[int] = []
        self.spans: list[tuple[int, int]] = []  # for each node, the (start, stop) of its leaves in `leaves`
        self.sizes: list[int] = []  # for each node, the number of nodes in its subtree, itself included
        self._add((), root, 0)
        if len(self.paths) < 3:
            raise HyplibError("a tree needs two or more names. Write one path a line, as in: animal > bird > owl.")
        self._node_by_key = {_key(path): node for node, path in enumerate(self.paths)}

    def _add(self, path: Chain, children: dict[str, Any], parent: int) -> None:
        """Number a node and then its descendants."""
        node = len(self.paths)
        first_leaf = len(self.leaves)
        if node > MAX_NODES:
            raise HyplibError(f"the tree has more than {MAX_NODES:,} nodes, which is the limit. Use a branch of it.")
        self.paths.append(path)
        self.parents.append(parent)
        self.spans.append((first_leaf, first_leaf))
        self.sizes.append(1)
        if not children:
            self.leaves.append(node)
        for name, grandchildren in children.values():
            self._add((*path, name), grandchildren, node)
        self.spans[node] = first_leaf, len(self.leaves)
        self.sizes[node] = len(self.paths) - node

    def lineage(self, node: int) -> list[int]:
        """The node and its ancestors, up to the root."""
        nodes = [node]
        for _ in self.paths[node]:
            nodes.append(self.parents[nodes[-1]])
        return nodes

    def truths(self, records: Sequence[Record]) -> list[list[int]]:
        """Each record's ground-truth nodes: the ends of its chains or, if it has none, the node its label names."""
        leaves = set(self.leaves)
        nodes_by_name = defaultdict(list)
        for key, node in self._node_by_key.items():
            nodes_by_name[key[-1:]].append(node)

        def only_node(image: str, path: Chain, candidates: list[int]) -> int:
            """The single candidate. A leaf is preferred to an inner node of the same name."""
            nodes = [node for node in candidates if node in leaves] or candidates
            if len(nodes) != 1:
                cause = "names several nodes" if nodes else "is not in the tree"
                raise HyplibError(f"{image}: {' > '.join(path)!r} {cause}. Give its whole path, as its chain.")
            return nodes[0]

        def nodes_at(path: Chain) -> list[int]:
            key = _key(path)
            return [self._node_by_key[key]] if key in self._node_by_key else []

        truths = []
        for record in records:
            if record.chains:
                truths.append([only_node(record.image, chain, nodes_at(chain)) for chain in record.chains])
            else:
                label = (record.label or "",)
                truths.append([only_node(record.image, label, nodes_by_name[_key(label)])])
        return truths


def _is_list_of_paths(source: Table) -> bool:
    return isinstance(source, list) and all(isinstance(path, str | list | tuple) for path in source)


def _listed(source: Table) -> Table:
    """The items of a Series, a generator or the like, as a list. A path or a DataFrame stays as it is."""
    if isinstance(source, str | PathLike) or hasattr(source, "columns") or not isinstance(source, Iterable):
        return source
    if isinstance(source, dict):
        raise HyplibError(
            "The tree is a dict. Give a list of its paths, as in ['animal > bird > owl', 'animal > dog']."
        )
    if hasattr(source, "dropna"):
        source = source.dropna()
    return source.tolist() if hasattr(source, "tolist") else list(source)


def read_tree(source: Table) -> Tree:
    """Read a tree from a text file or its lines, a table with a column for each rank, or a manifest.

    docs/hierarchy.md lists the layouts. A manifest's labels are used only if it has no chains.
    """
    if isinstance(source, Tree):
        return source
    source = _listed(source)
    if _is_list_of_paths(source):
        return Tree(paths_in_lines(Path("the tree"), source))
    path = as_file(source)
    if paths := paths_in_rank_table(path):
        return Tree(paths)
    if is_plain_text(path):
        with open_text(path) as file:
            return Tree(paths_in_lines(path, file))
    try:
        _, rows, _ = read_rows(path, None)
    except HyplibError as error:
        fix = "A tree is a manifest with chains, or a text file of one path a line. Nested JSON is not read."
        raise HyplibError(f"{error} {fix}") from None
    if not any(row.chains or row.label for row in rows):
        raise file_error(path, 0, f"a tree needs a column named chain. {ignored_data_hint(path)}".strip())
    chains = [chain for row in rows for chain in row.chains]
    return Tree(chains or [(row.label,) for row in rows if row.label])


def holds_tree(source: Table) -> bool:
    """Whether a source holds the paths of a tree, rather than separate texts.

    HierarCaps' chains count as separate texts, because its benchmark defines them so.
    """
    if _is_list_of_paths(source):
        return lines_state_levels(Path("the texts"), source)
    path = as_file(source)
    if paths := paths_in_rank_table(path):
        return any(len(levels) > 1 for levels in paths)
    if is_plain_text(path):
        with open_text(path) as file:
            return lines_state_levels(path, list(file))
    format_name, rows, _ = read_rows(path, None)
    deep_chains = {chain for row in rows for chain in row.chains if len(chain) > 1}
    return format_name != HIERARCAPS and len(deep_chains) > 1
