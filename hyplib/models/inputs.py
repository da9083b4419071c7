"""Tokenisation and image preprocessing. These objects hold no weights, so they can go to data loader workers."""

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
from hyplib.models.devices import to_device
from hyplib.text.captions import MAX_CAPTION_CHARACTERS, well_formed

ImageLike = str | Path | Image.Image
# Printable ASCII, except for the & that could start an HTML entity.
_PLAIN_ASCII = re.compile(r"[\t\n -%'-~]*")
# 64 letters, or 64 symbols, in a run that continues.
_LONG_RUN = re.compile(r"([^\W\d_]{64}(?=[^\W\d_])|(?:[^\w\s]|_){64}(?=\S))")


@dataclass(frozen=True)
class TextInput:
    """A tokenised text."""

    ids: tuple[int, ...]  # truncated to the tower's context, and padded only if the tower attends to padding
    length: int  # the number of tokens before truncation and padding

    @cached_property
    def key(self) -> str:
        """A hash of the ids, for the feature cache."""
        return hashlib.sha256(repr(self.ids).encode()).hexdigest()[:32]


@dataclass
class ImageInput:
    """An image, which may not have been decoded yet."""

    source: ImageLike
    key: str  # a hash of the content, for the feature cache
    pixels: Tensor | None = None  # None until it is decoded, which an image with cached features never needs

    @staticmethod
    def of(source: ImageLike) -> "ImageInput":
        return ImageInput(source, hash_image(source)[:32])


@cache
def bundled_tokenizer() -> Any:
    """CLIP's byte-pair encoding, which ships with open_clip."""
    from open_clip.tokenizer import SimpleTokenizer

    return SimpleTokenizer()


def _break_long_runs(text: str) -> str:
    """Put spaces into runs that are too long to be words. Byte-pair encoding is quadratic in a word's length."""
    return _LONG_RUN.sub(r"\1 ", text)


@lru_cache(maxsize=2**17)
def _word_ids(word: str) -> list[int]:
    return bundled_tokenizer().encode(word)


def _clip_ids(tokenizer: Any, text: str) -> list[int]:
    """Tokenise with CLIP's byte-pair encoding."""
    # A fast path: ASCII needs none of the slow Unicode repairs, and no token spans a space, so words can be cached.
    if tokenizer is bundled_tokenizer() and _PLAIN_ASCII.fullmatch(text):
        ids = chain.from_iterable(map(_word_ids, text.split()))
        return [tokenizer.sot_token_id, *ids, tokenizer.eot_token_id]
    return tokenizer.encode(text, add_special_tokens=True)


@dataclass
class Tokenizer:
    """One interface over three kinds of tokenizer, which `inner` holds.

    clip          open_clip's `SimpleTokenizer`, which is CLIP's byte-pair encoding
    open_clip     open_clip's `HFTokenizer`, which cleans text and passes it to a transformers tokenizer
    transformers  a transformers tokenizer
    """

    kind: str
    inner: Any
    # The token counts of the texts that `TextReader` read last, so that `lengths` need not tokenise them again.
    recent_lengths: dict[str, int] = field(default_factory=dict, repr=False, compare=False)

    @staticmethod
    def load(kind: str, source: str = "", **options: Any) -> "Tokenizer":
        from open_clip.tokenizer import HFTokenizer, SimpleTokenizer

        if kind == "transformers":
            from transformers import AutoTokenizer

            return Tokenizer(kind, AutoTokenizer.from_pretrained(source))
        if kind == "clip":
            return Tokenizer(kind, SimpleTokenizer(**options) if options else bundled_tokenizer())
        with suppress(OSError, ValueError):  # try the hub's local cache before the network
            return Tokenizer(kind, HFTokenizer(source, local_files_only=True, **options))
        return Tokenizer(kind, HFTokenizer(source, **options))

    @property
    def pad_id(self) -> int:
        return getattr(self.inner, "pad_token_id", None) or 0

    @property
    def lowercases(self) -> bool:
        """Whether hyplib must lowercase texts. SigLIP 2 needs that, but its tokenizer ignores its `do_lower_case`."""
        return self.kind == "transformers" and bool(self.inner.init_kwargs.get("do_lower_case"))

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the tokenizer's kind, casing and vocabulary."""
        if self.kind == "clip":
            vocabulary = self.inner.encoder
        else:
            transformers_tokenizer = getattr(self.inner, "tokenizer", self.inner)  # `HFTokenizer` wraps one
            vocabulary = transformers_tokenizer.get_vocab()
        return json_hash([self.kind, self.lowercases, vocabulary])

    def __call__(self, texts: Sequence[str]) -> list[list[int]]:
        """The token ids of each text, including special tokens, without truncation or padding."""
        for text in texts:
            if not isinstance(text, str):
                raise HyplibError(f"A text must be a string, not {text!r}.")
            if len(text) > MAX_CAPTION_CHARACTERS:
                raise HyplibError(f"A text has {len(text):,} characters; the limit is {MAX_CAPTION_CHARACTERS:,}.")
        texts = list(map(well_formed, texts))
        if self.kind == "clip" or not texts:
            return [_clip_ids(self.inner, _break_long_runs(text)) for text in texts]
        if self.kind == "open_clip":
            return [ids.tolist() for ids in self.inner(list(texts), 8 * MAX_CAPTION_CHARACTERS, pad=False)]
        # transformers' tokenizers are slow, and texts often repeat, as the general levels of a hierarchy do.
        distinct = list(dict.fromkeys(texts))
        prepared = [text.lower() for text in distinct] if self.lowercases else distinct
        ids_by_text = dict(zip(distinct, self.inner(prepared, verbose=False)["input_ids"], strict=True))
        return [ids_by_text[text] for text in texts]

    def lengths(self, texts: Sequence[str]) -> list[int]:
        """The number of tokens in each text."""
        new_ids = iter(self([text for text in texts if text not in self.recent_lengths]))
        return [self.recent_lengths.get(text) or len(next(new_ids)) for text in texts]


