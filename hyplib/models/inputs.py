"""Texts and images made ready for a tower. These objects hold no weights, so data workers can carry them."""

import hashlib
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2 import InterpolationMode
from torchvision.transforms.v2 import functional as transforms

from hyplib.data.hashes import hash_image
from hyplib.data.images import open_image, open_unconverted
from hyplib.errors import HyplibError
from hyplib.files import json_hash
from hyplib.models.devices import send
from hyplib.text.captions import MAX_CAPTION_CHARACTERS, well_formed

ImageLike = str | Path | Image.Image
_PLAIN = re.compile(r"[\t\n -%'-~]*")  # printable ASCII, but for the & that starts an HTML entity
_LONG_RUN = re.compile(r"([^\W\d_]{64}(?=[^\W\d_])|(?:[^\w\s]|_){64}(?=\S))")


@dataclass(frozen=True)
class TextInput:
    ids: tuple[int, ...]  # as the tower reads them: cut to its context, and padded only if it attends to padding
    length: int  # before cutting and padding

    @cached_property
    def key(self) -> str:
        return hashlib.sha256(repr(self.ids).encode()).hexdigest()[:32]


@dataclass
class ImageInput:
    source: ImageLike
    key: str
    pixels: Tensor | None = None  # left undecoded while the cache may hold the image's features

    @staticmethod
    def of(source: ImageLike) -> "ImageInput":
        return ImageInput(source, hash_image(source)[:32])


@cache
def bundled_tokenizer() -> Any:
    """CLIP's byte-pair encoding, which ships with open_clip."""
    from open_clip.tokenizer import SimpleTokenizer

    return SimpleTokenizer()


def _spaced(text: str) -> str:
    """Byte-pair encoding takes quadratic time in a word's length, so a run of letters that is no word is parted."""
    return _LONG_RUN.sub(r"\1 ", text)


@lru_cache(maxsize=2**17)
def _word_ids(word: str) -> list[int]:
    return bundled_tokenizer().encode(word)


def _clip_ids(tokenizer: Any, text: str) -> list[int]:
    """Plain text needs none of the repairs that take most of the time, and no token spans a space."""
    if tokenizer is bundled_tokenizer() and _PLAIN.fullmatch(text):
        return [tokenizer.sot_token_id, *chain.from_iterable(map(_word_ids, text.split())), tokenizer.eot_token_id]
    return tokenizer.encode(text, add_special_tokens=True)


@dataclass
class Tokenizer:
    """One interface over open_clip's tokenizers (`kind` "clip" and "open_clip") and transformers'."""

    kind: str
    inner: Any
    latest: dict[str, int] = field(default_factory=dict, repr=False, compare=False)  # lengths of the texts last read

    @staticmethod
    def load(kind: str, source: str = "", **options: Any) -> "Tokenizer":
        from open_clip.tokenizer import HFTokenizer, SimpleTokenizer

        if kind == "transformers":
            from transformers import AutoTokenizer

            return Tokenizer(kind, AutoTokenizer.from_pretrained(source))
        if kind == "clip":
            return Tokenizer(kind, SimpleTokenizer(**options) if options else bundled_tokenizer())
        with suppress(OSError, ValueError):  # the network is asked only for what the hub's cache lacks
            return Tokenizer(kind, HFTokenizer(source, local_files_only=True, **options))
        return Tokenizer(kind, HFTokenizer(source, **options))

    @property
    def pad_id(self) -> int:
        return getattr(self.inner, "pad_token_id", None) or 0

    @property
    def lowers(self) -> bool:
        """SigLIP 2 learned from lower-case text. Its tokenizer's settings say so, but that class ignores them."""
        return self.kind == "transformers" and bool(self.inner.init_kwargs.get("do_lower_case"))

    @cached_property
    def fingerprint(self) -> str:
        vocabulary = (
            self.inner.encoder if self.kind == "clip" else getattr(self.inner, "tokenizer", self.inner).get_vocab()
        )
        return json_hash([self.kind, self.lowers, vocabulary])

    def __call__(self, texts: Sequence[str]) -> list[list[int]]:
        """Token ids, with the special ones, neither cut nor padded."""
        for text in texts:
            if not isinstance(text, str):
                raise HyplibError(f"A text must be a string, not {text!r}.")
            if len(text) > MAX_CAPTION_CHARACTERS:
                raise HyplibError(f"A text has {len(text):,} characters; the limit is {MAX_CAPTION_CHARACTERS:,}.")
        texts = list(map(well_formed, texts))
        if self.kind == "clip" or not texts:
            return [_clip_ids(self.inner, _spaced(text)) for text in texts]
        if self.kind == "open_clip":
            return [ids.tolist() for ids in self.inner(list(texts), 8 * MAX_CAPTION_CHARACTERS, pad=False)]
        distinct = list(dict.fromkeys(texts))  # this kind is slow, and the general levels of chains repeat
        cased = [text.lower() for text in distinct] if self.lowers else distinct
        found = dict(zip(distinct, self.inner(cased, verbose=False)["input_ids"], strict=True))
        return [found[text] for text in texts]

    def lengths(self, texts: Sequence[str]) -> list[int]:
        new = iter(self([text for text in texts if text not in self.latest]))
        return [self.latest.get(text) or len(next(new)) for text in texts]


