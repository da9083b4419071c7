"""Stored vectors for a set of photos, and search over them."""

import math
import os
import re
import shutil
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from hyplib.data.hashes import hash_files
from hyplib.data.images import file_sizes, image_problem, is_image, is_stray
from hyplib.data.parsers.rows import Table, as_file
from hyplib.data.paths import list_images, survey
from hyplib.data.readers import read_records, sugarcrepe_files
from hyplib.errors import HyplibError
from hyplib.files import atomic, checksum, json_hash, read_json, say, verify, write_json, write_text
from hyplib.models.cache import FeatureCache
from hyplib.models.model import Model
from hyplib.plots.pages import render
from hyplib.text.clauses import Reading, read_query, unread_negations

INDEX = "index.json"
CHUNK = 64
SKIP = "To leave such photos out, pass --skip-unreadable (in Python, skip_unreadable=True)."
STEERING = 1.0  # a query's weight beside a photo


def _names_a_photo(query: str) -> bool:
    """A lone word counts even if there is no such file, so that a mistyped path is refused and not read as text."""
    return is_image(Path(query).name) and (" " not in query or os.path.isfile(query))  # noqa: PTH113


def _steered(likeness: Tensor, scores: Tensor) -> Tensor:
    """Photos lie far nearer each other than any text does, so a query's scores are first given the same spread."""
    scale = likeness.std(correction=0) / scores.std(correction=0).clamp_min(1e-9)
    ceiling = likeness.topk(min(3, len(likeness))).values[-1]  # or the photo itself would win, whatever the query
    return likeness.clamp_max(ceiling) + STEERING * scale * (scores - scores.max())


def _in_words(reading: Reading | None) -> list[str]:
    said = [str(reading) if reading and reading.negated else "one description, with nothing denied"]
    if reading and (words := unread_negations(reading)):
        said.append(f"read as plain words: {', '.join(words)}. To leave a thing out, write -thing")
    return said


def _stamp(path: str) -> tuple[int, ...]:
    with suppress(OSError, ValueError):  # encoding will say what is wrong
        stat = Path(path).stat()
        return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    return ()


def _kind(path: Path) -> str:
    if is_stray(path.name):
        return "hidden or a system's own"
    return "links to folders already seen" if path.is_dir() else path.suffix.lower() or "without a suffix"


def _embedded_by(model: Model, index: dict[str, Any]) -> bool:
    return index["model_fingerprint"] == model.fingerprint(format1=index["format"] == 1)


def _encode_readable(model: Model, paths: list[str], skipped: dict[str, str]) -> dict[str, Tensor]:
    try:
        return dict(zip(paths, model.index_vectors(paths).cpu().split(1), strict=True))
    except HyplibError:
        skipped |= {path: cause for path in paths if (cause := image_problem(path, decode=True))}
    readable = [path for path in paths if path not in skipped]
    return dict(zip(readable, model.index_vectors(readable).cpu().split(1), strict=False))


