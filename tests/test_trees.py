"""Trees as people write them."""

import numpy as np
import pandas as pd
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
    assert tree.truths([Record("a", label="hats"), Record("b", chains=(("men", "shoes"),))]) == [[5], [4]]
    for record, cause in ((Record("a.jpg", label="Shoes"), "several nodes"), (Record("a.jpg", label="Bags"), "not in")):
        with pytest.raises(HyplibError, match=rf"a\.jpg: .* {cause}"):
            tree.truths([record])


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["animal", "  bird", "    owl", "  dog"], "indented"),
        (["My categories", "", *CLEAN], "row 1: this may be a title"),
        (["animal", "  frog/toad", "  dog"], "indented"),
        (["animal", "\t\towl", "\tdog"], "row 2: .* too many tabs"),
        (["animal", "\t- owl", "\t- dog"], "row 2: expected one name"),
        (["Title", "", ">", "a > b"], "row 3: the line holds no name"),
        (["a > b", "a > c", "", " => "], "row 4"),
        (["dog, cat, horse"], "two or more names"),
        ([], "two or more names"),
        (["# Animals", "- dog", "- cat", "# Food", "- pizza"], "row 2: .* not read"),
        (["animal", "├── dog", "└── cat"], "row 2: .* not read"),
        (["animal:", "- dog", "- cat"], "row 1: .* not read"),
        (['{"animal": ["dog"],', '"food": ["pizza"]}'], "row 1: .* not read"),
        (["<animal>", "<dog/>", "<cat/>", "</animal>"], "row 1: .* not read"),
        ([f"gid://shopify/TaxonomyAttribute/{i} : Color" for i in (1, 2)], "row 1: .* not read"),
        (["1. animal", "1.1 dog", "1.2 cat"], "numbers or ids"),
        (["n01440764 tench, Tinca tinca", "n01443537 goldfish"], "numbers or ids"),
        (["animal::dog", "animal::cat", "food::pizza"], "':' seems to separate levels"),
        (["animal,dog", "animal,cat", "food,pizza"], "',' seems to separate levels"),
        (["animal", "animal - dog", "food", "food - pizza"], "' - ' seems to separate levels"),
        (["1\tdog", "2\tcat"], "row 1: .* may separate levels or be part of a name"),
        (["animal/dog", "food/pizza"], "row 1: .* may separate levels or be part of a name"),
        (["abbey", "alley", "attic", "church/indoor", "church/outdoor"], "row 4: .* may separate levels"),
        ([*CLEAN, "toys -> kite"], "row 5: both"),
        ([" > ".join(map(str, range(101))), "a > b"], "row 1: .*100"),
        ([f"top > {i}" for i in range(100_001)], "more than 100,000 nodes"),
    ],
)
def test_a_mistake_is_named(read, lines, message):
    with pytest.raises(HyplibError, match=message):
        read(lines)


def test_shopifys_taxonomy(read):
    ids = ["ap", "ap-1", "ap-1-1", "ap-1-2", "ap-2", "fb", "fb-1"]
    lines = [f"gid://shopify/TaxonomyCategory/{i:6}: {' > '.join(x)}" for i, x in zip(ids, PATHS[1:], strict=True)]
    header = ["# Shopify Product Taxonomy - Categories: 2026-05", "# Format: {GID} : {Ancestor name} > ...", ""]
    assert read(header + lines).paths == read_tree(lines).paths == PATHS


def test_a_line_added_to_googles_file_needs_no_id(read):
    assert read([*(f"{i} - {line}" for i, line in enumerate(CLEAN[:3])), CLEAN[3]]).paths == PATHS


@pytest.mark.parametrize("name", ["frog/toad", "black|white", "w/o > 5", "#pets"])
def test_lightrooms_keywords(read, name):
    lines = ["[animal]", "\tbird", "\t\t{fowl}", "\t\towl", "\t\tduck", "\tdog", "food", "\tpizza", name, "\tx"]
    assert read(lines, end="\r\n").paths == [*PATHS, (name,), (name, "x")]
    assert holds_tree(lines)


