"""HTML pages. Every value is escaped unless its template says otherwise."""

import base64
import io
import re
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from hyplib.data.images import open_image
from hyplib.errors import HyplibError


def thumbnail(path: str, size: int = 224) -> str:
    """A small JPEG as a data URL, so that a page or a figure needs no other file. It is "" for an unreadable image."""
    try:
        image = open_image(path)
    except HyplibError:  # stored vectors outlive their photos; the page then shows the name alone
        return ""
    image.thumbnail((size, size))
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()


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
