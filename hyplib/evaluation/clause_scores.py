"""Clause scoring: an image should be inside what a text affirms and outside what it denies.

The constants were chosen on training photos; docs/methods.md has the reasons.
"""

import re
from collections.abc import Callable, Collection, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from hyplib.evaluation.ranking import paired_products
from hyplib.text.clauses import concepts, read_query

Encode = Callable[[Sequence[str]], Tensor]
Wording = tuple[str, float]  # with what its absent level is raised by

# Assorted things, of which any photo shows few. None is a class of COCO, on which we measure.
NOUNS = """tree flower grass mountain river cloud building bridge fence tower window door lamp carpet curtain mirror
    shelf pillow basket box bucket ladder rope candle guitar piano drum camera newspaper map flag tent barrel hammer
    wheel tractor helicopter rabbit deer duck fish butterfly lion monkey snake frog bread cheese soup tomato lemon egg
    mushroom hat shoe glove scarf necklace coin key balloon statue fountain cave""".split()  # noqa: SIM905
# Captions seldom say "person", so no one word finds them all.
PEOPLE = ("person", "people", "man", "woman", "child")
ABSENT_SHARE = 0.025  # so few of a bank's images are taken to lack a thing, however common it is
# The rest are in z, the unit of `Presence`.
PRESENT_ABOVE, SHARPNESS = 2.75, 0.5
PENALTY_ABOVE, PENALTY_WEIGHT = 1.0, 0.25
SURE_ABOVE = 4.0
BEST_OF_FIVE = 1.0  # the best of PEOPLE stands so much higher by chance alone


def _wordings(phrase: str) -> list[Wording]:
    bare = re.sub(r"^(?:an?|the|any|some) ", "", phrase.strip().lower())
    people = re.fullmatch("people|persons?|humans?|(?:any|some)(?:one|body)", bare)
    return [(word, BEST_OF_FIVE) for word in PEOPLE] if people else [(bare, 0.0)]


