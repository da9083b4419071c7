"""Trees as people write them."""

import pytest

from hyplib import HyplibError
from hyplib.data.records import Record
from hyplib.data.trees import holds_tree, read_tree

CLEAN = ["animal > bird > owl", "animal > bird > duck", "animal > dog", "food > pizza"]
PATHS = [
    (),
    ("animal",),
    ("animal", "bird"),
    ("animal", "bird", "owl"),
    ("animal", "bird", "duck"),
    ("animal", "dog"),
    ("food",),
    ("food", "pizza"),
]


@pytest.fixture
def read(tmp_path):
    def call(lines, name="tree.txt", encoding="utf-8", end="\n"):
        (tmp_path / name).write_bytes(end.join(lines).encode(encoding))
        return read_tree(tmp_path / name)

    return call


def test_nodes_are_numbered_depth_first(read):
    tree = read([CLEAN[0], CLEAN[3], *CLEAN[1:3]])
    assert tree.paths == PATHS and tree.parents == [0, 0, 1, 2, 2, 1, 0, 6] and tree.leaves == [3, 4, 5, 7]
    for node, (start, stop) in enumerate(tree.spans):
        assert tree.leaves[start:stop] == [leaf for leaf in tree.leaves if node in tree.lineage(leaf)]


@pytest.mark.parametrize("mark", [">", " => ", " -> ", " → ", " › ", " » ", "/", " | ", "\\", "\t"])
def test_any_separator(read, mark):
    assert read([line.replace(" > ", mark) for line in CLEAN]).paths == PATHS


@pytest.mark.parametrize(("encoding", "end"), [("utf-8-sig", "\r\n"), ("utf-8", "\n\n")])
def test_any_way_of_saving(read, encoding, end):
    assert read(CLEAN, encoding=encoding, end=end).paths == PATHS


def test_googles_files_with_and_without_ids(read):
    lines = [" > ".join(path) for path in PATHS[1:]]
    header = "# Google_Product_Taxonomy_Version: 2021-09-21"
    assert read([header, *lines]).paths == PATHS
    assert read([header, *(f"{number} - {line}" for number, line in enumerate(lines, 530))]).paths == PATHS
    commas = ["Food, Beverages & Tobacco > Tea", "Food, Beverages & Tobacco > Salt, Pepper", "Toys > Kites"]
    assert read(commas).paths[1:4] == [(top := "Food, Beverages & Tobacco",), (top, "Tea"), (top, "Salt, Pepper")]


def test_a_manifest_a_list_and_labels(read):
    assert read(["image;Chain", *(f"{i}.jpg;{line}" for i, line in enumerate(CLEAN))], "shop.csv").paths == PATHS
    assert read_tree(CLEAN).paths == read_tree([line.split(" > ") for line in CLEAN]).paths == PATHS
    assert read(["image,label", "a.jpg,dog", "b.jpg,cat"], "flat.csv").paths == [(), ("dog",), ("cat",)]


def test_another_mark_inside_a_name_stays_there(read):
    tree = read([*CLEAN, "cables > USB-C -> HDMI", "cables > Audio/Video"])
    assert tree.paths[-2:] == [("cables", "USB-C -> HDMI"), ("cables", "Audio/Video")]


def test_spellings_are_one_node_and_equal_names_under_two_parents_are_two(read):
    tree = read(["Women > Shoes", "women  > SHOES", "Men > Shoes", "MEN > Hats"])
    assert [tree.paths[leaf] for leaf in tree.leaves] == [("Women", "Shoes"), ("Men", "Shoes"), ("Men", "Hats")]
    assert tree.leaf_names() == ["Women Shoes", "Men Shoes", "Hats"]
    assert tree.truths([Record("a", label="hats"), Record("b", chains=(("men", "shoes"),))]) == [[5], [4]]
    for record, cause in ((Record("a.jpg", label="Shoes"), "several nodes"), (Record("a.jpg", label="Bags"), "not in")):
        with pytest.raises(HyplibError, match=rf"a\.jpg: .* {cause}"):
            tree.truths([record])


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["animal", "  bird", "    owl", "  dog"], "indented"),
        (["My categories", "", *CLEAN], "row 1: this may be a title"),
        (["animal > dog"], "two or more leaves"),
        ([], "two or more leaves"),
        ([*CLEAN, "toys -> kite"], "row 5: both"),
        ([" > ".join(map(str, range(101))), "a > b"], "row 1: .*100"),
        ([f"top > {i}" for i in range(100_001)], "more than 100,000 nodes"),
    ],
)
def test_a_mistake_is_named(read, lines, message):
    with pytest.raises(HyplibError, match=message):
        read(lines)


def test_loose_texts_are_no_tree():
    assert holds_tree(CLEAN)
    assert not holds_tree(["animal", "a black/white dog", "a dog on a beach"])
