"""A `Model` around the user's own open_clip or transformers module, which is run as it stands and never copied."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import open_clip
import torch
from torch import Tensor, nn

from hyplib.errors import HyplibError
from hyplib.models.architecture import Backbone
from hyplib.models.backbones import find_folder, open_clip_image_reader, transformers_image_reader
from hyplib.models.cache import FeatureCache
from hyplib.models.cached_tower import CachedTower
from hyplib.models.inputs import ImageInput, ImageReader, TextInput, TextReader, Tokenizer, bundled_tokenizer
from hyplib.models.lift import Lift
from hyplib.models.model import Model
from hyplib.models.towers import Features, Tower


class _WholeTower(Tower):
    """A tower that is one call of `encode`."""

    def __init__(self, module: nn.Module, encode: Callable[[Sequence[Any]], Tensor], read: Any) -> None:
        preprocessing = read if isinstance(read, ImageReader) else "text"
        super().__init__(module, nn.ModuleList(), (), f"{type(module).__name__} {preprocessing}")
        self.encode = encode
        self.read = read

    def stem(self, items: Sequence[Any]) -> Any:
        return None

    def forward(self, items: Sequence[Any], tokens: bool = False, start: Any = None) -> Features:
        return Features(self.encode(items).float())


def _tokenizer(given: Any, vocabulary_size: int | None, source: str = "") -> Tokenizer:
    """The given tokenizer, or else the one at the model's `source`, or else CLIP's if the vocabulary has its size."""
    if isinstance(given, open_clip.SimpleTokenizer):
        return Tokenizer("clip", given)
    if isinstance(given, open_clip.tokenizer.HFTokenizer):
        return Tokenizer("open_clip", given)
    if given is not None:
        return Tokenizer("transformers", getattr(given, "tokenizer", given))  # a processor holds one
    if source:
        return Tokenizer.load("transformers", source)
    if vocabulary_size != bundled_tokenizer().vocab_size:
        raise HyplibError("This model has no CLIP vocabulary. Give its own: hyplib.load(model, tokenizer=...).")
    return Tokenizer.load("clip")


class BorrowedModel(Model):
    """It follows the module's weights and device as they change, so it can score them during the user's training."""

    def __init__(self, module: Any, lift: Lift | None = None, tokenizer: Any = None) -> None:
        from accelerate.utils import extract_model_from_parallel  # loading a model by name needs no accelerate

        nn.Module.__init__(self)
        module = extract_model_from_parallel(module, keep_torch_compile=False)
        self.is_open_clip = hasattr(module, "encode_image") and hasattr(module, "visual")
        if self.is_open_clip:
            settings = open_clip.get_model_preprocess_cfg(module)
            size = np.max(getattr(module.visual, "image_size", 224)).item()
            reader = open_clip_image_reader("The model", {"vision_cfg": {"image_size": size}}, settings)
            tokenizer = _tokenizer(tokenizer, getattr(module, "vocab_size", None))
            context_length = module.context_length
        elif getattr(getattr(module, "config", None), "model_type", None) in ("clip", "siglip"):
            folder = find_folder(module.name_or_path) if module.name_or_path else None
            reader = transformers_image_reader(folder, module.config)
            tokenizer = _tokenizer(tokenizer, module.config.text_config.vocab_size, str(folder or ""))
            context_length = module.config.text_config.max_position_embeddings
        else:
            raise HyplibError(f"A {type(module).__name__} is no CLIP or SigLIP of open_clip or transformers.")
        self.backbone = Backbone(type(module).__name__, {}, tokenizer, reader, downloadable=False)
        text_reader = TextReader(tokenizer, context_length, causal=False, end_id=None)  # which pads every text
        self.text: Any = _WholeTower(module, self._encode_texts, text_reader)
        self.image: Any = _WholeTower(module, self._encode_images, reader)
        self.cache = FeatureCache(limit=0)
        self.cached_text = CachedTower(self.text, self.cache)
        self.cached_image = CachedTower(self.image, self.cache)
        with self.inference():
            self.width = self._encode_texts(text_reader([""])).shape[1]
        self.lift = lift or Lift("euclidean", self.width)
        self.logit_terms = {name: value for name, value in module.named_parameters() if name.startswith("logit_")}
        self.history = {}
        self.trained_on = np.empty(0, np.uint64)

    def _encode_texts(self, items: Sequence[TextInput]) -> Tensor:
        ids = torch.tensor([item.ids for item in items], device=self.device)
        module = self.text.inner
        return module.encode_text(ids) if self.is_open_clip else module.get_text_features(ids).pooler_output

    def _encode_images(self, items: Sequence[ImageInput]) -> Tensor:
        module = self.image.inner
        pixels: list[Any] = [item.pixels for item in items]
        dtype = next(weight.dtype for weight in module.parameters() if weight.ndim == 4)  # the patch embedding's
        images = self.image.read.normalise(torch.stack(pixels).to(self.device)).to(dtype)
        return module.encode_image(images) if self.is_open_clip else module.get_image_features(images).pooler_output
