"""An index of photos' vectors: build it, store it in a folder, and search it by text or by photo."""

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
from hyplib.data.images import file_sizes, image_problem, is_image, is_system_file
from hyplib.data.parsers.rows import Table, as_file
from hyplib.data.paths import list_images, scan_folder
from hyplib.data.readers import read_records, sugarcrepe_files
from hyplib.errors import HyplibError
from hyplib.files import atomic, checksum, json_hash, read_json, say, verify, write_json, write_text
from hyplib.models.cache import FeatureCache
from hyplib.models.model import Model
from hyplib.plots.pages import render
from hyplib.text.clauses import Reading, read_query, unread_negations

INDEX = "index.json"
CHUNK = 64  # photos that are encoded and cached at a time
SKIP_ADVICE = "To leave such photos out, pass --skip-unreadable (in Python, skip_unreadable=True)."
TEXT_WEIGHT = 1.0  # of the text, in a search by both a photo and a text


def _is_photo_path(query: str) -> bool:
    """Whether a query is the path of an image, and not a text.

    Without a space it counts even if there is no such file, so that a mistyped path is an error and not a search.
    """
    return is_image(Path(query).name) and (" " not in query or os.path.isfile(query))  # noqa: PTH113


def _combined_scores(photo_scores: Tensor, text_scores: Tensor) -> Tensor:
    """Add the scores against a query photo and those against a query text.

    Photos lie far nearer to each other than to any text, so the text's scores are first scaled to the same spread.
    """
    scale = photo_scores.std(correction=0) / text_scores.std(correction=0).clamp_min(1e-9)
    # Without a cap, the query photo itself would win, whatever the text.
    third_best = photo_scores.topk(min(3, len(photo_scores))).values[-1]
    return photo_scores.clamp_max(third_best) + TEXT_WEIGHT * scale * (text_scores - text_scores.max())


def _describe_reading(reading: Reading | None) -> list[str]:
    """Notes for the user on how a text query was parsed."""
    notes = [str(reading) if reading and reading.negated else "one description, with nothing denied"]
    if reading and (words := unread_negations(reading)):
        notes.append(f"read as plain words: {', '.join(words)}. To leave a thing out, write -thing")
    return notes


def _file_stamp(path: str) -> tuple[int, ...]:
    """A file's size and its times of change, or () if it cannot be reached."""
    with suppress(OSError, ValueError):  # encoding the file will report the error
        stat = Path(path).stat()
        return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    return ()


def _file_kind(path: Path) -> str:
    """The heading under which a file that is not a photo is counted."""
    if is_system_file(path.name):
        return "hidden or a system's own"
    if path.is_dir():
        return "links to folders already seen"
    return path.suffix.lower() or "without a suffix"


def _embedded_by(model: Model, metadata: dict[str, Any]) -> bool:
    """Whether `model` wrote the index whose index.json holds `metadata`."""
    return metadata["model_fingerprint"] == model.fingerprint(format1=metadata["format"] == 1)


def _encode_readable(model: Model, paths: list[str], skipped: dict[str, str]) -> dict[str, Tensor]:
    """A (1, d) vector for each photo that can be read. The others are added to `skipped`, with the reason."""
    try:
        return dict(zip(paths, model.index_vectors(paths).cpu().split(1), strict=True))
    except HyplibError:
        for path in paths:
            if problem := image_problem(path, decode=True):
                skipped[path] = problem
    readable = [path for path in paths if path not in skipped]
    return dict(zip(readable, model.index_vectors(readable).cpu().split(1), strict=False))


