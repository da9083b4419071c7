"""Every parameter, with its default and its limits. The defaults are for users' data; `params/` has ours."""

import itertools
import re
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    PlainSerializer,
    WrapValidator,
    field_validator,
    model_validator,
)

from hyplib.text.captions import PERTURBATIONS

CONFIDENCE = 0.7  # the probability that a node of a tree must hold, for an image to be filed under it
IN_PYTHON = "defined in Python"  # what files hold in place of a function or class
_CUSTOM_CODE = rf"^(.+\.py:\w+|{IN_PYTHON})$"


def is_custom(code: Any) -> bool:
    """Whether a setting holds custom code: a function or class, or FILE.py:NAME."""
    return callable(code) or bool(re.match(_CUSTOM_CODE, str(code)))


def _known_perturbation(name: str) -> str:
    if name not in PERTURBATIONS:
        raise ValueError(f"choose from {', '.join(PERTURBATIONS)}")
    return name


_OR_CALLABLE = WrapValidator(lambda value, validate: value if callable(value) else validate(value))
_OR_CUSTOM = WrapValidator(lambda value, validate: value if is_custom(value) else validate(value))
_AS_TEXT = PlainSerializer(lambda code, info: IN_PYTHON if callable(code) and info.mode_is_json() else code)

Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
Weight = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Name = Annotated[str, Field(pattern=r"^\w[\w.+-]*$")]  # these become file names
Perturbation = Annotated[str, AfterValidator(_known_perturbation)]
Code = Annotated[str, Field(pattern=_CUSTOM_CODE), _OR_CALLABLE, _AS_TEXT]
_LIFTS = Literal["hubness", "lossless", "scaled", "paper", "fixed", "clipped", "raw"]
LiftName = Annotated[_LIFTS, _OR_CUSTOM, _AS_TEXT]
ScorerName = Literal["plain", "cosine", "clauses", "entailment", "words", "gromov"]


