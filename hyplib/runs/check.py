"""Says what a data set holds and what is wrong with it, before any training."""

import io
from collections import Counter
from collections.abc import Callable
from contextlib import redirect_stderr
from dataclasses import replace
from itertools import compress
from pathlib import Path
from statistics import median
from typing import Any

from hyplib.data.fingerprints import copy_keys
from hyplib.data.hashes import fingerprint_files
from hyplib.data.images import image_problem
from hyplib.data.parsers.formats import MULTIPLE_CHOICE
from hyplib.data.parsers.memory import Table, as_file
from hyplib.data.readers import ignored_data_hint, is_text_only_hierarcaps, merge_rows, read_rows
from hyplib.data.records import Record, placeholders
from hyplib.data.sides import require_groups_apart, require_known_splits, select_split
from hyplib.errors import HyplibError
from hyplib.runs.data import training_rows
from hyplib.training.recipes import RECIPES

TokenLengths = Callable[[list[str]], list[int]]
_TEXTS = ("captions", "long_captions", "negative_captions")
_PROBLEMS = ("missing", "unreadable", "repeated")
_SHOWN = 10


def check(
    path: Table, images: str | Path | None = None, token_lengths: TokenLengths | None = None, context: int = 77
) -> dict[str, Any]:
    """A report that is ready for JSON. In a multiple-choice file, a record is a question."""
    path = as_file(path)
    name, rows, finder = read_rows(path, images)
    records = rows if name == MULTIPLE_CHOICE else merge_rows(path, rows)
    first_rows = {record.image: record.row for record in reversed(records)}
    photos = list(dict.fromkeys(record.image for record in records if record.image))

    unreadable, repeated = _unreadable_and_repeated([photo for photo in photos if photo not in finder.missing])
    problems = {"missing": finder.missing, "unreadable": unreadable, "repeated": repeated}
    texts = {field: [text for record in records for text in getattr(record, field)] for field in _TEXTS}
    readable = [record for record in records if record.image not in finder.missing and record.image not in unreadable]
    if is_text_only_hierarcaps(name, rows, images, finder):
        readable = [replace(record, image="") for record in records]
    refusals = {} if name == MULTIPLE_CHOICE else {recipe: _refusal(recipe, path, readable) for recipe in RECIPES}
    return {
        "path": str(path),
        "format": name,
        "records": len(records),
        "images": len(photos),
        **{field: len(column) for field, column in texts.items()},
        "without_caption": sum(not (record.captions or record.long_captions) for record in records),
        "chains": sum(len(record.chains) for record in records),
        "groups": len({record.known_group for record in records} - {None}),
        "splits": dict(Counter(record.split for record in records if record.split)),
        "labels": dict(Counter(record.label for record in records if record.label)),
        "context": context,
        "lengths": {field: _lengths(column, token_lengths, context) for field, column in texts.items() if column},
        **{
            kind: [{"file": photo, "row": first_rows[photo], "cause": cause} for photo, cause in causes.items()]
            for kind, causes in problems.items()
        },
        "common_captions": [] if name == MULTIPLE_CHOICE else placeholders(records),
        "split_problems": _split_problems(path, records),
        "passed_over": "" if any(texts.values()) else ignored_data_hint(path),
        "recipes": [recipe for recipe, refusal in refusals.items() if not refusal],
        "refusals": {recipe: refusal for recipe, refusal in refusals.items() if refusal},
    }


def _unreadable_and_repeated(photos: list[str]) -> tuple[dict[str, str], dict[str, str]]:
    """A message for each image that cannot be decoded, and one for each copy of an earlier image."""
    causes = {photo: image_problem(photo) for photo in photos}
    opened, fingerprints = fingerprint_files(photo for photo in photos if not causes[photo])
    decoded = fingerprints["decoded"]
    causes |= {photo: image_problem(photo, decode=True) for photo in compress(opened, ~decoded)}
    repeated = {}
    first_with_key: dict[int, str] = {}
    for photo, keys in zip(compress(opened, decoded), copy_keys(fingerprints[decoded]), strict=True):
        if originals := {first_with_key.setdefault(key, photo) for key in keys} - {photo}:
            repeated[photo] = f"{photo} is a copy of {min(originals)}"
    return {photo: cause for photo, cause in causes.items() if cause}, repeated


