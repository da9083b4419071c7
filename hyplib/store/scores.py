"""Scores, stored in their model's folder under the hashes of its weights, the benchmark and the scoring code."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hyplib.code_hashes import package_code
from hyplib.evaluation.statistics import Result
from hyplib.files import json_hash, read_json, write_json

SCORING_MODULES = ["hyplib.evaluation.benchmark", "hyplib.models.loading"]


def stored_score(folder: Path, name: str, key: Any, measure: Callable[[], Result], keep: bool) -> Result:
    """The score under `key`, which is measured first if the folder lacks it. With `keep`, one of other code will do."""
    stem = f"{name}-{json_hash(key)[:10]}"
    path = folder / "scores" / f"{stem}-{json_hash(package_code(SCORING_MODULES))[:6]}.json"
    if not path.is_file():
        of_other_code = list(path.parent.glob(f"{stem}-*.json"))
        if keep and of_other_code:
            result = Result.from_stored(read_json(max(of_other_code, key=os.path.getmtime)))
            result.protocol["kept"] = True
            return result
        write_json(path, measure().as_stored(), indent=None)
    return Result.from_stored(read_json(path))
