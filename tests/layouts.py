"""Small generated files in every publisher's layout, under one root. docs/data.md shows the same tree."""

import csv
import json
import random
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from PIL import Image

_SHAREGPT4V = "sharegpt4v/share-captioner_coco_lcs_sam_1246k_1107.json"
_CCNEG = "ccneg/ccneg_preprocessed.pt"
_NEGATED = "negbench/COCO_val_negated_retrieval_llama3.1_rephrased_affneg_true.csv"


def _at(path: str, images: str | None = None, gallery: str | None = None) -> dict[str, str | None]:
    return {"path": path, "images": images, "gallery": gallery}


LAYOUTS = {
    "sharegpt4v-train": _at(_SHAREGPT4V),
    "sharegpt4v-test": _at(_SHAREGPT4V),
    "urban1k": _at("Urban1k"),
    "docci": _at("docci/docci_descriptions.jsonlines", "docci/images"),
    "dci": _at("dci/DCI_test.json", "dci/photos"),
    "long-dci": _at("dci/dci_long.csv", "dci/photos"),
    "coco": _at("coco/annotations/captions_val2017.json", "coco/val2017"),
    "flickr30k": _at("flickr30k/results_20130124.token", "flickr30k/flickr30k-images"),
    "coco-karpathy": _at("karpathy/dataset_coco.json", "coco"),
    "flickr30k-karpathy": _at("karpathy/dataset_flickr30k.json", "flickr30k/flickr30k-images"),
    "cifar10": _at("cifar10/test"),
    "cifar100": _at("cifar100/test"),
    "imagenet": _at("imagenet/val"),
    "ccneg-train": _at(_CCNEG, "ccneg/ccneg_images"),
    "ccneg-test": _at(_CCNEG, "ccneg/ccneg_images"),
    "negbench-coco-mcq": _at("negbench/COCO_val_mcq_llama3.1_rephrased.csv", "coco/val2017"),
    "negbench-voc-mcq": _at("negbench/VOC2007_mcq_llama3.1_rephrased.csv", "VOCdevkit/VOC2007/JPEGImages"),
    "negbench-retrieval": _at("negbench/COCO_val_retrieval.csv", "coco/val2017"),
    "negbench-negated-retrieval": _at(_NEGATED, "coco/val2017"),
    "sugarcrepe-replace": _at("sugarcrepe", "coco/val2017"),
    "hierarcaps": _at("hierarcaps/hierarcaps_test.csv"),
    "fashioniq": _at("fashioniq"),
    "cirr": _at("cirr/captions/cap.rc2.val.json", "cirr/img_raw"),
    "circo": _at("circo/annotations/val.json"),
    "sketchy": _at(
        "Sketchy/zeroshot0/sketch_tx_000000000000_ready_filelist_zero.txt",
        gallery="Sketchy/zeroshot0/all_photo_filelist_zero.txt",
    ),
    "tu-berlin": _at(
        "TUBerlin/zeroshot/png_ready_filelist_zero.txt",
        gallery="TUBerlin/zeroshot/ImageResized_ready_filelist_zero.txt",
    ),
}

_THINGS = ("dog", "cat", "bus", "kite", "boat", "chair", "horse", "clock")
_COLOURS = ("red", "green", "blue", "yellow", "white", "black", "brown")


@dataclass
class _Photo:
    path: Path
    number: int

    def thing(self, step: int = 0) -> str:
        return _THINGS[(self.number + step) % len(_THINGS)]

    def caption(self, variant: int = 0) -> str:
        colour = _COLOURS[(self.number + variant) % len(_COLOURS)]
        return f"A {colour} {self.thing()} and a {self.thing(1)} at gate {self.number}."

    def captions(self) -> list[str]:
        return [self.caption(variant) for variant in range(5)]

    def long_caption(self) -> str:
        return (
            f"{self.caption()} The {self.thing()} stands on the left, in the sun. "
            f"Behind it, the {self.thing(1)} is half hidden. A sign above them reads {self.number}."
        )

    def negative(self) -> str:
        return f"A {self.thing()}, but no {self.thing(1)}, at gate {self.number}."


class _Writer:
    def __init__(self, root: Path) -> None:
        self.root, self.numbers = root, count(1)

    def file(self, name: str) -> Path:
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        return self.root / name

    def photos(self, pattern: str, n: int) -> list[_Photo]:
        numbers = [next(self.numbers) for _ in range(n)]
        photos = [_Photo(self.file(pattern.format(number)), number) for number in numbers]
        for photo in photos:
            Image.frombytes("RGB", (4, 4), random.Random(photo.number).randbytes(48)).resize((16, 16)).save(photo.path)
        return photos

    def lines(self, name: str, lines: list[str]) -> None:
        self.file(name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")

    def json(self, name: str, value: object) -> None:
        self.lines(name, [json.dumps(value, indent=1)])

    def csv(self, name: str, header: str, rows: list[list], delimiter: str = ",") -> None:
        with self.file(name).open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, delimiter=delimiter).writerows([header.split(), *rows])


