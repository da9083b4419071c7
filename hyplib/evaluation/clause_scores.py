"""Clause scoring: an image should be inside what a text affirms and outside what it denies.

A phrase's similarity is first standardised over a bank of unlabelled images, since a raw similarity says little
about presence. The constants were chosen on validation photos; docs/methods.md has the reasons.
"""

import re
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from hyplib.evaluation.ranking import paired_products
from hyplib.text.clauses import concepts, read_query

Encode = Callable[[Sequence[str]], Tensor]

PRESENT_ABOVE = 0.75  # standard deviations
PENALTY_ABOVE = 1.5
PENALTY_WEIGHT = 1.0


def _bare(phrase: str) -> str:
    return re.sub(r"^(?:an?|the|any|some) ", "", phrase.strip().lower())


def _spread(phrases: Tensor, bank: Tensor) -> tuple[Tensor, Tensor]:
    """Mean and standard deviation of each phrase's inner product with the bank."""
    moments = [torch.std_mean(part @ bank.T, dim=1, correction=0) for part in phrases.split(max(1, 2**24 // len(bank)))]
    return torch.cat([mean for _, mean in moments]), torch.cat([std for std, _ in moments]).clamp_min(1e-6)


class ClauseRanking:
    """For retrieval: similarity to all that is affirmed, less a penalty where a denied thing stands out.

    A text without negation keeps exactly its plain scores.
    """

    def __init__(self, texts: Sequence[str], gallery: Tensor, bank: Tensor, encode: Encode) -> None:
        readings = [read_query(text) for text in texts]
        self.gallery, self.shape = gallery, (len(texts), len(gallery))
        self.queries = encode(
            [", ".join(reading.affirmed) or text for reading, text in zip(readings, texts, strict=True)]
        )
        self.level, self.scale = _spread(self.queries, bank)
        # A text that only denies has nothing to be near: it stays at its mean level, less the penalties.
        self.only_denies = torch.tensor([bool(r.denied and not r.affirmed) for r in readings], device=gallery.device)
        phrases = {phrase: i for i, phrase in enumerate(dict.fromkeys(_bare(p) for r in readings for p in r.denied))}
        self.phrases = encode(list(phrases)) if phrases else gallery[:0]
        self.phrase_mean, self.phrase_std = _spread(self.phrases, bank) if phrases else (self.level[:0], self.level[:0])
        slots = max(len(reading.denied) for reading in readings)
        table = [[phrases[_bare(p)] for p in r.denied] + [-1] * (slots - len(r.denied)) for r in readings]
        self.denied = torch.tensor(table, dtype=torch.long, device=gallery.device)  # (texts, slots), -1 where empty

    def _score(self, rows: Tensor | slice, products: Callable[[Tensor], Tensor]) -> Tensor:
        """`products` takes one vector for each row, and gives (rows, columns)."""
        scores = products(self.queries[rows]).where(~self.only_denies[rows, None], self.level[rows, None])
        for phrase in self.denied[rows].T:
            z = (products(self.phrases[phrase]) - self.phrase_mean[phrase, None]) / self.phrase_std[phrase, None]
            penalty = PENALTY_WEIGHT * self.scale[rows, None] * F.softplus(z - PENALTY_ABOVE, beta=2)
            scores = scores - penalty * (phrase >= 0)[:, None]
        return scores

    def block(self, rows: slice, columns: slice) -> Tensor:
        return self._score(rows, lambda vectors: vectors @ self.gallery[columns].T)

    def pairs(self, rows: Tensor, columns: Tensor) -> Tensor:
        def score(rows: Tensor, images: Tensor) -> Tensor:
            return self._score(rows, lambda vectors: (vectors * images).sum(-1, keepdim=True))[:, 0]

        return torch.cat(
            [score(i, self.gallery[j]) for i, j in zip(rows.split(1024), columns.split(1024), strict=True)]
        )


class ClauseChoices:
    """For multiple choice: the mean log-probability that each of an option's clauses is true of the image.

    Images come as (n, views, d), the whole image first. A question without negation keeps its plain scores.
    """

    def __init__(self, options: Sequence[Sequence[str]], views: Tensor, bank: Tensor, encode: Encode) -> None:
        phrases: dict[str, int] = {}
        self.clauses: list[list[tuple[int, int]]] = []  # for each option: (phrase, sign), with sign 0 for plain
        for group in options:
            readings = [read_query(text) for text in group]
            for text, reading in zip(group, readings, strict=True):
                signed = [(_bare(concept), 1) for phrase in reading.affirmed for concept in concepts(phrase)]
                signed += [(_bare(phrase), -1) for phrase in reading.denied]
                if not any(other.negated for other in readings):
                    signed = [(text, 0)]
                self.clauses.append([(phrases.setdefault(p, len(phrases)), sign) for p, sign in signed or [(text, 1)]])
        self.views, self.phrases = views, encode(list(phrases))
        moments = [
            torch.std_mean(self._evidence(bank @ part.T), dim=0, correction=0) for part in self.phrases.split(64)
        ]
        self.mean = torch.cat([mean for _, mean in moments])
        self.std = torch.cat([std for std, _ in moments]).mean().clamp_min(1e-6)  # one for all: it is the steadier

    @staticmethod
    def _evidence(similarities: Tensor) -> Tensor:
        """(n, views, ...) -> (n, ...): the whole image's plus its best region's, which finds small objects."""
        return similarities[:, 0] + similarities.amax(dim=1)

    def pairs(self, rows: Tensor, columns: Tensor) -> Tensor:
        flat = [(at, *clause) for at, row in enumerate(rows.tolist()) for clause in self.clauses[row]]
        at, phrase, sign = torch.tensor(flat, device=self.views.device).T
        similarities = paired_products(self.phrases[:, None], self.views, phrase, columns.to(at.device)[at])
        z = (self._evidence(similarities) - self.mean[phrase]) / self.std
        terms = F.logsigmoid(sign * (z - PRESENT_ABOVE)).where(sign != 0, similarities[:, 0])
        return terms.new_zeros(len(rows)).index_add(0, at, terms) / at.bincount()