@dataclass
class Index:
    model: Model
    images: list[str]
    vectors: Tensor  # as `Model.index_vectors` gives them
    skipped: dict[str, str] = field(default_factory=dict)  # unreadable photo -> why

    @staticmethod
    def build(
        model: Model, images: Sequence[str], store: FeatureCache | None = None, skip_unreadable: bool = False
    ) -> "Index":
        """Encode the photos that `store` does not know by their path, size and time of change."""
        store, prefix = store or model.cache, model.fingerprint()
        keys = {path: prefix + json_hash([path, *_stamp(path)]) for path in images}
        found = {path: x for path, x in zip(keys, store.get(list(keys.values())), strict=True) if x is not None}
        new, skipped = [path for path in keys if path not in found], dict[str, str]()
        if new:
            say(f"Encoding {len(new)} new or changed photos of {len(keys)}.")
        for start in tqdm(range(0, len(new), CHUNK), desc="photos", unit_scale=CHUNK, delay=5, disable=None):
            fresh = _encode_readable(model, new[start : start + CHUNK], skipped)
            store.put({keys[path]: vector for path, vector in fresh.items()})
            found |= fresh
            if skipped and not skip_unreadable:
                raise HyplibError(f"{next(iter(skipped.values()))} {SKIP}")
        for reason in skipped.values():
            say(f"Left out: {reason}")
        if not found:
            raise HyplibError("There is no readable photo. Name a folder of JPEG, PNG or WebP files.")
        kept = [path for path in keys if path in found]
        return Index(model, kept, torch.cat([found[path] for path in kept]), skipped)

    @staticmethod
    def open(model: Model, folder: str | Path) -> "Index":
        """A folder of photos, or one that `embed` wrote."""
        folder = Path(folder)
        if not ((folder / INDEX).is_file() and (folder / "vectors.npy").is_file()):
            return _library(model, folder)
        stored = read_json(folder / INDEX)
        if not _embedded_by(model, stored):
            raise HyplibError(
                f"{folder} was embedded by another model. Search with that one, or embed into a new folder."
            )
        verify(folder / "vectors.npy", stored, "embed again")
        index = Index(model, stored["ids"], torch.from_numpy(np.load(folder / "vectors.npy", allow_pickle=False)))
        stale = _stale(index, stored, (folder / INDEX).stat().st_mtime)
        fresh = [row for row, photo in enumerate(index.images) if photo not in stale]
        if stale:
            cause = f"{len(stale):,} of its {len(index.images):,} vectors are stale: {next(iter(stale.values()))}"
            if not fresh:
                raise HyplibError(f"{folder}: {cause} Embed the photos again.")
            say(f"{folder}: {cause} Those are left out. Run `hyplib embed` again to update them.")
        return Index(model, [index.images[row] for row in fresh], index.vectors[fresh], stale)

    def _as_similarity(self, products: Tensor, query: Tensor) -> Tensor:
        """From inner products of index vectors back to the model's own scores, for the embedding `query`."""
        if self.model.lift.kind == "depth":  # they are cosines, and query and photo span a plane
            photos = torch.polar(self.model.lift.log_scale[0].exp(), products.to(query.device).clamp(-1, 1).acos())
            return self.model.similarity(torch.view_as_real(photos), query.new_tensor([[query.norm().item(), 0]]))[:, 0]
        curvature = self.model.curvature
        return products if curvature is None else -(-products).clamp_min(1).acosh() / math.sqrt(curvature)

    def search(
        self, query: str = "", top: int = 10, scorer: str = "clauses", like: str | Path | None = None
    ) -> dict[str, Any]:
        """The best photos for a query of any length, for the photo `like`, or for both, with how the query was read."""
        like, text = (query.strip(), "") if like is None and _names_a_photo(query.strip()) else (like, query)
        text = re.sub(r"^\s*(?:but|and)\s+", "", text, flags=re.IGNORECASE) if like else text
        if not (like or text.strip()):
            raise HyplibError("The query is empty. Describe the photo that you want.")
        said, embedded = [], None
        if text.strip():
            scores = self.vectors @ self.model.query_vectors(text, scorer=scorer)[0].cpu()
            reading = read_query(text) if scorer == "clauses" else None
            embedded = None if reading and reading.negated else self.model.encode_text(text)
            said = _in_words(reading)
        if like:
            embedded = self.model.encode_image([like := Path(like).expanduser()])
            likeness = self.vectors @ self.model.lift.ranking_vectors(embedded, query=True)[0].cpu()
            scores = _steered(likeness, scores) if said else likeness
            said.insert(0, f"like: {like.name}")
        best, where = scores.topk(min(top, len(scores)))
        best = best if embedded is None else self._as_similarity(best, embedded)  # a denial is no point in the space
        return {
            "query": query,
            "like": like and str(like),
            "reading": " | ".join(said),
            "results": [
                {"image": self.images[i], "score": score}
                for i, score in zip(where.tolist(), best.tolist(), strict=True)
            ],
            "searched": len(self.images),
            "skipped": list(self.skipped),
        }


def _stale(index: Index, stored: dict[str, Any], written: float) -> dict[str, str]:
    """The photos that are no longer what was embedded, each with the cause."""
    now = hash_files(file_sizes(index.images))
    if not any(folder.parent.exists() for folder in {Path(photo).parent for photo in index.images}):
        say(f"The photos are on another machine or disk, so their {len(index.images):,} vectors cannot be checked.")
        return {}

    def is_same(row: int, photo: str) -> bool:
        if "digests" in stored:
            return stored["digests"][row] == now[photo][:16]
        if Path(photo).stat().st_ctime < written:  # format 1 kept no digests
            return True
        fresh = _encode_readable(index.model, [photo], {})
        return photo in fresh and torch.allclose(fresh[photo][0], index.vectors[row], atol=2e-3)

    stale = {photo: f"{photo} is gone." for photo in index.images if photo not in now}
    for row, photo in enumerate(index.images):
        if photo in now and not is_same(row, photo):
            stale[photo] = f"{photo} has changed."
    return stale


def photos_of(data: Table, images: str | Path | None = None, skip_unreadable: bool = False) -> list[str]:
    """All the photos of a folder, whatever texts lie there, or those that a manifest names."""
    path = as_file(data)
    if path.is_dir() and not sugarcrepe_files(path):
        return list_images(path)
    return [record.image for record in read_records(path, images, need_images=not skip_unreadable)]