class Presence:
    """How far a phrase stands above the level at which it is absent, as z. Images are (n, views, d), the whole first.

    A raw similarity says little: some images are near every phrase, and some phrases near every image.
    """

    def __init__(self, images: Tensor, bank: Tensor, encode: Encode) -> None:
        self.bank, self.encode = bank, encode
        usual = self.evidence(bank @ (nouns := encode(NOUNS)).T)
        self.bank_level, self.unit = usual.median(1).values, usual.std(1).median().clamp_min(1e-6)
        self.image_level = self.bank_level if images is bank else self.evidence(images @ nouns.T).median(1).values

    @staticmethod
    def evidence(similarities: Tensor) -> Tensor:
        """(n, views, ...) -> (n, ...): the whole image's, mixed with its best region's, which finds small objects."""
        return similarities[:, 0].lerp(similarities.amax(dim=1), 0.4)

    def absent_level(self, phrases: Tensor) -> Tensor:
        rank, parts = 1 + int(ABSENT_SHARE * len(self.bank)), phrases.split(max(1, 2**24 // self.bank[..., 0].numel()))
        return torch.cat(
            [(self.evidence(self.bank @ x.T) - self.bank_level[:, None]).kthvalue(rank, 0).values for x in parts]
        )

    def read(self, wordings: Collection[Wording]) -> tuple[Tensor, Tensor]:
        """Their vectors and absent levels."""
        vectors = self.encode([word for word, _ in wordings])
        return vectors, self.absent_level(vectors) + self.unit * vectors.new_tensor([raised for _, raised in wordings])

    def z(self, evidence: Tensor, absent_level: Tensor, images: Tensor | slice) -> Tensor:
        return (evidence - self.image_level[images] - absent_level) / self.unit


class ClauseRanking:
    """For retrieval: similarity to all that is affirmed, less a penalty for the denied thing that shows most.

    A text that denies nothing keeps exactly its plain scores.
    """

    def __init__(self, texts: Sequence[str], gallery: Tensor, bank: Tensor, encode: Encode) -> None:
        readings = [read_query(text) for text in texts]
        affirmed = [", ".join(reading.affirmed) for reading in readings]
        self.gallery, self.shape = gallery, (len(texts), len(gallery))
        self.queries = encode([phrase or text for phrase, text in zip(affirmed, texts, strict=True)])
        denied = [[word for phrase in reading.denied for word in _wordings(phrase)] for reading in readings]
        phrases = {word: i for i, word in enumerate(dict.fromkeys(word for words in denied for word in words))}
        slots = max(map(len, denied))
        table = [[phrases[word] for word in words] + [-1] * (slots - len(words)) for words in denied]
        self.denied = torch.tensor(table, dtype=torch.long, device=gallery.device)  # (texts, slots), -1 where empty
        if not slots:
            return
        views = gallery[:, None]
        self.presence = Presence(views, views if bank is gallery else bank[:, None], encode)
        self.phrases, self.phrase_level = self.presence.read(phrases)
        self.query_level = self.presence.absent_level(self.queries)
        # Up to three words name a kind of thing, which many photos show. From six on, a text describes one photo.
        self.kind = gallery.new_tensor([(6 - len(phrase.split())) / 3 for phrase in affirmed]).clamp(0, 1)
        self.affirms = gallery.new_tensor([bool(phrase) for phrase in affirmed])

    def _score(self, rows: Tensor | slice, columns: Tensor | slice, products: Callable[[Tensor], Tensor]) -> Tensor:
        """`products` takes one vector for each row, and gives (rows, columns)."""
        plain, denied = products(self.queries[rows]), self.denied[rows]
        if not denied.shape[1]:
            return plain
        presence, worst = self.presence, torch.full_like(plain, -torch.inf)
        for phrase in denied.T:
            z = presence.z(products(self.phrases[phrase]), self.phrase_level[phrase, None], columns)
            worst = worst.maximum(z.masked_fill(phrase[:, None] < 0, -torch.inf))
        # Once a kind of thing is surely there, more of it must not make up for what is denied.
        z = presence.z(plain, self.query_level[rows, None], columns)
        levelled = (z - 0.9 * F.softplus(z - SURE_ABOVE, beta=2)) * self.affirms[rows, None]
        typical = self.query_level[rows, None] + presence.bank_level.median()
        wanted = plain.lerp(typical + presence.unit * levelled, self.kind[rows, None])
        penalty = presence.unit * PENALTY_WEIGHT * F.softplus(worst - PENALTY_ABOVE, beta=2)
        return (wanted - penalty).where(denied[:, :1] >= 0, plain)

    def block(self, rows: slice, columns: slice) -> Tensor:
        return self._score(rows, columns, lambda vectors: vectors @ self.gallery[columns].T)

    def pairs(self, rows: Tensor, columns: Tensor) -> Tensor:
        def score(rows: Tensor, columns: Tensor) -> Tensor:
            images = self.gallery[columns]
            return self._score(rows, columns[:, None], lambda vectors: (vectors * images).sum(-1, keepdim=True))[:, 0]

        return torch.cat([score(i, j) for i, j in zip(rows.split(1024), columns.split(1024), strict=True)])


class ClauseChoices:
    """For multiple choice: the mean log-probability that each of an option's clauses is true of the image.

    Images come as (n, views, d), the whole image first. A question without negation keeps its plain scores.
    """

    def __init__(self, options: Sequence[Sequence[str]], views: Tensor, bank: Tensor, encode: Encode) -> None:
        phrases: dict[Wording, int] = {}
        self.clauses: list[list[tuple[list[int], int]]] = []  # for each option: (wordings, sign), 0 for plain
        for group in options:
            readings = [read_query(text) for text in group]
            for text, reading in zip(group, readings, strict=True):
                signed = [(_wordings(concept), 1) for phrase in reading.affirmed for concept in concepts(phrase)]
                signed += [(_wordings(phrase), -1) for phrase in reading.denied]
                if not any(other.negated for other in readings):
                    signed = [([(text, 0.0)], 0)]
                signed = signed or [([(text, 0.0)], 1)]
                self.clauses.append([([phrases.setdefault(w, len(phrases)) for w in ws], sign) for ws, sign in signed])
        self.views, self.presence = views, Presence(views, bank, encode)
        self.phrases, self.level = self.presence.read(phrases)

    def pairs(self, rows: Tensor, columns: Tensor) -> Tensor:
        clauses = [(at, words, sign) for at, row in enumerate(rows.tolist()) for words, sign in self.clauses[row]]
        at, sign = torch.tensor([(at, sign) for at, _, sign in clauses], device=self.views.device).T
        clause, phrase = at.new_tensor([(i, word) for i, (_, words, _) in enumerate(clauses) for word in words]).T
        images = columns.to(at.device)[at[clause]]
        similarities = paired_products(self.phrases[:, None], self.views, phrase, images)
        z = self.presence.z(self.presence.evidence(similarities), self.level[phrase], images)
        z = z.where(sign[clause] != 0, similarities[:, 0])
        best = z.new_full(at.shape, -torch.inf).scatter_reduce(0, clause, z, "amax")
        terms = F.logsigmoid(SHARPNESS * sign * (best - PRESENT_ABOVE)).where(sign != 0, best)
        return terms.new_zeros(len(rows)).index_add(0, at, terms) / at.bincount()
