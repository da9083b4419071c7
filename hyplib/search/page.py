"""Shows the results of a search: as a page of thumbnails, and in a live query box."""

from pathlib import Path
from typing import Any

from hyplib.data.paths import absolute
from hyplib.errors import HyplibError
from hyplib.plots.pages import image_links, render
from hyplib.search.index import Index
from hyplib.text.clauses import read_query


def results_page(answer: dict[str, Any], whole_page: bool = True, file: Path | None = None) -> str:
    """The `answer` of `Index.search` as an HTML page with thumbnails, or as a fragment of one.

    Links lead from the page's `file`, or else from the working folder. They are relative, and paths are shown within
    the searched folder, because a page is passed on and an absolute path names its user.
    """

    def name(photo: str) -> str:
        path = absolute(photo)
        return path.relative_to(answer.get("folder") or path.parent).as_posix()

    photos = [result["image"] for result in answer["results"]]
    photos += [copy for copies in answer.get("copies", {}).values() for copy in copies]
    links = dict(zip(photos, image_links(photos, list(map(name, photos)), file or Path("the page")), strict=True))

    query = answer["query"].strip()
    is_path = bool(answer["like"]) and Path(query).name == Path(answer["like"]).name
    title = answer["reading"] if is_path or not query else query
    return render("results.html", answer=answer, whole_page=whole_page, title=title, name=name, links=links)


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
    query_behind: dict[str, str] = {}  # what was typed, by the text that a search by photo left of it

    def photo_button(label: str, photo: str | None) -> Any:
        button = ipywidgets.Button(description=label, layout={"width": "150px", "margin": "0 12px 4px 0"})
        button.on_click(lambda _: search_by(photo))
        return button

    def search_by(photo: str | None) -> None:
        nonlocal like
        like = photo
        typed = box.value
        if photo:  # it replaces what the query asked for, and what the query excluded stays excluded
            exclusions = " ".join(f'-"{phrase}"' for phrase in read_query(typed).denied)
            query_behind[exclusions] = query_behind.get(typed, typed)
            box.value = exclusions
        else:
            box.value = query_behind.get(typed, typed)
            query_behind.clear()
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
