"""A job: one model to train, as the parameters describe it."""

from dataclasses import dataclass, field
from typing import Any

from hyplib.code_hashes import package_code
from hyplib.config import RECIPE_NAMES, Config, RecipeSettings, StudyRow, is_custom, with_settings
from hyplib.custom_code import custom_code_hashes, load_custom
from hyplib.errors import HyplibError, unknown
from hyplib.files import json_hash
from hyplib.models.names import random_seed
from hyplib.parameters import plain_errors
from hyplib.training import loop
from hyplib.training.custom import load_custom_lift
from hyplib.training.recipes import RECIPES, Contrastive

NOT_RECORDED = {"data", "micro_batch_size"}  # the data has hashes of its own, and the other only bounds memory


def recipe_named(name: str, config: Config) -> type[Contrastive]:
    if name not in (*RECIPES, *config.recipes):
        raise unknown("recipe", name, [*RECIPES, *config.recipes])
    recipe_class = RECIPES.get(name) or load_custom(config.recipes[name].definition)
    if not (isinstance(recipe_class, type) and issubclass(recipe_class, Contrastive)):
        raise HyplibError(f"The recipe {name} must be a class that inherits hyplib.training.recipes.Contrastive.")
    return recipe_class


@dataclass(frozen=True)
class Job:
    recipe: str
    settings: RecipeSettings
    seed: int
    backbone: str
    config: Config = field(compare=False, repr=False)

    @staticmethod
    def of(config: Config, recipe: str, seed: int | None = None, backbone: str | None = None, **settings: Any) -> "Job":
        """A recipe as the parameters have it, changed by any further `settings`."""
        recipe_class = recipe_named(recipe, config)
        section = dict(config.recipes.get(recipe) or getattr(config, recipe))
        section.pop("definition", None)
        with plain_errors(recipe):
            validated = recipe_class.Settings.model_validate(with_settings(section, settings))
        if validated.start_from not in (None, *RECIPE_NAMES):
            raise unknown("start_from", str(validated.start_from), RECIPE_NAMES)
        backbone = backbone or config.backbone
        if random_seed(backbone.rpartition(":")[2]) is not None and validated.start_from is None:
            validated = validated.from_scratch()
        return Job(recipe, validated, config.seed if seed is None else seed, backbone, config)

    @property
    def initial_weights(self) -> str:
        """The name to load the backbone by. ARCH:random follows the seed."""
        return f"{self.backbone}{self.seed}" if self.backbone.endswith(":random") and self.seed else self.backbone

    @property
    def recipe_class(self) -> type[Contrastive]:
        return recipe_named(self.recipe, self.config)

    @property
    def is_main(self) -> bool:
        """Whether this is the recipe just as the parameters have it, and no variant such as a control."""
        return self == Job.of(self.config, self.recipe)

    @property
    def parents(self) -> list["Job"]:
        """The job whose model this one continues, if any.

        A Euclidean control continues the parent's control. It also needs the hyperbolic parent, for its temperature.
        """
        name = self.settings.start_from
        if name is None:
            return []
        parent = Job.of(self.config, name, self.seed, self.backbone)
        if self.settings.geometry != "euclidean" or parent.settings.geometry == "euclidean":
            return [parent]
        control = Job.of(self.config, name, self.seed, self.backbone, geometry="euclidean")
        return [control] if self.settings.steps == 0 else [control, parent]

    @property
    def lineage(self) -> list["Job"]:
        """This job, its parent, its parent's parent, and so on."""
        return [self, *(self.parents[0].lineage if self.parents else ())]

    def custom_lift(self) -> Any:
        """The class that loading the job's model needs, if any."""
        return next((load_custom_lift(job.settings.lift) for job in self.lineage if is_custom(job.settings.lift)), None)

    def custom_code(self) -> dict[str, Any]:
        """The user's losses, lift and recipe, each under a name for messages."""
        roles: dict[str, Any] = {f"your loss {name}": loss.function for name, loss in self.settings.losses.items()}
        roles["your lift"] = self.settings.lift
        roles["your recipe"] = getattr(self.config.recipes.get(self.recipe), "definition", None)
        return {role: code for role, code in roles.items() if is_custom(code)}

    def modules(self) -> list[str]:
        """The modules of hyplib that training starts from."""
        recipes = [base.__module__ for base in self.recipe_class.__mro__ if base.__module__.startswith("hyplib.")]
        return [loop.__name__, *recipes]

    def code_hashes(self) -> dict[str, str]:
        hashes = package_code(self.modules())
        for role, code in self.custom_code().items():
            for name, custom_hash in custom_code_hashes(code, role).items():
                # Custom code may use other parts of a file than training does.
                hashes[name] = json_hash([hashes[name], custom_hash]) if name in hashes else custom_hash
        return hashes

    def named_settings(self, defaults: bool = False) -> dict[str, Any]:
        """The parameters of this model and its ancestors, named as for `--set`. With `defaults`, their defaults."""
        shared = Config() if defaults else self
        named = {"backbone": shared.backbone, "seed": shared.seed}
        if self.config.data.root is None:
            named["data.scenes.train"] = self.config.data.scenes.train
        ancestors = [Job.of(self.config, ancestor.recipe) for ancestor in self.lineage[1:]]
        for job in [self, *ancestors]:
            settings = job.recipe_class.Settings.model_construct() if defaults else job.settings
            values = settings.model_dump(mode="json", exclude=NOT_RECORDED)
            section = job.recipe
            if section in self.config.recipes:
                values |= self.config.recipes[section].model_dump(mode="json", include={"definition"})
                section = f"recipes.{section}"
            named |= {f"{section}.{name}": value for name, value in values.items()}
        return named


def row_job(config: Config, row: StudyRow, seed: int) -> Job | None:
    """The job of a study's row, or None for a row that scores a pretrained model."""
    if row.recipe == "pretrained":
        return None
    return Job.of(config, str(row.recipe), seed, row.backbone, **row.settings)