def write_layouts(root: Path, n: int = 8) -> None:
    """Give each protocol `n` records, questions or queries.

    ShareGPT4V and CC-Neg have 3n rows, for `held_back=n`. FashionIQ has n queries in each of three categories, and
    SugarCrepe n in each of its files.
    """
    out = _Writer(Path(root))
    for write in (_long_captions, _coco, _flickr_and_karpathy, _classes, _ccneg, _composed, _sketches, _hierarcaps):
        write(out, n)


def _long_captions(out: _Writer, n: int) -> None:
    photos = out.photos("sharegpt4v/coco/train2017/{:012}.jpg", 2 * n) + out.photos(
        "sharegpt4v/sam/images/sa_{}.jpg", n
    )
    ask = {"from": "human", "value": "Describe the image.\n<image>"}
    rows = [
        {
            "id": photo.path.stem,
            "image": photo.path.relative_to(out.root / "sharegpt4v").as_posix(),
            "conversations": [ask, {"from": "gpt", "value": photo.long_caption()}],
        }
        for photo in photos
    ]
    out.json(_SHAREGPT4V, rows)

    for photo in out.photos("Urban1k/image/{}.jpg", n):
        out.lines(f"Urban1k/caption/{photo.path.stem}.txt", [photo.long_caption()])

    rows = [
        {"example_id": p.path.stem, "split": split, "image_file": p.path.name, "description": p.long_caption()}
        for split, size in {"train": 2, "test": n - 1, "qual_dev": 1, "qual_test": 1}.items()
        for p in out.photos(f"docci/images/{split}_{{:05}}.jpg", size)
    ]
    out.lines("docci/docci_descriptions.jsonlines", [json.dumps(row) for row in rows])

    rows = [[f"/home/author/dci/images/{p.path.name}", p.long_caption()] for p in out.photos("dci/photos/sa_{}.jpg", n)]
    out.json("dci/DCI_test.json", [{"filename": name, "caption": caption} for name, caption in rows])
    out.csv("dci/dci_long.csv", "filepath title", rows, "\t")


def _coco(out: _Writer, n: int) -> None:
    photos = out.photos("coco/val2017/{:012}.jpg", n)
    images = [{"id": photo.number, "file_name": photo.path.name} for photo in photos]
    notes = [{"image_id": photo.number, "caption": photo.caption(k)} for k in range(5) for photo in photos]
    notes.append({"image_id": photos[0].number, "caption": photos[0].caption(5)})
    out.json("coco/annotations/captions_val2017.json", {"images": images, "annotations": notes})
    notes = [
        {"segmentation": [[0.5, 1.5]], "image_id": photo.number, "category_id": _THINGS.index(photo.thing(step))}
        for photo in photos
        for step in (0, 1, 1)
    ]
    categories = [{"id": number, "name": name} for number, name in enumerate(_THINGS)]
    instances = {"images": images, "annotations": notes, "categories": categories}
    out.json("coco/annotations/instances_val2017.json", instances)

    header = "image_path correct_answer caption_0 caption_1 caption_2 caption_3 correct_answer_template"
    voc = out.photos("VOCdevkit/VOC2007/JPEGImages/{:06}.jpg", n)
    for name, folder, asked in (("COCO_val", "coco/images/val2017", photos), ("VOC2007", "voc/JPEGImages", voc)):
        rows = []
        for position, photo in enumerate(asked):
            here, gone = photo.thing(), photo.thing(2)
            true = {
                "positive": f"A {here} is here.",
                "negative": f"No {gone} is here.",
                "hybrid": f"A {here}, no {gone}.",
            }
            kind = list(true)[position % 3]
            false = [f"A {gone}, no {here}.", f"A {gone} is here.", f"No {here} is here."]
            rows.append([f"data/{folder}/{photo.path.name}", 0, true[kind], *false, kind])
        out.csv(f"negbench/{name}_mcq_llama3.1_rephrased.csv", header, rows)

    for name, ending in (("negbench/COCO_val_retrieval.csv", ""), (_NEGATED, " There is no {}.")):
        rows = [
            [
                *([photo.thing(), photo.thing(1)], [photo.thing(2), ""]),
                *(f"data/coco/images/val2017/{photo.path.name}", photo.number),
                [caption + ending.format(photo.thing(2)) for caption in photo.captions()],
            ]
            for photo in photos
        ]
        out.csv(name, "positive_objects negative_objects filepath image_id captions", rows)

    for step, kind in enumerate(("replace_att", "replace_obj", "replace_rel", "swap_obj"), 2):
        rows = [
            {
                "filename": photo.path.name,
                "caption": photo.caption(),
                "negative_caption": photo.caption().replace(photo.thing(), photo.thing(step)),
            }
            for photo in photos
        ]
        out.json(f"sugarcrepe/{kind}.json", dict(enumerate(rows)))