@dataclass
class Index:
    """Photos and their vectors under one model."""

    model: Model
    images: list[str]
    vectors: Tensor  # as `Model.index_vectors` gives them
    skipped: dict[str, str] = field(default_factory=dict)  # a photo that is left out -> the reason

    @staticmethod
    def build(
        model: Model, images: Sequence[str], store: FeatureCache | None = None, skip_unreadable: bool = False
    ) -> "Index":
        """Index `images`, encoding only the photos that `store` has not cached under their path, size and times."""
        store = store or model.cache
        fingerprint = model.fingerprint()
        keys = {path: fingerprint + json_hash([path, *_file_stamp(path)]) for path in images}
        cached = store.get(list(keys.values()))
        vectors = {path: vector for path, vector in zip(keys, cached, strict=True) if vector is not None}
        uncached = [path for path in keys if path not in vectors]
        if uncached:
            say(f"Encoding {len(uncached)} new or changed photos of {len(keys)}.")
        skipped: dict[str, str] = {}
        for start in tqdm(range(0, len(uncached), CHUNK), desc="photos", unit_scale=CHUNK, delay=5, disable=None):
            encoded = _encode_readable(model, uncached[start : start + CHUNK], skipped)
            store.put({keys[path]: vector for path, vector in encoded.items()})
            vectors |= encoded
            if skipped and not skip_unreadable:
                raise HyplibError(f"{next(iter(skipped.values()))} {SKIP_ADVICE}")
        for reason in skipped.values():
            say(f"Left out: {reason}")
        if not vectors:
            raise HyplibError("There is no readable photo. Name a folder of JPEG, PNG or WebP files.")
        readable = [path for path in keys if path in vectors]
        return Index(model, readable, torch.cat([vectors[path] for path in readable]), skipped)

    @staticmethod
    def open(model: Model, folder: str | Path) -> "Index":
        """Index a folder of photos, or load a folder that `embed` wrote, without the vectors that are stale."""
        folder = Path(folder)
        if not ((folder / INDEX).is_file() and (folder / "vectors.npy").is_file()):
            return _index_folder(model, folder)
        metadata = read_json(folder / INDEX)
        if not _embedded_by(model, metadata):
            raise HyplibError(
                f"{folder} was embedded by another model. Search with that one, or embed into a new folder."
            )
        verify(folder / "vectors.npy", metadata, "embed again")
        index = Index(model, metadata["ids"], torch.from_numpy(np.load(folder / "vectors.npy", allow_pickle=False)))
        stale = _stale_photos(index, metadata, (folder / INDEX).stat().st_mtime)
        valid_rows = [row for row, photo in enumerate(index.images) if photo not in stale]
        if stale:
            cause = f"{len(stale):,} of its {len(index.images):,} vectors are stale: {next(iter(stale.values()))}"
            if not valid_rows:
                raise HyplibError(f"{folder}: {cause} Embed the photos again.")
            say(f"{folder}: {cause} Those are left out. Run `hyplib embed` again to update them.")
        return Index(model, [index.images[row] for row in valid_rows], index.vectors[valid_rows], stale)

    def _as_similarity(self, products: Tensor, query: Tensor) -> Tensor:
        """Convert inner products of index vectors to the model's similarity with the embedding `query`."""
        if self.model.lift.kind == "depth":
            # The products are cosines, which with the radii place each photo in a plane that also holds the query.
            angles = products.to(query.device).clamp(-1, 1).acos()
            photo_radius = self.model.lift.log_scale[0].exp()
            planar_photos = torch.view_as_real(torch.polar(photo_radius, angles))
            planar_query = query.new_tensor([[query.norm().item(), 0]])
            return self.model.similarity(planar_photos, planar_query)[:, 0]
        curvature = self.model.curvature
        if curvature is None:
            return products
        # The products are -cosh(sqrt(curvature) * distance).
        return -(-products).clamp_min(1).acosh() / math.sqrt(curvature)

    def search(
        self, query: str = "", top: int = 10, scorer: str = "clauses", like: str | Path | None = None
    ) -> dict[str, Any]:
        """The best photos for a query of any length, for the photo `like`, or for both, with how the query was read."""
        text = query
        if like is None and _is_photo_path(query.strip()):
            like = query.strip()
            text = ""
        if like:  # as in: like this photo, "but at night"
            text = re.sub(r"^\s*(?:but|and)\s+", "", text, flags=re.IGNORECASE)
        has_text = bool(text.strip())
        if not (like or has_text):
            raise HyplibError("The query is empty. Describe the photo that you want.")

        notes = []
        embedding = None  # stays None for a text with a negation, whose vector is not a point in the model's space
        if has_text:
            scores = self.vectors @ self.model.query_vectors(text, scorer=scorer)[0].cpu()
            reading = read_query(text) if scorer == "clauses" else None
            if not (reading and reading.negated):
                embedding = self.model.encode_text(text)
            notes = _describe_reading(reading)
        if like:
            like = Path(like).expanduser()
            embedding = self.model.encode_image([like])
            photo_scores = self.vectors @ self.model.lift.ranking_vectors(embedding, query=True)[0].cpu()
            scores = _combined_scores(photo_scores, scores) if has_text else photo_scores
            notes.insert(0, f"like: {like.name}")

        top_scores, top_rows = scores.topk(min(top, len(scores)))
        if embedding is not None:
            top_scores = self._as_similarity(top_scores, embedding)
        return {
            "query": query,
            "like": like and str(like),
            "reading": " | ".join(notes),
            "results": [
                {"image": self.images[row], "score": score}
                for row, score in zip(top_rows.tolist(), top_scores.tolist(), strict=True)
            ],
            "searched": len(self.images),
            "skipped": list(self.skipped),
        }


