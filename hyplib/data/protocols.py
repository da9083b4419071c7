"""The published evaluation protocols: which rows of each set count, and how many there are."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Protocol:
    """The published way to use a data set."""

    count: int | None  # records, questions or guided queries in the split; None if no source gives the number
    split: str | None
    captions: int | None  # how many of each image's captions to keep, from the first
    publisher: str  # where to get the data
    class_name: Callable[[str], str] | None = None  # spells a label as the reference code's prompts do


def _cifar_name(label: str) -> str:
    """A label as torchvision spells it, with underscores. Hugging Face's copy of CIFAR-100 has `cra` for crab."""
    name = label.lower().replace(" ", "_")
    return "crab" if name == "cra" else name


_SHAREGPT4V = "https://huggingface.co/datasets/Lin-Chen/ShareGPT4V, with images from COCO, LLaVA and SA-1B"
_KARPATHY = "https://cs.stanford.edu/people/karpathy/deepimagesent (caption_datasets.zip)"
_CIFAR = "https://huggingface.co/uoft-cs: the test split's Parquet file, or its images in one folder a class"
_CCNEG = "https://huggingface.co/datasets/jaisidhsingh/ccneg"
_NEGBENCH = "https://github.com/m1k2zoo/negbench"
_SKETCHES = "https://github.com/buptLinfy/ZSE-SBIR"

PROTOCOLS: dict[str, Protocol] = {
    "sharegpt4v-train": Protocol(1_245_901, "train", None, _SHAREGPT4V),
    "sharegpt4v-test": Protocol(1000, "test", None, _SHAREGPT4V),
    "urban1k": Protocol(1000, None, None, "https://huggingface.co/datasets/BeichenZhang/Urban1k"),
    "docci": Protocol(5100, "test,qual_test", None, "https://google.github.io/docci"),
    "dci": Protocol(
        1999, None, None, "https://github.com/PerceptualAI-Lab/GOAL, with images from facebookresearch/DCI"
    ),
    "long-dci": Protocol(7602, None, None, "https://huggingface.co/datasets/mderakhshani/Long-DCI"),
    "coco": Protocol(5000, None, 5, "https://cocodataset.org (val2017.zip, annotations_trainval2017.zip)"),
    "flickr30k": Protocol(31_783, None, 5, "https://shannon.cs.illinois.edu/DenotationGraph"),
    "coco-karpathy": Protocol(5000, "test", 5, f"{_KARPATHY}, with COCO val2014"),
    "flickr30k-karpathy": Protocol(1000, "test", 5, f"{_KARPATHY}, with the Flickr30k images"),
    "cifar10": Protocol(10_000, None, None, _CIFAR, _cifar_name),
    "cifar100": Protocol(10_000, None, None, f"{_CIFAR}. For its tree, see docs/data.md", _cifar_name),
    "imagenet": Protocol(50_000, None, None, "https://image-net.org (ILSVRC2012 validation, in WordNet id folders)"),
    "ccneg-train": Protocol(188_246, "train", None, _CCNEG),
    "ccneg-test": Protocol(40_000, "test", None, _CCNEG),
    "negbench-coco-mcq": Protocol(5914, None, None, f"{_NEGBENCH}, with COCO val2017"),
    "negbench-voc-mcq": Protocol(5031, None, None, f"{_NEGBENCH}, with the VOC2007 images"),
    "negbench-retrieval": Protocol(5000, None, None, f"{_NEGBENCH}, with COCO val2017"),
    "negbench-negated-retrieval": Protocol(5000, None, None, f"{_NEGBENCH}, with COCO val2017"),
    "sugarcrepe-replace": Protocol(
        3846, "replace_att,replace_obj,replace_rel", None, "https://github.com/RAIVNLab/sugar-crepe, with COCO val2017"
    ),
    "hierarcaps": Protocol(1000, None, None, "https://github.com/TAU-VAILab/hierarcaps"),
    "fashioniq": Protocol(6016, None, None, "https://github.com/XiaoxiaoGuo/fashion-iq"),
    "cirr": Protocol(4181, None, None, "https://github.com/Cuberick-Orion/CIRR, with the NLVR2 images"),
    "circo": Protocol(220, None, None, "https://github.com/miccunifi/CIRCO, with COCO unlabeled2017"),
    "sketchy": Protocol(12_694, None, None, _SKETCHES),
    "tu-berlin": Protocol(2400, None, None, _SKETCHES),
}
