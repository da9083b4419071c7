"""Writes the files that test what a negation method has learned: python benchmarks/negation.py DATA_ROOT

They go into DATA_ROOT/negation, where negation.yaml looks for them. The questions have NegBench's form, and are
made from its lists of the objects that COCO's val2017 photos show and lack.

    known_wording.csv, new_wording.csv   the same questions, in the recipe's wordings and in those of wordings.py
    held_out_objects.csv                 questions in the recipe's wordings, on a quarter of COCO's classes
    train_without_them.jsonl             the training rows, less those labels and every caption that names one

Settings are chosen on the rest. They are made from training photos outside the sample that the preset `coco` gives
to HANCLIP, so its models can be scored on them.

    validation_questions.csv             questions in the recipe's wordings, on labelled photos
    validation_choices.csv               questions as NegBench's paper describes its own, on more labelled photos
    validation_{plain,negated}.jsonl     captioned photos, without a true denial and with one
    train_without_validation.jsonl       the training rows, less the photos of validation_questions and of retrieval
    train_small.jsonl                    1,000 of HANCLIP's rows
"""

import csv
import random
import re
import sys
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

import wordings

from hyplib.data.denials import nouns
from hyplib.data.hashes import all_image_hashes, remembered_images
from hyplib.data.readers import read_records
from hyplib.data.sides import limit_rows
from hyplib.data.splits import write_manifest
from hyplib.parameters import load_config
from hyplib.text.absence import statement, with_denial
from hyplib.text.captions import with_article

PHOTOS = 600
CHOICE_PHOTOS = 2000
CAPTIONS = 3000
LABELS = "negbench/COCO_val_negated_retrieval_llama3.1_rephrased_affneg_true.csv"


def new_wording(affirmed, denied, rng):
    forms = wordings.BOTH if affirmed and denied else wordings.AFFIRMED if affirmed else wordings.DENIED
    a, noun = "".join(affirmed), "".join(denied)
    return rng.choice(forms).format(a=with_article(a), b=with_article(noun), noun=noun)


def plain_wording(affirmed, denied, rng):
    forms = wordings.PLAIN_DENIED
    if affirmed:
        forms = wordings.PLAIN_BOTH if denied else wordings.PLAIN_AFFIRMED
    noun = "".join(denied)
    return rng.choice(forms).format(a=" and ".join(map(with_article, affirmed)), b=with_article(noun), noun=noun)


def write_questions(path, records, word, photos=PHOTOS, most_affirmed=1):
    """One question of each type for each photo. A true answer that only affirms names up to `most_affirmed` things."""
    things, words = random.Random(0), random.Random(1)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(
            ["image_path", "correct_answer", *(f"caption_{i}" for i in range(4)), "correct_answer_template"]
        )
        for record in records[:photos]:
            for kind in ("positive", "negative", "hybrid"):
                there, absent = [things.choice(record.objects)], [things.choice(record.absent_objects)]
                true = (there if kind != "negative" else [], absent if kind != "positive" else [])
                if kind == "positive":
                    true = (list(dict.fromkeys([*there, *record.objects]))[:most_affirmed], [])
                options = [word(*sides, words) for sides in (true, (absent, there), (absent, []), ([], there))]
                writer.writerow([Path(record.image).name, 0, *options, kind])


def only(things, records):
    """The records with just these things, if they show one of them and lack one."""
    found = []
    for record in records:
        there, absent = (tuple(x for x in listed if x in things) for listed in (record.objects, record.absent_objects))
        if there and absent:
            found.append(replace(record, objects=there, absent_objects=absent))
    return found


def with_likely_absences(records, labelled):
    """Each record with the three things that it lacks and that most often go with what it shows."""
    companions = defaultdict(Counter)
    for record in labelled:
        for thing in record.objects:
            companions[thing].update(record.objects)
    for record in records:
        counts = sum((companions[thing] for thing in record.objects), Counter())
        likely = [thing for thing, _ in counts.most_common() if thing not in record.objects]
        yield replace(record, absent_objects=likely[:3])


def apart_from(others, records):
    """The records that are no copy of one of the `others`. The two training sets share thousands of photos."""
    is_copy = remembered_images(records, all_image_hashes(others))
    return [record for record in records if not is_copy[record.image]]


root = Path(sys.argv[1])
(folder := root / "negation").mkdir(exist_ok=True)
training = read_records(root / "coco_labelled/train.jsonl", also=[root / "coco_captioned/train.jsonl"])
classes = sorted({thing for record in training for thing in record.objects})
tested = [x for x in read_records(root / LABELS, root / "coco/val2017", need_images=False) if Path(x.image).is_file()]
write_questions(folder / "known_wording.csv", only(classes, tested), statement)
write_questions(folder / "new_wording.csv", only(classes, tested), new_wording)

held_out = [thing for thing in classes if thing != "person"][::4]
write_questions(folder / "held_out_objects.csv", only(held_out, tested), statement)
named = re.compile(rf"\b(?:{'|'.join(thing.split()[-1] for thing in held_out)})(?:e?s)?\b", re.IGNORECASE)
rows = [replace(x, objects=tuple(thing for thing in x.objects if thing not in held_out)) for x in training]
write_manifest([x for x in rows if not named.search(" ".join(x.captions))], folder / "train_without_them.jsonl")
print(f"Held out: {', '.join(held_out)}.")

rng = random.Random(0)
hanclip_rows = limit_rows(read_records(root / "coco_captioned/train.jsonl"), load_config("coco").hanclip)
write_manifest(hanclip_rows[:1000], folder / "train_small.jsonl")
unseen = apart_from(hanclip_rows, training)
labelled = rng.sample([x for x in unseen if x.objects], CHOICE_PHOTOS)
captioned = rng.sample([x for x in unseen if x.captions], CAPTIONS)
asked = list(with_likely_absences(labelled, training))
write_questions(folder / "validation_choices.csv", asked, plain_wording, CHOICE_PHOTOS, most_affirmed=2)
asked = [replace(x, absent_objects=[thing for thing in classes if thing not in x.objects]) for x in labelled]
write_questions(folder / "validation_questions.csv", asked, statement)
write_manifest(captioned, folder / "validation_plain.jsonl")
negated = []
for record in captioned:
    absent = rng.choice([x for x in classes if x not in ("person", *nouns(record.captions[0]))])
    negated.append(replace(record, captions=(str(with_denial(record.captions[0], absent, rng)),)))
write_manifest(negated, folder / "validation_negated.jsonl")
write_manifest(apart_from(labelled[:PHOTOS] + captioned, training), folder / "train_without_validation.jsonl")