@dataclass
class TextReader:
    tokenizer: Tokenizer
    context: int
    causal: bool
    end_id: int | None  # CLIP's end token is its largest id; other vocabularies name theirs

    def __call__(self, texts: Sequence[str]) -> list[TextInput]:
        items = [self._fit(ids) for ids in self.tokenizer(texts)]
        self.tokenizer.latest = {text: item.length for text, item in zip(texts, items, strict=True)}
        return items

    def _fit(self, whole: list[int]) -> TextInput:
        ids = whole if len(whole) <= self.context else [*whole[: self.context - 1], whole[-1]]
        if self.causal:  # nothing after the pooled position can change it
            if self.end_id is not None and self.end_id not in ids:
                raise HyplibError(f"The tokenizer does not end texts with id {self.end_id}. Use the model's own one.")
            ids = ids[: ids.index(max(ids) if self.end_id is None else self.end_id) + 1]
        else:
            ids = ids + [self.tokenizer.pad_id] * (self.context - len(ids))
        return TextInput(tuple(ids), len(whole))


def _padded_pixels(image: Image.Image) -> Tensor:
    """(4, height, width). Pillow holds four bytes a pixel, and PyTorch resizes four fastest."""
    pixels = torch.frombuffer(bytearray(image.tobytes("raw", "RGBX")), dtype=torch.uint8)
    return pixels.view(image.height, image.width, 4).permute(2, 0, 1)


@dataclass
class ImageReader:
    size: int
    mean: Sequence[float]
    std: Sequence[float]
    resize_mode: str = "shortest"
    interpolation: str = "bicubic"
    # transformers resizes tensors and open_clip resizes PIL images, which round differently.
    resize_tensor: bool = False
    colour_profiles = True  # a published protocol turns them off, since its reference code ignores them

    def __call__(self, source: ImageLike, quick: bool = False) -> Tensor:
        """(3, size, size) bytes. They become floats on the device, which quarters what workers must send.

        A `quick` resize takes a seventh of Pillow's time, and rounds a few pixels the other way. It also comes before
        the conversion to sRGB, which then has fewer pixels to convert. That order matters most at sharp edges.
        """
        if not quick:
            return self._resized(open_image(source, self.colour_profiles), self.resize_tensor)
        image, to_srgb = open_unconverted(source, self.colour_profiles)
        pixels = self._resized(image, as_tensor=True)
        return transforms.pil_to_tensor(to_srgb.apply(transforms.to_pil_image(pixels))) if to_srgb else pixels

    def _resized(self, image: Any, as_tensor: bool) -> Tensor:
        if self.resize_mode != "squash" and max(image.size) > 100 * min(image.size):
            # Enlarging a sliver before its centre is cut out would take gigabytes.
            image = transforms.center_crop(image, [min(side, 3 * min(image.size)) for side in image.size[::-1]])
        size = [self.size] * (2 if self.resize_mode == "squash" else 1)
        image = _padded_pixels(image) if as_tensor else image
        image = transforms.resize(image, size, InterpolationMode(self.interpolation), antialias=True)
        image = image[:3] if as_tensor else transforms.pil_to_tensor(image)
        margins = [(side - self.size) / 2 for side in image.shape[1:]]
        top, left = (int(margin) if self.resize_tensor else round(margin) for margin in margins)
        return image[:, top : top + self.size, left : left + self.size].contiguous()

    def normalise(self, pixels: Tensor) -> Tensor:
        mean, std = send(torch.tensor([self.mean, self.std], dtype=torch.float32), pixels.device)[..., None, None]
        return (pixels.to(torch.float32) / 255).sub_(mean).div_(std)