@dataclass
class TextReader:
    """Turns texts into a text tower's inputs."""

    tokenizer: Tokenizer
    context: int  # the context length, in tokens
    causal: bool
    end_id: int | None  # the token at which a causal tower pools. None means the largest id, which is CLIP's end token

    def __call__(self, texts: Sequence[str]) -> list[TextInput]:
        items = [self._fit_to_context(ids) for ids in self.tokenizer(texts)]
        self.tokenizer.recent_lengths = {text: item.length for text, item in zip(texts, items, strict=True)}
        return items

    def _fit_to_context(self, all_ids: list[int]) -> TextInput:
        ids = all_ids
        if len(ids) > self.context:
            ids = [*ids[: self.context - 1], ids[-1]]  # keeps the end token
        if self.causal:
            if self.end_id is not None and self.end_id not in ids:
                raise HyplibError(f"The tokenizer does not end texts with id {self.end_id}. Use the model's own one.")
            end_id = max(ids) if self.end_id is None else self.end_id
            ids = ids[: ids.index(end_id) + 1]  # later tokens cannot affect the pooled one
        else:
            ids = ids + [self.tokenizer.pad_id] * (self.context - len(ids))
        return TextInput(tuple(ids), len(all_ids))


def _rgbx_pixels(image: Image.Image) -> Tensor:
    """The pixels as (4, height, width). Pillow stores four bytes a pixel, and PyTorch resizes four channels fastest."""
    pixels = torch.frombuffer(bytearray(image.tobytes("raw", "RGBX")), dtype=torch.uint8)
    return pixels.view(image.height, image.width, 4).permute(2, 0, 1)


@dataclass
class ImageReader:
    """Turns an image into an image tower's input. Checkpoints and fingerprints record these fields by name."""

    size: int
    mean: Sequence[float]
    std: Sequence[float]
    resize_mode: str = "shortest"  # "shortest" resizes the shorter side and crops the centre; "squash" resizes both
    interpolation: str = "bicubic"
    # transformers resizes tensors and open_clip resizes PIL images, which round differently.
    resize_tensor: bool = False
    # Whether to apply embedded colour profiles. Published protocols turn this off, as their code ignores profiles.
    colour_profiles = True

    def __call__(self, source: ImageLike, quick: bool = False) -> Tensor:
        """Decode, resize and crop an image to (3, size, size) bytes.

        The bytes become floats on the device, so workers send a quarter as much data.

        A `quick` resize takes a seventh of Pillow's time, and rounds a few pixels the other way. It also comes before
        the conversion to sRGB, which then has fewer pixels to convert. That order matters most at sharp edges.
        """
        if not quick:
            return self._resize_and_crop(open_image(source, self.colour_profiles), self.resize_tensor)
        image, to_srgb = open_unconverted(source, self.colour_profiles)
        pixels = self._resize_and_crop(image, as_tensor=True)
        return transforms.pil_to_tensor(to_srgb.apply(transforms.to_pil_image(pixels))) if to_srgb else pixels

    def _resize_and_crop(self, image: Any, as_tensor: bool) -> Tensor:
        squashes = self.resize_mode == "squash"
        shorter_side = min(image.size)
        if not squashes and max(image.size) > 100 * shorter_side:
            # Enlarging a very thin image before cropping its centre would take gigabytes.
            limit = 3 * shorter_side
            image = transforms.center_crop(image, [min(image.height, limit), min(image.width, limit)])
        size = [self.size, self.size] if squashes else [self.size]
        interpolation = InterpolationMode(self.interpolation)
        if as_tensor:
            pixels = transforms.resize(_rgbx_pixels(image), size, interpolation, antialias=True)[:3]
        else:
            pixels = transforms.pil_to_tensor(transforms.resize(image, size, interpolation, antialias=True))
        # transformers rounds a crop's offset down, and open_clip rounds it to the nearest pixel.
        margins = [(side - self.size) / 2 for side in pixels.shape[1:]]
        top, left = (int(margin) if self.resize_tensor else round(margin) for margin in margins)
        return pixels[:, top : top + self.size, left : left + self.size].contiguous()

    def normalise(self, pixels: Tensor) -> Tensor:
        """(..., 3, size, size) bytes -> float32, standardised with the backbone's mean and deviation."""
        statistics = torch.tensor([self.mean, self.std], dtype=torch.float32)
        mean, std = to_device(statistics, pixels.device)[..., None, None]
        return (pixels.to(torch.float32) / 255).sub_(mean).div_(std)
