"""Tiny random models that need no download. Each function writes into `folder` and returns a name for `hyplib.load`."""

import io
import json
from pathlib import Path
from typing import Any

import torch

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