def with_settings(section: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """A copy of `section` with `settings` applied. A dotted name, such as losses.spread.weight, is a nested value."""
    for name, value in settings.items():
        outer, dot, inner = name.partition(".")
        if dot:
            nested = section.get(outer) or {}
            if not isinstance(nested, dict | BaseModel):  # a loss that was given as its bare function
                nested = {"function": nested}
            value = with_settings(dict(nested), {inner: value})
        section = section | {outer: value}
    return section


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


class DataSource(Section):
    """A data file or folder. Relative paths start at `data.root`."""

    path: str
    images: str | None = None
    split: str | None = None
    protocol: str | None = None  # a published protocol, whose count is checked
    count: Count | None = None  # the count to expect in place of the protocol's
    held_back: Count | None = None
    limit: Count | None = None  # use only the first rows
    also: list[str] | None = None  # more manifests, read like `path` and joined to it image by image

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value

    def paths(self) -> dict[str, str]:
        return {key: path for key, path in self if key in ("path", "images", "gallery", "tree") and path}

    def under(self, root: Path) -> Self:
        """The same source, with its relative paths starting at `root`."""
        paths = {key: str(root / Path(path).expanduser()) for key, path in self.paths().items()}
        also = self.also and [str(root / Path(path).expanduser()) for path in self.also]
        return self.model_copy(update={**paths, "also": also})


class Benchmark(DataSource):
    task: str
    partial: bool = False  # score the rows whose photos are there, and say that it is not the whole set
    gallery: str | None = None  # a sketch set's list of photos
    tree: str | None = None  # for the task taxonomy; by default the data's own chains
    confidence: Annotated[float, Field(ge=0, le=1)] = CONFIDENCE  # for the task taxonomy
    captions: Count | None = None  # use only the first captions of each image
    perturbations: list[Perturbation] = []
    perturbation_seeds: Count = 5
    scorer: ScorerName = "plain"
    overflow: Literal["cut", "windows"] | None = None  # None: windows, but cut under a published protocol
    allow_trained: bool = False  # score a model on photos that it trained on
    prompts: list[str] | None = None  # for classification, each with {}; by default OpenAI's 80
    metrics: dict[Name, Code] = {}  # custom metrics: functions of (model, items)
    show: list[str] | None = None  # the metrics that tables show; files hold them all


class Scenes(Section):
    train: Annotated[int, Field(ge=2, le=50_000)] = 128
    test: Annotated[int, Field(ge=3, le=50_000)] = 64


class Data(Section):
    root: str | None = None  # None: generated scenes
    scenes: Scenes = Scenes()
    train: DataSource = DataSource(path="train.jsonl")
    long_train: DataSource | None = None  # HyFL's data, if not `train`
    validation: DataSource | None = None
    skip_unreadable: bool = False

    @field_validator("train", mode="before")
    @classmethod
    def _patches_the_default(cls, value: Any) -> Any:
        return {"path": "train.jsonl"} | value if isinstance(value, dict) else value


class CustomLoss(Section):
    function: Code
    weight: Weight = 1.0
    settings: dict[str, Any] = {}

    @model_validator(mode="before")
    @classmethod
    def _from_function(cls, value: Any) -> Any:
        return {"function": value} if isinstance(value, str) or callable(value) else value

    @field_validator("settings")
    @classmethod
    def _numbers(cls, settings: dict[str, Any]) -> dict[str, Any]:
        # YAML reads 1e-5 as a string.
        number = re.compile(r"[-+]?[\d.]+[eE][-+]?\d+")
        return {k: float(v) if isinstance(v, str) and number.fullmatch(v) else v for k, v in settings.items()}


class RecipeSettings(Section):
    """The settings that all recipes share. The plain `contrastive` recipe has no others."""

    data: DataSource | None = None  # by default data.train
    start_from: str | None = None  # another recipe's name; by default the backbone
    geometry: Literal["hyperbolic", "euclidean"] = "hyperbolic"
    lift: LiftName = "hubness"
    dimension: Annotated[int, Field(ge=2)] | None = None  # of a trained projection; None for none
    radius: Annotated[float, Field(gt=0, le=20)] = 1.2
    curvature: Annotated[float, Field(ge=0.01, le=10)] = 1.0
    learn_curvature: bool = True  # if the lift learns anything
    bank_size: Annotated[int, Field(ge=1, le=100_000)] = 2048  # the images, and the texts, that `hubness` keeps
    hub_neighbours: Count = 16
    hub_weight: Annotated[float, Field(ge=0, le=2)] = 0.75  # 0 keeps no bank
    stretch: Annotated[int, Field(ge=1, le=16)] = 1
    towers: Literal["text", "vision", "both", "none"] = "text"
    tuning: Literal["lora", "full"] = "full"
    layers: Count | None = 1  # how many of the top layers train; None for all
    lora_rank: Count = 8
    lora_scale: Positive | None = None  # None: 1 / sqrt(rank)
    lora_dropout: Fraction = 0.0
    rows: Count | None = None  # train on so many rows
    sample_rows: bool = False  # draw them at random, not from the top
    variants: Count | None = None  # use only so many captions or rewordings of a photo, one an epoch
    batch_size: Annotated[int, Field(ge=2)] = 64
    micro_batch_size: Count | None = None
    epochs: Count | None = None  # None: `default_epochs`, but at least the 48 steps that a small set needs
    steps: Annotated[int, Field(ge=0)] | None = None  # in place of epochs; 0 leaves the model untrained
    lr: Positive = 2e-4
    weight_decay: Weight = 0.025
    warmup_steps: Annotated[int, Field(ge=0)] = 2
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    max_gradient_norm: Positive | None = None  # None: no clipping
    min_crop: Annotated[float, Field(gt=0, le=1)] = 1.0  # the least share of an image that a random crop keeps
    temperature: Positive = 0.01
    learn_temperature: bool = False
    losses: dict[Name, CustomLoss] = {}

    default_epochs: ClassVar[int] = 4

    def total_steps(self, per_epoch: int) -> int:
        if self.steps is not None:
            return self.steps
        return self.epochs * per_epoch if self.epochs else max(self.default_epochs * per_epoch, 48)

    def peak_lr(self, steps: int) -> float:
        return self.lr

    def from_scratch(self) -> Self:
        """The settings for a backbone with random weights."""
        return self


class MERUSettings(RecipeSettings):
    lift: LiftName = "scaled"
    towers: Literal["text", "vision", "both", "none"] = "both"
    layers: Count | None = None
    lr: Positive | None = None  # type: ignore[assignment]
    weight_decay: Weight = 0.2
    warmup_steps: Annotated[int, Field(ge=0)] = 10
    betas: tuple[Fraction, Fraction] = (0.9, 0.98)
    min_crop: Annotated[float, Field(gt=0, le=1)] = 0.5
    temperature: Positive = 0.07
    learn_temperature: bool = True
    entailment_weight: Weight = 0.2
    cone_constant: Positive = 0.1

    def peak_lr(self, steps: int) -> float:
        return self.lr or 1e-5  # the paper's rate would wreck a pretrained model

    def from_scratch(self) -> Self:
        return self.model_copy(update={"lr": self.lr or 5e-4})


class HyFLSettings(RecipeSettings):
    stretch: Annotated[int, Field(ge=1, le=16)] = 2
    tuning: Literal["lora", "full"] = "lora"
    layers: Count | None = None  # the top layer alone gains little, and forgets classes
    batch_size: Annotated[int, Field(ge=2)] = 32
    epochs: Count | None = 5
    lr: Positive | None = None  # type: ignore[assignment]
    temperature: Positive = 0.03
    short_caption: Literal["given", "first", "sampled"] = "given"
    perturb: list[Perturbation] = []  # also train on long captions perturbed in these ways
    long_weight: Weight = 1.0
    short_weight: Weight = 0.1
    distill_weight: Weight = 0.05
    entailment_weight: Weight = 0.1
    entropy_weight: Weight = 0.1
    perturbed_cone_weight: Weight = 0.0  # ours: a perturbed caption's cone should hold the whole caption and the image
    distill_temperature: Positive = 0.005
    entailment_temperature: Positive = 0.07
    cone_constant: Positive = 1.0
    aperture_scale: Positive = 1.2

    def peak_lr(self, steps: int) -> float:
        return self.lr or (1e-3 if self.tuning == "lora" else 1e-5)

    @model_validator(mode="after")
    def _has_perturbed_captions(self) -> Self:
        if self.perturbed_cone_weight and not self.perturb:
            raise ValueError("perturbed_cone_weight needs perturbed captions, so set perturb too, as in [drop50]")
        return self


class HANCLIPSettings(RecipeSettings):
    lift: LiftName = "fixed"
    radius: Annotated[float, Field(gt=0, le=20)] = 2.0
    curvature: Annotated[float, Field(ge=0.01, le=10)] = 0.1
    tuning: Literal["lora", "full"] = "lora"
    layers: Count | None = None  # the top layer alone learns negation only by forgetting retrieval
    batch_size: Annotated[int, Field(ge=2)] = 32
    lr: Positive | None = None  # type: ignore[assignment]
    weight_decay: Weight = 0.05
    templates: str | None = None  # a text file of P' templates
    text_to_image_weight: Weight = 1.0
    image_to_text_weight: Weight = 1.0
    text_to_text_weight: Weight = 1.0
    alpha: Weight = 10.0  # at the printed 1, the angular loss has next to no share of the gradient
    negative_commas: bool = True  # CC-Neg's loader strips them from N

    default_epochs: ClassVar[int] = 1

    def peak_lr(self, steps: int) -> float:
        """Unless `lr` is given, a run of any length moves as far as the paper's 313 steps. Further, retrieval falls."""
        paper_rate = 1e-4 if self.tuning == "lora" else 5e-6
        return self.lr or paper_rate * 313 / max(steps, 48)

    @field_validator("lift")
    @classmethod
    def _is_not_hyfls(cls, lift: Any) -> Any:
        if lift == "paper":
            raise ValueError("that is HyFL's lift, so write scaled. HANCLIP's paper may mean fixed, clipped or raw")
        return lift


class AbsenceSettings(RecipeSettings):
    lift: LiftName = "fixed"
    radius: Annotated[float, Field(gt=0, le=20)] = 2.0
    curvature: Annotated[float, Field(ge=0.01, le=10)] = 0.1
    tuning: Literal["lora", "full"] = "lora"
    layers: Count | None = None
    lora_rank: Count = 64
    batch_size: Annotated[int, Field(ge=2)] = 16
    epochs: Count | None = 3
    lr: Positive = 4e-3
    warmup_steps: Annotated[int, Field(ge=0)] = 10
    temperature: Positive = 0.03
    choice_weight: Weight = 50.0
    meaning_weight: Weight = 20.0
    distill_weight: Weight = 300.0
    score_weight: Weight = 1e4


class HierarchySettings(RecipeSettings):
    lift: Annotated[Literal["depth"], _OR_CUSTOM, _AS_TEXT] = "depth"  # type: ignore[assignment]
    radius: Annotated[float, Field(gt=0, le=20)] = 3.0  # of every image
    curvature: Annotated[float, Field(ge=0, le=10)] = 1.0  # 0 is the flat twin
    towers: Literal["text", "vision", "both", "none"] = "none"
    batch_size: Annotated[int, Field(ge=2)] = 16
    tuning: Literal["lora", "full"] = "lora"
    layers: Count | None = 2
    epochs: Count | None = 10
    lr: Positive = 1e-3
    weight_decay: Weight = 1.0
    temperature: Positive = 0.005
    text_radii: tuple[Positive, Positive] = (0.7, 0.92)  # of the first level and of the deepest
    cone_constant: Positive = 0.1
    depth_weight: Weight = 100.0
    contrast_weight: Weight = 0.0
    cone_weight: Weight = 0.0

    @model_validator(mode="after")
    def _texts_lie_inside_photos(self) -> "HierarchySettings":
        if not self.text_radii[0] < self.text_radii[1] < self.radius:
            raise ValueError("text_radii must rise, and stay below radius")
        return self


class CustomRecipe(Section):
    """A custom recipe. Any other key is one of its settings."""

    model_config = ConfigDict(extra="allow")
    definition: Code


class Trainer(Section):
    """How training runs. Apart from rounding and dropout's masks, none of this changes what is learned."""

    processes: Count = 1
    workers: Annotated[int, Field(ge=0)] = 0
    precision: Literal["auto", "fp32", "bf16"] = "auto"  # auto: bf16 on a GPU that has it
    compile: bool = False
    activation_checkpointing: bool = False
    shared_layers: Count | None = 2  # cache the hidden states below so many top layers; worthwhile on small data
    cache: bool = True  # on a CPU, cache what frozen layers compute; worthwhile where inputs repeat
    save_every: Count = 10
    validate_every: Count = 200
    tracker: Literal["tensorboard", "wandb"] | None = None


class StudyRow(Section):
    """One row of a table. Any other key is a setting of its recipe."""

    model_config = ConfigDict(extra="allow")
    recipe: str | None = None  # by default the study's
    backbone: str | None = None
    scorer: ScorerName | None = None
    overflow: Literal["cut", "windows"] | None = None
    against: str | None = None  # the row to compare with; by default the first
    published: str | None = None  # a model in the table of published figures
    seeds: Count | None = None  # use only so many of the grid's seeds

    @property
    def settings(self) -> dict[str, Any]:
        return self.model_extra or {}


class Study(Section):
    """One table: models as rows, benchmarks as columns."""

    question: str = ""
    recipe: str = "pretrained"
    benchmarks: list[str] = Field(min_length=1)
    set: dict[str, Any] = {}  # settings for every row of the study's recipe
    cells: dict[str, StudyRow] = {}  # the rows, by their labels
    sweep: dict[str, list[Any]] = {}  # adds a row for each combination

    def rows(self) -> dict[str, StudyRow]:
        """Every row by its label, with its recipe and the study's shared settings filled in."""
        listed_rows = dict(self.cells)
        for values in itertools.product(*self.sweep.values()) if self.sweep else ():
            combination = dict(zip(self.sweep, values, strict=True))
            label = ", ".join(f"{key}={value}" for key, value in combination.items())
            listed_rows[label] = StudyRow(**combination)
        rows = {}
        for label, row in listed_rows.items():
            recipe = row.recipe or self.recipe
            shared = self.set if recipe == self.recipe else {}
            # A row's own field is None when it is not given. For a recipe's setting, None is a value.
            given = {key: value for key, value in row if value is not None or key in row.settings}
            rows[label] = StudyRow.model_validate(shared | given | {"recipe": recipe})
        return rows


class Ablations(Section):
    seeds: list[Annotated[int, Field(ge=0)]] | None = Field(default=None, min_length=1)  # None: `seed` alone
    studies: dict[Name, Study] = {}  # a file that lists none gets those of scenes.yaml
    only: list[str] | None = None  # the studies to run; None for all
    other_runs: list[str] = []  # run folders to tabulate beside this one


class OwnData(Section):
    """Notebook 07's input. Without a manifest it makes a small catalogue of its own."""

    manifest: str | None = None
    images: str | None = None
    test_share: Annotated[float, Field(gt=0, lt=1)] = 0.25
    query: str = "a dog, without a balloon"


class Config(Section):
    name: Name = "quick"
    backbone: str = "google/siglip-base-patch16-224"
    seed: Annotated[int, Field(ge=0)] = 0
    device: str = "auto"
    out: str | None = None  # None: runs/NAME
    force: bool = False
    keep: bool = False  # accept stored work that differs only in its code
    notebooks: list[Annotated[int, Field(ge=1, le=9)]] = [1, 2, 3, 4, 5, 6, 7, 8, 9]
    figure_formats: list[Literal["svg", "pdf", "png"]] = []  # written beside each figure's page; needs a Chrome
    data: Data = Data()
    benchmarks: dict[Name, Benchmark] = {}  # a file that lists none gets those of scenes.yaml
    hyfl: HyFLSettings = Field(default=HyFLSettings(), description="HyFL-CLIP, for long captions.")
    hanclip: HANCLIPSettings = Field(default=HANCLIPSettings(), description="HANCLIP, for negation.")
    absence: AbsenceSettings = Field(default=AbsenceSettings(), description="Negation, distilled from clause scoring.")
    one_model: dict[str, Any] = {}  # changes to `absence`, for when notebook 06 continues HyFL with it
    contrastive: RecipeSettings = Field(default=RecipeSettings(), description="Plain InfoNCE on images and captions.")
    meru: MERUSettings = Field(default=MERUSettings(), description="MERU, from random weights or as a fine-tune.")
    hierarchy: HierarchySettings = Field(default=HierarchySettings(), description="General texts near the origin.")
    recipes: dict[Name, CustomRecipe] = {}
    trainer: Trainer = Trainer()
    ablations: Ablations = Ablations()
    own_data: OwnData = OwnData()

    def plain(self) -> dict[str, Any]:
        """All values, ready for YAML or JSON."""
        return self.model_dump(mode="json", fallback=lambda _: IN_PYTHON)

    def recipe(self, name: str, settings: dict[str, Any] | None = None) -> RecipeSettings:
        """A recipe's section with `settings` applied."""
        return RECIPE_SETTINGS[name].model_validate(with_settings(dict(getattr(self, name)), settings or {}))


RECIPE_SETTINGS = {name: type(value) for name, value in Config() if isinstance(value, RecipeSettings)}
RECIPE_NAMES = tuple(RECIPE_SETTINGS)
