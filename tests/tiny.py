"""Tiny random models that need no download. Each `tiny_` function fills `folder` and returns a name to load."""

import io
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2}
VISION = SIZES | {"image_size": 32, "patch_size": 8}
CORPUS = [
    "a photo of a dog and a cat but no leash",
    "there is not a red apple in the top left corner of this picture",
    "the quick brown fox jumps over the lazy dog without 0123456789",
    "an image that shows a small blue bird on the right next to a large green tree at the bottom",
]


def tiny_clip(folder: Path, **changes: Any) -> str:
    """An open_clip CLIP with the real vocabulary. `changes` replace settings, or extend `vision_cfg` and `text_cfg`."""
    shared = {"width": 32, "layers": 3, "mlp_ratio": 2.0}
    vision = shared | {"image_size": 32, "patch_size": 8, "head_width": 16} | changes.pop("vision_cfg", {})
    text = shared | {"context_length": 77, "vocab_size": 49408, "heads": 2} | changes.pop("text_cfg", {})
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tiny.json").write_text(json.dumps({"embed_dim": 32, "vision_cfg": vision, "text_cfg": text} | changes))
    return f"{folder / 'tiny.json'}:random"


def _save(kind: Any, config: Any, folder: Path, *inputs: Any) -> str:
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = kind(config)
        for parameter in model.parameters():  # fresh norms and biases are all alike, which would hide a mix-up
            parameter += 0.02 * torch.randn_like(parameter)
    for part in (model, *inputs):
        part.save_pretrained(folder)
    return str(folder)


def tiny_siglip(folder: Path) -> str:
    """A transformers SigLIP of 64 positions, with a vocabulary of 200 pieces."""
    import sentencepiece
    from transformers import SiglipConfig, SiglipImageProcessor, SiglipModel, SiglipTokenizer

    pieces = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=pieces,
        model_type="bpe",
        vocab_size=200,
        pad_id=0,
        eos_id=1,
        unk_id=2,
        bos_id=-1,
        num_threads=1,
        minloglevel=2,
    )
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "spiece.model").write_bytes(pieces.getvalue())
    tokenizer = SiglipTokenizer(str(folder / "spiece.model"), model_input_names=["input_ids"])
    text = SIZES | {"vocab_size": 200, "max_position_embeddings": 64, "bos_token_id": None, "eos_token_id": 1}
    config = SiglipConfig(text_config=text, vision_config=VISION)
    return _save(SiglipModel, config, folder, tokenizer, SiglipImageProcessor(size={"height": 32, "width": 32}))


def tiny_siglip2(folder: Path) -> str:
    """SigLIP 2 as it is published: SigLIP's towers, and Gemma's tokenizer with a `do_lower_case` that it ignores."""
    from transformers import GemmaTokenizer, SiglipConfig, SiglipImageProcessor, SiglipModel

    pieces = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "▁", *map(chr, range(33, 127))]
    options = {"do_lower_case": True, "add_eos_token": True, "add_bos_token": False, "padding_side": "right"}
    tokenizer = GemmaTokenizer({piece: i for i, piece in enumerate(pieces)}, [], **options)
    text = SIZES | {"vocab_size": 100, "max_position_embeddings": 64, "bos_token_id": None, "eos_token_id": 1}
    config, resize = SiglipConfig(text_config=text, vision_config=VISION), {"height": 32, "width": 32}
    return _save(SiglipModel, config, folder, tokenizer, SiglipImageProcessor(size=resize, resample=2))


def tiny_transformers_clip(folder: Path) -> str:
    """A transformers CLIP with QuickGELU and the real vocabulary."""
    from open_clip.tokenizer import SimpleTokenizer
    from transformers import CLIPConfig, CLIPImageProcessor, CLIPModel, CLIPTokenizer

    bundled = SimpleTokenizer()
    words = [*list(bundled.encoder)[:-2], "<|startoftext|>", "<|endoftext|>"]
    tokenizer = CLIPTokenizer({word: i for i, word in enumerate(words)}, list(bundled.bpe_ranks), model_max_length=77)
    processor = CLIPImageProcessor(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32})
    config = CLIPConfig(text_config=SIZES, vision_config=VISION, projection_dim=32)
    return _save(CLIPModel, config, folder, tokenizer, processor)


def tiny_open_clip_siglip(folder: Path) -> str:
    """SigLIP as open_clip publishes it: a timm image tower, and a tokenizer that leaves the cleaning to open_clip."""
    from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers
    from transformers import PreTrainedTokenizerFast

    pieces = Tokenizer(models.BPE(unk_token="<unk>"))
    pieces.pre_tokenizer = pre_tokenizers.Metaspace()
    special = ["<pad>", "</s>", "<unk>"]
    pieces.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=200, special_tokens=special, show_progress=False))
    pieces.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=pieces, eos_token="</s>", pad_token="</s>", unk_token="<unk>")
    tokenizer.save_pretrained(folder / "tokenizer")
    trunk = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 3, "num_heads": 2}
    vision = {"timm_model_name": "vit_base_patch16_siglip_224", "timm_pool": "map", "timm_proj": "none"}
    text = {"context_length": 64, "vocab_size": 200, "no_causal_mask": True, "proj_bias": True, "pool_type": "last"}
    text |= {"hf_tokenizer_name": str(folder / "tokenizer"), "tokenizer_kwargs": {"clean": "canonicalize"}}
    vision |= {"timm_model_kwargs": trunk}
    return tiny_clip(folder, vision_cfg=vision, text_cfg=text, custom_text=True, init_logit_bias=-10)


def as_sentence_transformers(folder: Path, path: str = "0_CLIPModel", *later_modules: str) -> str:
    """A CLIP in the layout of sentence-transformers/clip-ViT-B-32, or with no `path` in that of newer releases."""
    tiny_transformers_clip(folder / path)
    modules = [(path, "CLIPModel" if path else "Transformer")]
    modules += [(f"{i}_{kind}", kind) for i, kind in enumerate(later_modules, 1)]
    listing = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for i, (path, kind) in enumerate(modules)
    ]
    (folder / "modules.json").write_text(json.dumps(listing))
    return str(folder)


def noise_images() -> list[Image.Image]:
    """Noise shows any shift of a crop. The sizes make the libraries round theirs differently."""
    random = np.random.default_rng(0)
    sizes = [(32, 32), (47, 61), (90, 41), (17, 23), (32, 35)]
    return [Image.fromarray(random.integers(0, 256, (*size, 3), dtype=np.uint8)) for size in sizes]


@torch.no_grad()
def nudge(model: torch.nn.Module) -> None:
    """Move whatever trains, as training would."""
    random = torch.Generator().manual_seed(1)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter += 0.05 * torch.randn(parameter.shape, generator=random)