def _stale_photos(index: Index, metadata: dict[str, Any], written_at: float) -> dict[str, str]:
    """The photos that have gone or changed since a stored index was written, each with the reason."""
    hashes = hash_files(file_sizes(index.images))  # of the files that still exist
    folders = {Path(photo).parent for photo in index.images}
    if not any(folder.parent.exists() for folder in folders):
        say(f"The photos are on another machine or disk, so their {len(index.images):,} vectors cannot be checked.")
        return {}

    def is_unchanged(row: int, photo: str) -> bool:
        if "digests" in metadata:
            return metadata["digests"][row] == hashes[photo][:16]
        # Format 1 stored no hashes, so a file that is newer than the index is encoded again and compared.
        if Path(photo).stat().st_ctime < written_at:
            return True
        encoded = _encode_readable(index.model, [photo], {})
        return photo in encoded and torch.allclose(encoded[photo][0], index.vectors[row], atol=2e-3)

    stale = {photo: f"{photo} is gone." for photo in index.images if photo not in hashes}
    for row, photo in enumerate(index.images):
        if photo in hashes and not is_unchanged(row, photo):
            stale[photo] = f"{photo} has changed."
    return stale


def photo_paths(data: Table, images: str | Path | None = None, skip_unreadable: bool = False) -> list[str]:
    """The paths of all photos in a folder, with or without captions, or of the photos that a manifest names."""
    path = as_file(data)
    if path.is_dir() and not sugarcrepe_files(path):
        return list_images(path)
    return [record.image for record in read_records(path, images, need_images=not skip_unreadable)]


def _index_folder(model: Model, folder: Path) -> Index:
    """Index a folder's readable photos, and tell the user what else in it was left out."""
    photos, other_files, unreadable = scan_folder(folder)
    if unreadable and not photos:
        raise HyplibError(next(iter(unreadable.values())))
    for cause in unreadable.values():
        say(f"Left out: {cause}")
    # A broken link may stand for a whole album. Passed as a photo, it is reported by name and not merely counted.
    broken_links = [path for path in other_files if not _file_stamp(path) and not is_system_file(Path(path).name)]
    index = Index.build(model, photos + broken_links, skip_unreadable=True)
    index.skipped |= unreadable
    if index.skipped or other_files:
        kinds = Counter(_file_kind(Path(path)) for path in other_files if path not in index.skipped)
        counts = f"{len(index.skipped):,} unreadable, {kinds.total():,} not photos"
        if kinds:
            by_kind = ", ".join(f"{count:,} {kind}" for kind, count in kinds.most_common(8))
            counts += f" ({by_kind})"
        say(f"{len(index.images):,} photos are searched. Left out: {counts}.")
    return index


def _photos_that_would_be_lost(metadata: dict[str, Any], images: Sequence[str]) -> list[str]:
    """The photos of a stored index whose vectors would be lost if an index of `images` replaced it.

    A photo does not count if it has only moved, or if it was deleted from the collection that `images` belong to.
    """
    new_photos = set(images)
    dropped = [(row, photo) for row, photo in enumerate(metadata["ids"]) if photo not in new_photos]
    if not dropped:
        return []
    new_hashes = {file_hash[:16] for file_hash in hash_files(file_sizes(images)).values()}
    common_folder = Path(os.path.commonpath([Path(photo).parent for photo in images] or [Path()]))
    shares_photos = len(dropped) < len(metadata["ids"])
    lost = []
    for row, photo in dropped:
        deleted = not Path(photo).exists() and (shares_photos or Path(photo).is_relative_to(common_folder))
        moved = "digests" in metadata and metadata["digests"][row] in new_hashes
        if not deleted and not moved:
            lost.append(photo)
    return lost