def _flickr_and_karpathy(out: _Writer, n: int) -> None:
    flickr = out.photos("flickr30k/flickr30k-images/{}.jpg", n)
    lines = [f"{photo.path.name}#{k}\t{caption}" for photo in flickr for k, caption in enumerate(photo.captions())]
    out.lines("flickr30k/results_20130124.token", [lines[0], lines[1].replace("\t", " "), *lines[2:]])

    coco = out.photos("coco/val2014/COCO_val2014_{:012}.jpg", n)
    for name, photos, folder in (("coco", coco, {"filepath": "val2014"}), ("flickr30k", flickr, {})):
        rows = [
            {**folder, "filename": p.path.name, "split": "test", "sentences": [{"raw": raw} for raw in p.captions()]}
            for p in photos
        ]
        # Someone who only evaluates has no training photos.
        rows.append({**folder, "filename": "absent.jpg", "split": "train", "sentences": [{"raw": "A training photo."}]})
        out.json(f"karpathy/dataset_{name}.json", {"images": rows, "dataset": name})


def _classes(out: _Writer, n: int) -> None:
    for folder, classes in {
        "cifar10/test/{}/{{}}.png": ("airplane", "automobile", "bird", "cat"),
        "cifar100/test/{}/{{}}.png": ("apple", "aquarium_fish", "baby", "bear"),
        "imagenet/val/{}/ILSVRC2012_val_{{:08}}.JPEG": ("n01440764", "n01443537", "n01484850", "n01491361"),
    }.items():
        for position in range(n):
            out.photos(folder.format(classes[position % len(classes)]), 1)


def _ccneg(out: _Writer, n: int) -> None:
    import torch

    folder = "ccneg_images/cc3m_subset_images_extracted_final"
    photos = out.photos(f"ccneg/{folder}/{{:09}}.jpg", 3 * n)
    notes = [{"json": {"caption": p.caption()}, "sop_data": {"negative-prompt": p.negative()}} for p in photos]
    paths = [f"/workspace/datasets/{folder}/{photo.path.name}" for photo in photos]
    torch.save({"image_paths": paths, "annotations": notes}, out.file(_CCNEG))


def _composed(out: _Writer, n: int) -> None:
    def pairs(photos: list[_Photo]) -> list[tuple[_Photo, _Photo]]:
        return list(zip(photos, photos[1:] + photos[:1], strict=True))

    for category, suffix in (("dress", "jpg"), ("shirt", "png"), ("toptee", "jpg")):
        photos = out.photos(f"fashioniq/images/B{{:09}}.{suffix}", n)
        rows = [
            {
                "candidate": a.path.stem,
                "target": b.path.stem,
                "captions": [f"shows a {b.thing()}.", f"is size {b.number}"],
            }
            for a, b in pairs(photos)
        ]
        out.json(f"fashioniq/captions/cap.{category}.val.json", rows)
        out.json(f"fashioniq/image_splits/split.{category}.val.json", [photo.path.stem for photo in photos])

    photos = out.photos("cirr/img_raw/dev/dev-{}-0-img0.png", n)
    rows = [{"reference": a.path.stem, "target_hard": b.path.stem, "caption": b.caption()} for a, b in pairs(photos)]
    out.json("cirr/captions/cap.rc2.val.json", rows)
    out.json("cirr/image_splits/split.rc2.val.json", {photo.path.stem: f"./dev/{photo.path.name}" for photo in photos})

    photos = out.photos("circo/COCO2017_unlabeled/unlabeled2017/{:012}.jpg", n + 1)
    rows = [
        {"reference_img_id": a.number, "relative_caption": b.caption(), "gt_img_ids": [b.number, photos[-1].number]}
        for a, b in pairs(photos[:-1])
    ]
    out.json("circo/annotations/val.json", rows)
    images = [{"id": photo.number, "file_name": photo.path.name} for photo in photos]
    out.json("circo/COCO2017_unlabeled/annotations/image_info_unlabeled2017.json", {"images": images})


def _sketches(out: _Writer, n: int) -> None:
    for key, folders in {
        "sketchy": ("256x256/sketch/tx_000000000000_ready", "EXTEND_image_sketchy_ready"),
        "tu-berlin": ("png_ready", "ImageResized_ready"),
    }.items():
        for role, folder, suffix in zip(("path", "gallery"), folders, ("png", "jpg"), strict=True):
            listing = str(LAYOUTS[key][role])
            lines = []
            for position in range(n):
                place = f"{folder}/{('hot air balloon', 'windmill')[position % 2]}"
                (photo,) = out.photos(f"{listing.partition('/')[0]}/{place}/{{}}.{suffix}", 1)
                lines.append(f"{place}/{photo.path.name} {position % 2}")
            out.lines(listing, lines)


def _hierarcaps(out: _Writer, n: int) -> None:
    rows = [
        [
            p.number,
            f"thing => {p.thing()} => a {p.thing()} outside => {p.caption()}",
            f"http://example.org/{p.path.name}",
        ]
        for p in out.photos("hierarcaps/test_imgs/COCO_val2014_{:012}.jpg", n)
    ]
    out.csv("hierarcaps/hierarcaps_test.csv", "id captions image_url", rows)
