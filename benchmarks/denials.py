"""Does "a bench without people" find benches without people?

    python benchmarks/denials.py MODEL MANIFEST

The manifest lists each photo's `objects`. Every object counts that ten photos show with a person and ten without.
The last lines tell how often a photo scores higher with the true one of "with a bench" and "without a bench".
"""

import random
import sys
from collections import Counter

import numpy as np
import torch

import hyplib
from hyplib.data.readers import read_records
from hyplib.evaluation.statistics import interval
from hyplib.search import Index
from hyplib.text.captions import with_article

model, records = hyplib.load(sys.argv[1]), read_records(sys.argv[2])
shows = {record.image: set(record.objects) for record in records}
vectors = dict(zip(shows, model.index_vectors(shows).cpu(), strict=True))


def libraries(thing):
    """Each library's photos, and how many results are scored."""
    rng = random.Random(thing)
    right = [photo for photo, found in shows.items() if thing in found and "person" not in found]
    wrong = [photo for photo, found in shows.items() if {thing, "person"} <= found]
    others = [photo for photo, found in shows.items() if thing not in found]
    if min(len(right), len(wrong)) >= 10:
        yield "all photos, top 10", list(shows), 10
        yield "20 photos, top 3", rng.sample(right, 3) + rng.sample(wrong, 5) + rng.sample(others, 12), 3
        crowded = [photo for photo, found in shows.items() if "person" in found]
        yield "98% with people, top 10", rng.sample(right, 10) + crowded, 10


shares = {}
for thing in sorted(set().union(*shows.values()) - {"person"}):
    for name, photos, top in libraries(thing):
        index, row = Index(model, photos, torch.stack([vectors[photo] for photo in photos])), []
        for query in (with_article(thing), f"{with_article(thing)} without people"):
            found = [shows[result["image"]] for result in index.search(query, top)["results"]]
            row.append(np.mean([(thing in one and "person" not in one, "person" in one) for one in found], axis=0))
        shares.setdefault(name, []).append(100 * np.array(row))

for name, rows in shares.items():
    plain, denied = np.swapaxes(rows, 0, 1)  # (objects, 2) each
    for column, metric in enumerate(("right", "with a person")):
        before, after = plain[:, column], denied[:, column]
        low, high = interval(after - before)
        print(
            f"{name}, {len(rows)} things, {metric}: {before.mean():.1f} -> {after.mean():.1f} [{low:+.1f}, {high:+.1f}]"
        )


def right_choices(thing, scorer):
    """The percentage of right choices among the photos that lack the thing, and among those that show it."""
    texts = [f"a photo {word} {with_article(thing)}" for word in ("without", "with")]
    chooses_with = (torch.stack(list(vectors.values())) @ model.query_vectors(texts, scorer=scorer).cpu().T).argmax(1)
    is_shown = torch.tensor([thing in found for found in shows.values()])
    return [100 * (chooses_with[is_shown == side] == side).float().mean().item() for side in (False, True)]


counts = Counter(thing for found in shows.values() for thing in found)
common = [thing for thing, count in counts.items() if count >= 20]
for name, things in (("person", ["person"]), (f"{len(common)} things", common)):
    for scorer in ("plain", "clauses"):
        absent, present = np.mean([right_choices(thing, scorer) for thing in things], axis=0)
        print(f"with or without, {name}, {scorer}: {absent:.1f} right where absent, {present:.1f} where present")