def embed(model: Model, images: Sequence[str], folder: Path, skip_unreadable: bool = False) -> Index:
    """Write vectors.npy, ids.txt and index.json into `folder`. After an interruption, the same call resumes."""
    progress = folder / ".progress"
    if (folder / INDEX).is_file():
        previous = read_json(folder / INDEX)
        if not _embedded_by(model, previous):
            raise HyplibError(f"{folder} holds another model's vectors. Choose another folder.")
        if lost := _photos_that_would_be_lost(previous, images):
            cause = f"it holds the vectors of {len(lost):,} other photos, such as {lost[0]}"
            raise HyplibError(f"{folder}: {cause}. Choose another folder, or embed all the photos together.")
    elif not progress.is_dir() and any((folder / name).exists() for name in ("vectors.npy", "ids.txt")):
        raise HyplibError(f"{folder} holds vectors without an index.json. Remove them, or choose another folder.")
    index = Index.build(model, images, FeatureCache(progress, math.inf), skip_unreadable)
    hashes = hash_files(index.images)
    metadata = {
        "model_fingerprint": model.fingerprint(),
        "curvature": model.curvature,
        "metric": "inner product",
        "skipped": index.skipped,
        "ids": index.images,
        "digests": [hashes[photo][:16] for photo in index.images],
    }
    # Nothing is replaced until all three are written. The index comes last, so that it never describes other vectors.
    with (
        atomic(folder / INDEX) as index_file,
        atomic(folder / "ids.txt") as ids_file,
        atomic(folder / "vectors.npy") as vectors_file,
    ):
        np.save(vectors_file, index.vectors.numpy())
        write_text(ids_file, "".join(f"{path}\n" for path in index.images))
        write_json(index_file, metadata | {"sha256": checksum(vectors_file)})
        (folder / INDEX).unlink(missing_ok=True)
    shutil.rmtree(progress)
    return index


def results_page(answer: dict[str, Any], whole_page: bool = True) -> str:
    """The `answer` of `Index.search` as an HTML page with thumbnails, or as a fragment of one."""
    return render("results.html", answer=answer, whole_page=whole_page)


def query_box(index: Index, query: str = "", top: int = 5) -> Any:
    """A live search box for JupyterLab. Under each result, "more like this" searches by that photo."""
    import html

    import ipywidgets

    box = ipywidgets.Text(
        placeholder="Describe a photo, then press Enter", continuous_update=False, layout={"width": "95%"}
    )
    output = ipywidgets.HTML()
    widget = ipywidgets.VBox([box, output])
    like = None

    def photo_button(label: str, photo: str | None) -> Any:
        button = ipywidgets.Button(description=label, layout={"width": "150px", "margin": "0 12px 4px 0"})
        button.on_click(lambda _: search_by(photo))
        return button

    def search_by(photo: str | None) -> None:
        nonlocal like
        like = photo
        typed = box.value
        # The photo replaces what the query asked for. What the query excluded stays excluded.
        box.value = " ".join(f'-"{phrase}"' for phrase in read_query(typed).denied)
        if box.value == typed:  # otherwise the change to the box has triggered the search already
            update()

    def update(change: Any = None) -> None:
        try:
            answer = index.search(box.value, top, like=like)
            output.value = results_page(answer, whole_page=False)
            results = answer["results"]
        except HyplibError as error:
            output.value = html.escape(str(error))
            results = []
        buttons = [photo_button(f"{rank}. more like this", result["image"]) for rank, result in enumerate(results, 1)]
        if like:
            buttons.append(photo_button("forget the photo", None))
        widget.children = box, output, ipywidgets.HBox(buttons, layout={"flex_flow": "row wrap"})

    box.observe(update, "value")
    box.value = query
    return widget