RANKS = ["animal,bird,owl", "animal,bird,duck", "animal,dog,", "food,pizza,"]


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("t.csv", ["Class,Order,Family", *RANKS]),
        ("t.csv", ["Level 1;Level 2;Level 3", *(row.replace(",", ";") for row in RANKS)]),
        ("t.csv", ["ID,category,subcategory,label", *(f"{i},{row}" for i, row in enumerate(RANKS))]),
        ("t.csv", ["count,family,genus,species,author", *(f'3,{row},"L., 1758"' for row in RANKS)]),
        ("t.csv", ["species,genus,family", *(",".join(row.split(",")[::-1]) for row in RANKS)]),
        ("t.csv", ["image,family,genus,species,label", *(f"a.jpg,{row},x" for row in RANKS)]),
        ("taxon.txt", [row.replace(",", "\t") for row in ["family,genus,species", *RANKS]]),
    ],
)
def test_a_column_for_each_rank(read, tmp_path, name, lines):
    assert read(lines, name).paths == PATHS and holds_tree(tmp_path / name)


def test_trees_in_memory(read, tmp_path):
    read(["top,middle,leaf", *RANKS], "t.csv")
    forms = [pd.read_csv(tmp_path / "t.csv"), pd.Series([*CLEAN, None]), np.array(CLEAN), iter(CLEAN), tuple(CLEAN)]
    assert all(read_tree(form).paths == PATHS for form in forms)
    with pytest.raises(HyplibError, match="list of its paths"):
        read_tree({"animal": ["dog", "cat"], "food": ["pizza"]})


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (RANKS, "no header"),
        (["id,name,parent_id", "1,animal,", "2,dog,1"], "'parent_id' holds no names"),
        (["parent,child", "animal,bird", "animal,dog", "bird,owl"], "do not seem to be ranks"),
        (["name,kind", "owl,animal", "dog,animal"], "do not seem to be ranks"),
        (["id,category", "1,animal > dog", "2,animal > cat"], "Rename it to chain"),
        (["family,genus,species", "animal,bird,owl", ",,duck"], "row 3: the first rank is empty"),
        (["top,leaf", "animal,dog", "animal,owl, barn"], "row 3: .* more cells"),
    ],
)
def test_a_table_that_is_not_of_ranks_is_refused(read, lines, message):
    with pytest.raises(HyplibError, match=message):
        read(lines, "t.csv")


@pytest.mark.parametrize(
    "names",
    [
        ["T-shirt/top", "Mug w/o lid"],
        ["T-shirt/top", "Trouser", "Pullover", "Sandal/slipper", "Bag"],
        ["Mug w/ lid", "Mug w/o lid"],
        ["1/2 inch bolt", "1/4 inch bolt"],
        ["Black | white", "Sepia", "Colour"],
        ["AC\\DC poster", "Flag", "St. Bernard", "10 cents"],
    ],
)
def test_a_flat_list_keeps_its_names(read, names):
    expected = [(), *((name,) for name in names)]
    manifest = ["image,chain", *(f"{i}.jpg,{name}" for i, name in enumerate(names))]
    assert read(names).paths == read(manifest, "m.csv").paths == read(["label", *names], "l.csv").paths == expected
    assert not holds_tree(names)


def test_a_backslash_keeps_a_slash_in_a_name(read):
    assert read([r"church\/indoor", r"church\/outdoor"]).paths == [(), ("church/indoor",), ("church/outdoor",)]
    assert read([r"top/T-shirt\/vest", "top/Mug w/o lid"]).paths[2:] == [
        ("top", "T-shirt/vest"),
        ("top", "Mug w/o lid"),
    ]


def test_loose_texts_are_no_tree():
    assert holds_tree(CLEAN)
    assert not holds_tree(["animal", "a black/white dog", "a dog on a beach"])