def _refusal(recipe: str, path: Path, records: list[Record]) -> str | None:
    """The error that training the recipe on these records would raise, if any."""
    recipe_class = RECIPES[recipe]
    if not recipe_class.usable(records):
        return f"{recipe} needs {recipe_class.needs}" if records else f"{recipe} needs photos that can be read"
    if not recipe_class.lone_chains and not all(record.image for record in records):
        return f"{recipe} needs an image in every row"
    try:
        with redirect_stderr(io.StringIO()):
            settings = recipe_class.Settings()
            training = select_split(path, records, None, "train")
            recipe_class(settings, training_rows(recipe, recipe_class, settings, training, str(path)))
    except HyplibError as error:
        return str(error)
    return None


def _split_problems(path: Path, records: list[Record]) -> list[str]:
    problems = []
    for require in (require_known_splits, require_groups_apart):
        try:
            require(path, records)
        except HyplibError as error:
            problems.append(str(error))
    return problems


def problem_counts(report: dict[str, Any]) -> list[str]:
    """What `--strict` fails on."""
    kinds = {f"{kind} images": kind for kind in _PROBLEMS} | {"placeholders": "common_captions"}
    return [f"{name}: {len(report[kind]):,}" for name, kind in kinds.items() if report[kind]] + report["split_problems"]


def _lengths(texts: list[str], token_lengths: TokenLengths | None, context: int) -> dict[str, float]:
    words = [len(text.split()) for text in texts]
    lengths = {"median_words": median(words), "max_words": max(words)}
    if token_lengths:
        tokens = [int(count) for count in token_lengths(texts)]
        over = sum(count > context for count in tokens)
        lengths |= {"median_tokens": median(tokens), "max_tokens": max(tokens), "over_context": over}
    return lengths


def describe(report: dict[str, Any]) -> str:
    """The report of `check` for a terminal."""
    lines = [f"{report['path']} ({report['format']}): {report['records']:,} records, {report['images']:,} images"]
    for field, lengths in report["lengths"].items():
        line = f"{report[field]:,}; median {lengths['median_words']:g} words, longest {lengths['max_words']:,}"
        if "over_context" in lengths:
            line += f"; median {lengths['median_tokens']:g} tokens, longest {lengths['max_tokens']:,}"
            line += f"; {lengths['over_context']:,} over the context of {report['context']}"
        lines.append(f"{field.replace('_', ' ').capitalize()}: {line}")
    for field in ("without_caption", "chains", "groups"):
        if report[field]:
            lines.append(f"{field.replace('_', ' ').capitalize()}: {report[field]:,}")
    for field in ("splits", "labels"):
        if counts := [f"{name} {count:,}" for name, count in report[field].items()]:
            more = f" and {len(counts) - _SHOWN:,} more" if len(counts) > _SHOWN else ""
            lines.append(f"{field.capitalize()}: {', '.join(counts[:_SHOWN])}{more}")
    for kind in _PROBLEMS:
        lines.append(f"{kind.capitalize()} images: {len(report[kind]):,}")
        for problem in report[kind][:_SHOWN]:
            lines.append(f"  row {problem['row']}: {problem['cause']}" if problem["row"] else f"  {problem['cause']}")
        if len(report[kind]) > _SHOWN:
            lines.append(f"  and {len(report[kind]) - _SHOWN:,} more, which --json lists")
    for shared in report["common_captions"][:_SHOWN]:
        where = f", from row {shared['row']} on" if shared["row"] else ""
        lines.append(f"Placeholder: {shared['images']:,} photos share {shared['caption'][:60]!r}{where}")
    lines += filter(None, [*report["split_problems"], report["passed_over"]])
    without = " without those images" if report["missing"] or report["unreadable"] else ""
    lines.append(f"Recipes it can feed{without}: {', '.join(report['recipes']) or 'none'}")
    lines += [f"  {refusal}" for refusal in dict.fromkeys(report["refusals"].values()) if refusal not in lines]
    return "\n".join(lines)
