"""The command line. Only a command that runs imports torch, so that `--help` answers at once."""

import io
import json
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option
from typer.core import TyperCommand

import hyplib
from hyplib.config import CONFIDENCE, RECIPE_NAMES, Config
from hyplib.errors import HyplibError
from hyplib.evaluation.catalogue import TASKS
from hyplib.files import say, write_text
from hyplib.parameters import load_config, overridden
from hyplib.text.captions import PERTURBATIONS

app = typer.Typer(
    help=hyplib.__doc__,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Params = Annotated[str, Argument(help="A parameter file, or the name of one that ships, such as quick.")]
ModelName = Annotated[str, Argument(help="A trained model's folder, a hub id or folder, ARCH:TAG or ARCH:FILE.")]
Data = Annotated[str, Argument(help="A manifest, a benchmark's own file, or a folder.")]
Set = Annotated[list[str] | None, Option("--set", help="Override a parameter, as in hyfl.lr=1e-4. Repeatable.")]
Out = Annotated[str | None, Option(help="The run folder. By default runs/NAME.")]
Force = Annotated[bool, Option("--force", help="Train again. The earlier models stay in cells/.")]
Keep = Annotated[bool, Option("--keep", help="Accept stored work that differs only in its code.")]
Images = Annotated[str | None, Option(help="The folder under which image paths are found.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object and nothing else.")]
Device = Annotated[str, Option(help="auto, cpu, cuda or mps.")]
Task = Annotated[str, Argument(help="One of those below.")]
Scorer = Annotated[str, Option(help="plain, clauses or entailment; for hierarchy, plain, words or gromov.")]
Overflow = Annotated[str | None, Option(help="Text past the context is read in windows (the default), or cut.")]
Perturb = Annotated[str | None, Option(help=f"all, or some of {','.join(PERTURBATIONS)}.")]
BenchmarkSet = Annotated[list[str] | None, Option("--set", help="Any other setting of a benchmark, as in limit=100.")]
Photos = Annotated[str, Argument(help="A photo, a folder of them, one that `hyplib embed` wrote, or a manifest.")]
Tree = Annotated[str, Argument(help="One path a line, as in animal > bird > owl; an outline of tabs; or a table.")]
CONFIDENCE_OPTION = Option(help="The probability that a node must hold.", show_default=str(CONFIDENCE))


class _Listing(TyperCommand):
    """A command whose help ends with the list of recipes or of tasks."""

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        if self.name == "train":
            with formatter.section("Recipes"):
                formatter.write_dl([(name, Config.model_fields[name].description) for name in RECIPE_NAMES])
        else:
            with formatter.section("Tasks"):
                formatter.write_dl([(name, ", ".join(task.headline)) for name, task in TASKS.items()])


def _options(overrides: list[str] | None, **given: Any) -> dict[str, Any]:
    return overridden(given, overrides or [])


def _config(params: str, overrides: list[str] | None, out: str | None = None, **flags: bool) -> Config:
    config = load_config(params, overrides or [])
    return config.model_copy(update={"out": out or config.out, **{name: True for name in flags if flags[name]}})


def _answer(work: Callable[[], dict[str, Any]], as_json: bool, describe: Callable[[dict[str, Any]], str]) -> Any:
    """Do a command's work, and print its answer as JSON or as `describe` words it."""
    with redirect_stdout(sys.stderr):  # whatever a library prints stays out of the result
        answer = work()
    print(json.dumps(answer, allow_nan=False) if as_json else describe(answer), flush=True)
    return answer


@app.command()
def run(
    params: Params,
    only: Annotated[str | None, Option(help="Notebook numbers, as in 02,03.")] = None,
    study: Annotated[list[str] | None, Option(help="Run only this study of notebook 04. Repeatable.")] = None,
    overrides: Set = None,
    out: Out = None,
    force: Force = False,
    keep: Keep = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Check the inputs, and list what is missing.")] = False,
) -> None:
    """Execute the notebooks through Papermill, and write the run folder with its report."""
    chosen = [f"notebooks={json.dumps([part.strip().split('_')[0] for part in only.split(',')])}"] if only else []
    if study:
        chosen = ["notebooks=[4]", *chosen, f"ablations.only={json.dumps(study)}"]
    config = _config(params, [*(overrides or []), *chosen], out, force=force, keep=keep)
    from hyplib.runs import preflight, runner

    if dry_run:
        print(preflight.describe_needs(config))
    else:
        report = runner.run_notebooks(config)
        print(*runner.published_tables(report.parent), report, sep="\n\n")


@app.command(cls=_Listing)
def train(
    params: Params,
    recipe: Annotated[str, Argument(help="One of those below, or a name in the parameters' `recipes`.")],
    overrides: Set = None,
    out: Out = None,
    force: Force = False,
    keep: Keep = False,
    variation: Annotated[str | None, Option(hidden=True)] = None,  # the job's settings, from runs/launch.py
) -> None:
    """Train one recipe into the run folder, or resume it. Also under `accelerate launch` or `torchrun`."""
    config = _config(params, overrides, out, force=force, keep=keep)
    from hyplib.runs.work import Work
    from hyplib.store.models import one_attempt
    from hyplib.training.processes import leave

    with one_attempt(config, recipe):
        work = Work(config)
        if variation:
            work.find_or_train(work.job(recipe, **json.loads(variation)))
        else:
            job = work.job(recipe)
            folder = work.train(job)
            work.history(job, folder)  # scores a reused model that was not validated
            say(f"The model is in {folder}, and {work.folder / recipe} is a copy of it.")
    leave()


@app.command()
def cell(
    params: Params,
    index: Annotated[int | None, Argument(help="The cell's number. Without it the cells are listed.")] = None,
    overrides: Set = None,
    out: Out = None,
    force: Force = False,
    keep: Keep = False,
) -> None:
    """Train and score one cell of the ablation grid, as one job of a Slurm array does."""
    config = _config(params, overrides, out, force=force, keep=keep)
    from hyplib.runs.studies import grid_cells, run_cell
    from hyplib.runs.work import Work
    from hyplib.store.models import one_attempt

    cells = grid_cells(config)
    if index is None:
        print("\n".join(f"{number}\t{study}\t{row}\tseed {seed}" for number, (study, row, seed) in enumerate(cells)))
    elif not 0 <= index < len(cells):
        raise HyplibError(f"There is no cell {index}. The grid's cells are 0 to {len(cells) - 1}.")
    else:
        study, row, seed = cells[index]
        with one_attempt(config, index):
            results = run_cell(Work(config), config.ablations.studies[study], row, seed)
        print(json.dumps({name: result.metrics for name, result in results.items()}, indent=1))


@app.command("eval", cls=_Listing)
def evaluate(
    model: ModelName,
    task: Task,
    data: Data,
    images: Images = None,
    scorer: Scorer = "plain",
    overflow: Overflow = None,
    perturb: Perturb = None,
    overrides: BenchmarkSet = None,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Score a model on a task, with 95% intervals."""
    options = _options(overrides, images=images, scorer=scorer, overflow=overflow, perturb=perturb, device=device)

    def describe(answer: dict[str, Any]) -> str:
        lines = [
            "{:24} {:6.1f}  [{:.1f}, {:.1f}]".format(k, value, *answer["intervals"][k])
            for k, value in answer["metrics"].items()
        ]
        return "\n".join(
            [*lines, "", *(f"{key}: {value}" for key, value in answer["protocol"].items() if value is not None)]
        )

    _answer(lambda: hyplib.evaluate(model, data=data, **{"task": task} | options).summary(), as_json, describe)


@app.command(cls=_Listing)
def compare(
    task: Task,
    data: Data,
    models: Annotated[list[str], Argument(metavar="MODEL MODEL...", help="The first is the baseline.")],
    images: Images = None,
    scorer: Scorer = "plain",
    overflow: Overflow = None,
    perturb: Perturb = None,
    overrides: BenchmarkSet = None,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Score several models on a task, with each one's paired difference from the first."""
    from hyplib.runs import tables

    options = _options(overrides, images=images, scorer=scorer, overflow=overflow, perturb=perturb, device=device)
    named = {(f"{name} ({i + 1})" if name in models[:i] else name): name for i, name in enumerate(models)}
    with redirect_stdout(sys.stderr):
        lines = hyplib.compare(named, data=data, **{"task": task} | options)
    if as_json:
        print(json.dumps({"baseline": models[0], "results": json.loads(lines.to_json(orient="records"))}))
    else:
        shown = tables.scores(lines).to_string(), tables.differences(lines).to_string(), tables.protocol(lines)
        print(*shown, sep="\n\n")


@app.command()
def check(
    data: Data,
    images: Images = None,
    model: Annotated[
        str | None, Option(help="Count tokens with this model's tokenizer and context, not CLIP's.")
    ] = None,
    strict: Annotated[
        bool, Option("--strict", help="Fail on missing, unreadable or repeated photos, placeholders, or a leaky split.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Say what a manifest or folder holds, what is wrong with it, and which recipes it can feed."""
    from hyplib.runs import check as checking

    report = _answer(partial(hyplib.check, data, images, model), as_json, checking.describe)
    problems = checking.problem_counts(report)
    if strict and problems:
        raise HyplibError(f"{data} has problems ({'; '.join(problems)}).")


@app.command()
def fetch(
    params: Params,
    overrides: Set = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only show the sizes, and what must be got by hand.")] = False,
) -> None:
    """Download the weights and the public data that a parameter file needs. Run it again to resume."""
    config = _config(params, overrides)
    from hyplib.runs.fetch import fetch_inputs

    fetch_inputs(config, dry_run)


@app.command()
def embed(
    model: ModelName,
    data: Data,
    folder: Annotated[Path, Argument(metavar="DIR")],
    images: Images = None,
    skip_unreadable: Annotated[
        bool, Option("--skip-unreadable", help="Leave out, and list, unreadable photos.")
    ] = False,
    device: Device = "auto",
) -> None:
    """Write the photos' vectors and ids for any inner-product index. Run it again to resume or update."""
    index = hyplib.embed(model, data, folder, images=images, skip_unreadable=skip_unreadable, device=device)
    print(f"{len(index.images)} vectors are in {folder / 'vectors.npy'}, in the order of {folder / 'ids.txt'}")


@app.command()
def search(
    model: ModelName,
    folder: Annotated[
        Path, Argument(help="A folder of photos, or one that `hyplib embed` wrote.", exists=True, file_okay=False)
    ],
    query: Annotated[str | None, Argument(help='Words; -word and -"two words" deny, and "quotes" are literal.')] = None,
    like: Annotated[
        Path | None, Option(help="Find photos like this one. A query then steers.", exists=True, dir_okay=False)
    ] = None,
    top: Annotated[int, Option(min=1)] = 10,
    scorer: Annotated[str, Option(help="clauses reads negation; plain does not.")] = "clauses",
    page: Annotated[Path | None, Option(help="Also write the results as a page of thumbnails.")] = None,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Rank photos for a query, a photo or both. With neither, answer one query a line from standard input.

    Only new or changed photos are encoded. Put -- before a query that starts with a minus sign.
    """
    from hyplib.plots.pages import require_replaceable_page
    from hyplib.search import Index, results_page

    if page:
        require_replaceable_page(page, "page of search results", b"<p><b>Read as</b>")
    with redirect_stdout(sys.stderr):
        index = Index.open(hyplib.load(model, device), folder)

    def work(text: str) -> dict[str, Any]:
        answer = index.search(text, top, scorer, like)
        if page:
            write_text(page, results_page(answer, file=page).encode(errors="replace").decode())
        return answer

    def describe(answer: dict[str, Any]) -> str:
        lines = [f"Read as {answer['reading']}"]
        for result in answer["results"]:
            lines.append(f"{result['score']:8.4f}  {result['image']}")
            lines += [f"{'copy':>8}  {copy}" for copy in answer["copies"].get(result["image"], ())]
        return "\n".join(lines)

    if query is not None or like:
        _answer(lambda: work(query or ""), as_json, describe)
        return
    index.search("a photo without people", 1, scorer)  # refuses an unknown scorer before the first query
    say(f"{len(index.images)} photos are ready. Type a query a line; Ctrl-D ends.")
    for text in filter(None, map(str.strip, sys.stdin)):
        try:
            _answer(partial(work, text), as_json, describe)
        except HyplibError as error:  # one bad line must not end the search, nor put the answers out of step
            print(json.dumps({"query": text, "error": str(error), "results": []}) if as_json else error, flush=True)


@app.command()
def traverse(
    model: ModelName,
    photo: Annotated[Path, Argument(exists=True, dir_okay=False)],
    texts: Annotated[Path, Argument(help="A manifest, or a .txt file of one text or path a line.", exists=True)],
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """List the texts met on the way from a photo to the root, specific to general, each with its radius."""
    from hyplib.api import walk

    _answer(
        lambda: {"photo": str(photo), "results": walk(hyplib.load(model, device), photo, texts)},
        as_json,
        lambda answer: "\n".join(f"{step['radius']:6.2f}  {step['text']}" for step in answer["results"]),
    )


@app.command()
def classify(
    model: ModelName,
    photos: Photos,
    tree: Tree,
    confidence: Annotated[float | None, CONFIDENCE_OPTION] = None,
    accuracy: Annotated[float | None, Option(help="Choose the confidence that is right so often, as in 0.95.")] = None,
    labelled: Annotated[str | None, Option(help="The photos on which --accuracy is measured.")] = None,
    images: Images = None,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Give each photo a path in a tree, as deep as the model is sure of. One that fits nowhere is not placed."""

    def work() -> dict[str, Any]:
        options: dict[str, Any] = {"accuracy": accuracy, "labelled": labelled, "images": images, "device": device}
        answers = hyplib.classify(model, photos, tree, confidence, **options)
        return answers.attrs | {"results": answers.astype(object).where(answers.notna(), None).to_dict("records")}

    def line(image: str, path: list[str] | None, confidence: float | None) -> str:
        if not path:
            return f"-\t{image}\t({'unreadable' if path is None else 'not placed'})"
        return f"{confidence:.2f}\t{image}\t{' > '.join(path)}"

    def describe(answer: dict[str, Any]) -> str:
        say(f"Each path holds at least {answer['confidence']:g} of its photo's probability.")
        return "\n".join(line(**result) for result in answer["results"])

    _answer(work, as_json, describe)


@app.command("map")
def photo_map(
    model: ModelName,
    photos: Photos,
    tree: Tree,
    page: Annotated[Path, Option(help="The HTML file to write.")],
    confidence: Annotated[float, CONFIDENCE_OPTION] = CONFIDENCE,
    images: Images = None,
    device: Device = "auto",
) -> None:
    """Write one offline page with the tree in the Poincare disk, and the photos where they fall."""
    hyplib.photo_map(model, photos, tree, confidence, page=page, images=images, device=device)
    print(page)


@app.command()
def export(
    model: ModelName,
    folder: Annotated[Path, Argument(metavar="DIR")],
    library: Annotated[str, Option("--format", help="transformers or open_clip.")] = "transformers",
) -> None:
    """Write a model that loads without hyplib, with its tokenizer, lift and model card."""
    hyplib.export(model, folder, library)
    print(folder)


@app.command()
def init(
    folder: Annotated[Path, Argument(metavar="DIR")],
    solutions: Annotated[bool, Option(help="Whether the exercises keep their solutions.")] = True,
) -> None:
    """Copy the notebooks and parameter files into a folder of your own. No file is overwritten."""
    from hyplib.runs.init import copy_project

    copy_project(folder, solutions)
    print(f"In {folder}, run `jupyter lab notebooks` or `hyplib run params/quick.yaml`.")


def main() -> None:
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):  # a file's name need not be in the terminal's encoding
            stream.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="hyplib")
    except (HyplibError, OSError) as error:
        sys.exit(f"Error: {error}")
    except Exception as error:
        from hyplib.custom_code import users_line, with_line

        if not users_line(error):  # then the fault is hyplib's, and a traceback helps to report it
            raise
        sys.exit(f"Error: your code failed with {with_line(error)}")
