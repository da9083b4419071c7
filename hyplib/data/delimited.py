"""Lines to cells, so that a stray quote never joins rows."""

import csv
from collections.abc import Iterator

from hyplib.data.listing import is_image


class Delimited:
    """Reads as `csv` does. But people write tabs and bars without quoting, and there a stray quote is just text."""

    def __init__(self, lines: Iterator[str], delimiter: str) -> None:
        self.delimiter = delimiter
        self.columns = self.image_column = 0  # set once the header is read
        self.taken: list[str] = []  # the lines of the latest row
        self._lines, self._put_back = lines, list[str]()
        self._restart()

    def _restart(self) -> None:
        self._reader = csv.reader(self._feed(), delimiter=self.delimiter, skipinitialspace=True, strict=True)

    def _feed(self) -> Iterator[str]:
        while line := (self._put_back.pop() if self._put_back else next(self._lines, "")):
            self.taken.append(line)
            yield line

    def cells(self) -> list[str] | None:
        """The next row, or None at the end. A quote that cannot be made sense of raises `csv.Error`."""
        self.taken = []
        try:
            cells = next(self._reader, None)
            if cells and len(self.taken) > 1 and self._holds_rows(cells):
                raise csv.Error("a quoted cell runs over other rows")
            return cells
        except csv.Error:
            cells = self.taken[0].rstrip("\n").split(self.delimiter)
            if self.delimiter in ",;" or not 0 < self.columns <= len(cells):
                raise
        self._put_back += reversed(self.taken[1:])
        del self.taken[1:]
        self._restart()
        return cells

    def _holds_rows(self, cells: list[str]) -> bool:
        """Whether the lines of one row are rows themselves: each with all cells and, if rows name them, a photo."""
        lines = [line.split(self.delimiter) for line in self.taken]
        rows = [line for line in lines if len(line) >= max(2, self.columns)]
        if any(map(_is_photo, cells[self.image_column :][:1])):
            return sum(_is_photo(row[self.image_column]) for row in rows) > 1
        return self.delimiter not in ",;" and len(rows) > 1


def _is_photo(cell: str) -> bool:
    return is_image(cell.strip().lstrip("./\\"))