def _library(model: Model, folder: Path) -> Index:
    """Index what can be read of a folder, and account for all else in it."""
    photos, others, closed = survey(folder)
    if closed and not photos:
        raise HyplibError(next(iter(closed.values())))
    for cause in closed.values():
        say(f"Left out: {cause}")
    dangling = [path for path in others if not _stamp(path) and not is_stray(Path(path).name)]  # perhaps whole albums
    index = Index.build(model, photos + dangling, skip_unreadable=True)
    index.skipped |= closed
    if index.skipped or others:
        kinds = Counter(_kind(Path(path)) for path in others if path not in index.skipped)
        named = f" ({', '.join(f'{count:,} {kind}' for kind, count in kinds.most_common(8))})" * bool(kinds)
        counts = f"{len(index.skipped):,} unreadable, {kinds.total():,} not photos{named}"
        say(f"{len(index.images):,} photos are searched. Left out: {counts}.")
    return index


def _of_another_album(stored: dict[str, Any], images: Sequence[str]) -> list[str]:
    """The photos whose vectors would be lost: all but those that have moved, or were deleted from among `images`."""
    given = set(images)
    absent = [(row, photo) for row, photo in enumerate(stored["ids"]) if photo not in given]
    if not absent:
        return []
    moved = {file_hash[:16] for file_hash in hash_files(file_sizes(images)).values()}
    home = Path(os.path.commonpath([Path(photo).parent for photo in images] or [Path()]))
    same_album = len(absent) < len(stored["ids"])
    others = []
    for row, photo in absent:
        deleted = not Path(photo).exists() and (same_album or Path(photo).is_relative_to(home))
        if not deleted and not ("digests" in stored and stored["digests"][row] in moved):
            others.append(photo)
    return others


def embed(model: Model, images: Sequence[str], folder: Path, skip_unreadable: bool = False) -> Index:
    """Write vectors.npy, ids.txt and index.json. After a stop, the same call goes on where it was."""
    progress = folder / ".progress"
    if (folder / INDEX).is_file():
        stored = read_json(folder / INDEX)
        if not _embedded_by(model, stored):
            raise HyplibError(f"{folder} holds another model's vectors. Choose another folder.")
        if others := _of_another_album(stored, images):
            cause = f"it holds the vectors of {len(others):,} other photos, such as {others[0]}"
            raise HyplibError(f"{folder}: {cause}. Choose another folder, or embed all the photos together.")
    elif not progress.is_dir() and any((folder / name).exists() for name in ("vectors.npy", "ids.txt")):
        raise HyplibError(f"{folder} holds vectors without an index.json. Remove them, or choose another folder.")
    index = Index.build(model, images, FeatureCache(progress, math.inf), skip_unreadable)
    described: dict[str, Any] = {
        "model_fingerprint": model.fingerprint(),
        "curvature": model.curvature,
        "metric": "inner product",
    }
    digests = hash_files(index.images)
    described |= {"skipped": index.skipped, "ids": index.images, "digests": [digests[x][:16] for x in index.images]}
    # Nothing is replaced until all three are written. The index comes last, so that it never describes other vectors.
    with (
        atomic(folder / INDEX) as listing,
        atomic(folder / "ids.txt") as ids,
        atomic(folder / "vectors.npy") as vectors,
    ):
        np.save(vectors, index.vectors.numpy())
        write_text(ids, "".join(f"{path}\n" for path in index.images))
        write_json(listing, described | {"sha256": checksum(vectors)})
        (folder / INDEX).unlink(missing_ok=True)
    shutil.rmtree(progress)
    return index


def results_page(answer: dict[str, Any], whole_page: bool = True) -> str:
    return render("results.html", answer=answer, whole_page=whole_page)


def query_box(index: Index, query: str = "", top: int = 5) -> Any:
    """A live search box for JupyterLab. Under each result, "more like this" searches by that photo."""
    import html

    import ipywidgets

    box = ipywidgets.Text(
        placeholder="Describe a photo, then press Enter", continuous_update=False, layout={"width": "95%"}
    )
    results, like = ipywidgets.HTML(), None
    whole = ipywidgets.VBox([box, results])

    def button(label: str, photo: str | None) -> Any:
        made = ipywidgets.Button(description=label, layout={"width": "150px", "margin": "0 12px 4px 0"})
        made.on_click(lambda _: choose(photo))
        return made

    def choose(photo: str | None) -> None:
        nonlocal like
        like, typed = photo, box.value
        # The photo takes the place of what was affirmed. What was denied still holds.
        box.value = " ".join(f'-"{phrase}"' for phrase in read_query(typed).denied)
        if box.value == typed:  # otherwise changing the box has searched already
            update()

    def update(change: Any = None) -> None:
        try:
            answer = index.search(box.value, top, like=like)
            results.value, found = results_page(answer, whole_page=False), answer["results"]
        except HyplibError as error:
            results.value, found = html.escape(str(error)), []
        more = [button(f"{rank}. more like this", one["image"]) for rank, one in enumerate(found, 1)]
        more += [button("forget the photo", None)] if like else []
        whole.children = box, results, ipywidgets.HBox(more, layout={"flex_flow": "row wrap"})

    box.observe(update, "value")
    box.value = query
    return whole
