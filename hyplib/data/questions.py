"""Reads multiple-choice questions: NegBench, SugarCrepe, and any file that pairs captions with negative captions."""

from pathlib import Path

from hyplib.data.parsers.formats import MULTIPLE_CHOICE, SUGARCREPE
from hyplib.data.parsers.memory import Table, as_file
from hyplib.data.readers import read_rows, sugarcrepe_files
from hyplib.data.records import Question
from hyplib.data.sides import select_split, split_names
from hyplib.errors import file_error, unknown


def read_questions(
    path: Table,
    images: str | Path | None = None,
    *,
    split: str | None = None,
    use: str | None = None,
    held_back: int | None = None,
    need_images: bool = True,
) -> list[Question]:
    """Read questions, each with its true option first. In a SugarCrepe folder, `split` names the files to read."""
    path = as_file(path)
    files = {file.stem.lower(): file for file in sugarcrepe_files(path)} if path.is_dir() else {}
    questions: list[Question] = []
    if files:
        wanted = split_names(split) or set(files)
        if absent := sorted(wanted - set(files)):
            raise file_error(path, 0, unknown("SugarCrepe file", absent[0], files))
        for stem in sorted(wanted):
            questions += read_questions(files[stem], images, need_images=need_images)
        return questions

    format_name, rows, finder = read_rows(path, images, held_back)
    rows = select_split(path, rows, split, use)
    for row in rows:
        if not (row.captions and row.negative_captions):
            expected = (
                "NegBench multiple choice, SugarCrepe, CC-Neg, or a `caption` and a `negative_caption` in each row"
            )
            raise file_error(path, row.row, f"there is no question here; expected {expected}.")
        if format_name == MULTIPLE_CHOICE:
            questions.append(Question(row.image, row.captions + row.negative_captions, row.label))
            continue
        # Lists of equal length are paired up; otherwise each negative is set against the first caption.
        paired = len(row.captions) == len(row.negative_captions)
        for position, negative in enumerate(row.negative_captions):
            options = (row.captions[position if paired else 0], negative)
            questions.append(Question(row.image, options, path.stem if format_name == SUGARCREPE else None))
    if need_images:
        finder.require(rows)
    return questions
