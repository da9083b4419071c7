"""HTML pages. Every value is escaped unless its template says otherwise."""

import base64
import io
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from jinja2 import Environment, PackageLoader, StrictUndefined

from hyplib.data.images import open_image
from hyplib.data.paths import absolute
from hyplib.errors import HyplibError
from hyplib.files import say


def thumbnail(path: str, size: int = 224) -> str:
    """A small JPEG as a data URL, so that a page or a figure needs no other file. It is "" for an unreadable image.

    It holds the pixels and no metadata.
    """
    try:
        image = open_image(path)
    except HyplibError:  # stored vectors outlive their photos; the page then shows the name alone
        return ""
    image.thumbnail((size, size))
    image.info.clear()  # Pillow would copy a comment, and some of its versions XMP too
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()


def image_names(images: Sequence[str], folder: str | Path | None = None) -> list[str]:
    """Each image's path within `folder` or, unless all lie there, within their common folder. None spells the home."""
    paths = [absolute(image) for image in images]
    base = absolute(folder) if folder else None
    if not (base and all(path.is_relative_to(base) for path in paths)):
        one_drive = len({path.anchor for path in paths}) == 1
        base = Path(os.path.commonpath({path.parent for path in paths})) if one_drive else None
    home = Path.home()
    may_spell_home = base is None or base in home.parents
    names = []
    for path in paths:
        if may_spell_home and path.is_relative_to(home):
            names.append(Path("~", path.relative_to(home)).as_posix())
        else:
            names.append(path.relative_to(base or path.anchor).as_posix())
    return names


def image_links(images: Sequence[str], names: Sequence[str], page: Path) -> list[str | None]:
    """A relative link from the file `page` to each image, whose name on the page is in `names`.

    Pages get shared, so an image has no link if that would give away the name of the user's home folder.
    """
    start = absolute(page).parent
    user = Path.home().name
    links: list[str | None] = []
    for image, name in zip(map(absolute, images), names, strict=True):
        way = Path(os.path.relpath(image, start)) if image.anchor == start.anchor else None
        if way is None or way.parts.count(user) > Path(name).parts.count(user):
            links.append(None)
        else:
            links.append(quote(os.fsencode(way.as_posix())))
    if count := links.count(None):
        cause = "the way to them would show your user name, or leads to another drive"
        say(f"{page} has no links to {count:,} photos: {cause}. To get links, write the page near the photos.")
    return links


def require_replaceable_page(path: Path, kind: str, signature: bytes) -> None:
    """Refuse to overwrite `path`, unless it is an earlier page of this `kind`, which the pattern `signature` shows."""
    if not path.exists():
        return
    with path.open("rb") as file:
        head = file.read(2**20)
    if not re.match(rb'<!DOCTYPE html>\s+<meta charset="utf-8">.*' + signature, head, re.DOTALL):
        raise HyplibError(f"{path} exists, and is no {kind}. Name a new file for the page.")


def figure_bytes(figure: Any, format: str) -> bytes:
    """A Plotly figure as the contents of an image file."""
    try:
        return figure.to_image(format, width=900)
    except (ValueError, RuntimeError) as error:  # Plotly's message says how to install what is missing
        raise HyplibError(f"figure_formats needs kaleido and a Chrome: {' '.join(str(error).split())}") from None


def render(template: str, **values: Any) -> str:
    """Fill in one of the Jinja templates in hyplib/templates."""
    environment = Environment(
        loader=PackageLoader("hyplib"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    return environment.get_template(template).render(thumbnail=thumbnail, **values)
