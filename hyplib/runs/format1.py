"""What keeps the digests and folder names of format 1, the first release's, valid today."""

import hashlib
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from hyplib.config import IN_PYTHON, Benchmark, Section
from hyplib.data.records import GuidedSet, Question
from hyplib.data.sources import image_paths, protocol_of
from hyplib.evaluation.statistics import Values, of_parts, relative_drop
from hyplib.evaluation.tasks import owned_captions

# It hashed its source files where revisions stand now. These hashes are revision 1.
_HASHES = {"recipe": "7ee72254d8a99b37", "scores": "3d77d4a9ca36410c", "scenes": "6dc4cda634366979"}
# The settings that it had. Never add to these.
_SETTINGS = {
    "Source": "path images split protocol count held_back limit",
    "Benchmark": "task gallery captions perturbations perturbation_seeds scorer calibration overflow prompts show",
    "Scenes": "train test",
    "Data": "root scenes train long_train validation skip_unreadable",
    "OwnLoss": "function weight settings",
    "RecipeSettings": """start_from geometry lift radius curvature stretch towers tuning layers lora_rank lora_scale
        lora_dropout rows sample_rows variants batch_size micro_batch_size epochs steps lr weight_decay warmup_steps
        temperature losses""",
    "HyFLSettings": """short_caption perturb long_weight short_weight distill_weight entailment_weight entropy_weight
        distill_temperature entailment_temperature cone_constant aperture_scale""",
    "HANCLIPSettings": "templates text_to_image_weight image_to_text_weight text_to_text_weight alpha",
    "AbsenceSettings": "choice_weight meaning_weight distill_weight score_weight choice_temperature",
    "Trainer": """processes workers precision compile activation_checkpointing shared_layers save_every validate_every
        tracker""",
    "Cell": "recipe backbone scorer overflow against published",
    "Study": "question recipe benchmarks set cells sweep",
    "Ablations": "seeds studies other_runs",
    "OwnData": "manifest images test_share query",
    "Config": """name backbone seed device out force notebooks data benchmarks hyfl hanclip absence one_model
        contrastive trainer ablations own_data""",
}


def revision_mark(kind: str, revision: int) -> str:
    return _HASHES[kind] if revision == 1 else f"revision {revision}"


def lasting(value: Any, *left_out: str) -> Any:
    """Settings as plain data for a digest. One that is newer than format 1 counts only where it is not its default."""
    if isinstance(value, Section):
        old = " ".join(_SETTINGS.get(kind.__name__, "") for kind in type(value).__mro__).split()
        defaults = {key: field.default for key, field in type(value).model_fields.items() if key not in old}
        value = {key: item for key, item in value if key not in left_out and (key, item) not in defaults.items()}
    if isinstance(value, dict):
        return {key: lasting(item) for key, item in value.items()}
    return IN_PYTHON if callable(value) else list(value) if isinstance(value, tuple) else value


def with_counts(stored: dict[str, list[float]], benchmark: Benchmark, items: list[Any]) -> dict[str, Values]:
    """Its scores, which lack how many outcomes each image owns. The benchmark's items still tell."""
    limited = benchmark.model_copy(update={"captions": benchmark.captions or protocol_of(benchmark).captions})
    values: dict[str, Values] = {}
    for metric, pulls in stored.items():
        counts, mean = np.ones(len(pulls)), np.mean(pulls)
        if isinstance(items[0], Question):
            asked = Counter(one.image for one in [one for one in items if one.kind == metric] or items)
            counts *= [asked[image] for image in image_paths(items)]
        elif isinstance(items[0], GuidedSet):
            named = [metric.startswith(f"{one.name}_") for one in items for _ in one.queries]
            counts *= named if any(named) else 1
        elif "t2i" in metric:
            counts *= np.bincount(owned_captions(items, limited)[1])
        values[metric] = of_parts([[counts * mean + (counts > 0) * (np.array(pulls) - mean) * counts.mean(), counts]])
        if metric.endswith("relative_drop"):
            values[metric] = relative_drop(values["r1"], values[metric.replace("relative_drop", "r1")])
    return values


def file_digest(*paths: Path) -> str:
    # Read as text, so that a checkout with Windows line ends gives the same digest.
    return hashlib.sha256("".join(path.read_text("utf-8", "replace") for path in paths).encode()).hexdigest()[:16]


# The rest is no longer used here, and stays for programs that import it.
NEEDS = {
    2: (["hyfl"], ["long", "short"]),
    3: (["hanclip"], ["pairs", "mcq", "negated", "short"]),
    5: (["hyfl"], ["long"]),
    6: (["hyfl", "hanclip", "absence"], ["long", "short", "mcq", "negated"]),
}
TRAINING_CODE = ("geometry/*.py", "text/*.py", "losses/*.py", "models/*.py", "training/**/*.py")


def code_digest(*patterns: str) -> str:
    return file_digest(*(path for pattern in patterns for path in sorted(Path(__file__).parents[1].glob(pattern))))
