"""The stock way to train either recipe: open_clip, peft and the textbook formulas, in a plain loop.

It gets what a careful user would give it: fused attention and AdamW, no graph for frozen towers, all captions in one
call, and bf16 and activation checkpointing on a GPU. Its workers decode and tokenise. It pads each text
to the context length, as open_clip does.
"""

import copy

import open_clip
import torch
import torch.nn.functional as F
from peft import LoraConfig, inject_adapter_in_model
from torch import nn


def exp_map(v, k):
    scaled = k.sqrt() * v.norm(dim=-1, keepdim=True)
    return scaled.sinh() * v / scaled.clamp_min(1e-8)


def time_part(x, k):
    return (1 / k + x.square().sum(-1, keepdim=True)).sqrt()


def pairwise(x, y, k):
    inner = x @ y.mT - time_part(x, k) @ time_part(y, k).mT
    return (-k * inner).clamp_min(1 + 1e-7).acosh() / k.sqrt()


def diagonal_loss(logits):
    return F.cross_entropy(logits, torch.arange(len(logits), device=logits.device))


def entailment(tokens, mask, own, other, k):
    weights = (-pairwise(tokens, other[:, None], k)[..., 0] / 0.07).masked_fill(~mask, -torch.inf).softmax(-1)
    space, time = ((weights[..., None] * part).sum(1) for part in (tokens, time_part(tokens, k)))
    parent = space / (k * (time.square() - space.square().sum(-1, keepdim=True))).sqrt()
    inner = k * ((parent * own).sum(-1, keepdim=True) - time_part(parent, k) * time_part(own, k))
    norm = parent.norm(dim=-1, keepdim=True)
    cosine = (time_part(own, k) + time_part(parent, k) * inner) / (norm * (inner.square() - 1).clamp_min(1e-8).sqrt())
    aperture = (2 / (k.sqrt() * norm)).clamp_max(1 - 1e-6).asin()
    return (cosine.clamp(-1 + 1e-6, 1 - 1e-6).acos() - 1.2 * aperture).relu().mean()


class SeparateAttention(nn.Module):
    """peft needs q, k and v as layers. The weights are random here anyway."""

    def __init__(self, fused):
        super().__init__()
        self.heads, self.out = fused.num_heads, fused.out_proj
        self.q, self.k, self.v = (nn.Linear(self.out.in_features, self.out.in_features) for _ in range(3))

    def forward(self, x, **_):
        q, k, v = (layer(x).unflatten(-1, (self.heads, -1)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        return self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class Stock:
    def __init__(self, arch, device, **options):
        self.model, _, self.preprocess = open_clip.create_model_and_transforms(
            arch, device=device, force_custom_text=True, **options
        )
        self.tokenizer, self.device = open_clip.get_tokenizer(arch), torch.device(device)

    def autocast(self):
        bf16 = self.device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.autocast(self.device.type, torch.bfloat16, enabled=bf16)

    def update(self, loss):
        self.optimiser.zero_grad()
        loss.backward()
        self.optimiser.step()
        return loss.item()

    @torch.no_grad()
    def encode_text(self, texts):
        return torch.cat([self.model.encode_text(ids.to(self.device)) for ids in self.tokenizer(texts).split(64)])


class StockHANCLIP(Stock):
    texts = (("positive", 77), ("wrapped", 77), ("negative", 77))  # the roles that `step` takes, and their contexts

    def __init__(self, arch, device):
        super().__init__(arch, device)
        for block in self.model.text.transformer.resblocks:
            block.attn = SeparateAttention(block.attn).to(device)
        lora = LoraConfig(r=2, lora_alpha=1, use_rslora=True, lora_dropout=0.25, target_modules=["q", "k", "v"])
        inject_adapter_in_model(lora, self.model).train()
        self.optimiser = torch.optim.AdamW([p for p in self.model.parameters() if p.requires_grad], 1e-4, fused=True)

    def step(self, pixels, *ids):
        with self.autocast():
            with torch.no_grad():
                image = self.model.encode_image(pixels)
            text = self.model.encode_text(torch.cat(ids))
        k, (p, w, n) = torch.tensor(0.1, device=self.device), F.normalize(text.float(), dim=-1).chunk(3)
        hi, hp, hw, hn = (exp_map(2 * x, k) for x in (F.normalize(image.float(), dim=-1), p, w, n))
        pairs = (hw, hi), (hi, torch.cat([hw, hn])), (hw, torch.cat([hp, hn]))
        loss = sum(diagonal_loss(-pairwise(a, b, k) / 0.01) for a, b in pairs)
        return self.update(loss + (1 - F.cosine_similarity(p - n, w - n) + F.cosine_similarity(n - w, p - w)).mean())


class StockHyFL(Stock):
    texts = (("long", 248), ("short", 248), ("short", 77))

    def __init__(self, arch, device):
        super().__init__(arch, device, force_context_length=248)
        self.teacher = copy.deepcopy(self.model).eval().requires_grad_(False)  # it is only ever given 77 positions
        self.model.visual.output_tokens = self.model.text.output_tokens = True
        self.model.train().set_grad_checkpointing(self.device.type == "cuda")
        self.logs = nn.Parameter(torch.tensor([512**-0.5, 512**-0.5, 1.0], device=device).log())
        self.optimiser = torch.optim.AdamW([*self.model.parameters(), self.logs], 1e-5, fused=True)

    def step(self, pixels, long_ids, short_ids, teacher_ids):
        visual, text, ids = self.model.visual, self.model.text, torch.cat([long_ids, short_ids])
        with self.autocast():
            with torch.no_grad():
                teacher_text = self.teacher.encode_text(teacher_ids, True)
                teacher = (teacher_text @ self.teacher.encode_image(pixels, True).T).float() / 0.005
            (image, patches), (pooled, words) = visual(pixels), text(ids)
            patches, words = patches @ visual.proj, words[: len(pixels)] @ text.text_projection
        image_scale, text_scale, k = self.logs.exp()
        image, patches = (exp_map(image_scale * x.float(), k) for x in (image, patches))
        long, short, words = (exp_map(text_scale * x.float(), k) for x in (*pooled.chunk(2), words))
        to_long, to_short = pairwise(long, image, k), pairwise(short, image, k)
        loss = sum(
            w * (diagonal_loss(-d / 0.07) + diagonal_loss(-d.T / 0.07)) / 2 for w, d in ((1, to_long), (0.1, to_short))
        )
        loss += 0.05 * F.kl_div((-to_short / 0.005).log_softmax(1), teacher.softmax(1), reduction="batchmean")
        real = torch.arange(248, device=self.device) < long_ids.argmax(1, keepdim=True)
        every = torch.ones_like(patches[..., 0], dtype=torch.bool)
        loss += 0.1 * (entailment(words, real, long, image, k) + entailment(patches, every, image, long, k))
        shares = ((k.sqrt() * long.norm(dim=-1)).asinh() / k.sqrt()).softmax(0)
        return self.update(loss + 0.1 * (shares * shares.log()).sum())
