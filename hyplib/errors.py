"""The one error that a user's mistake raises."""

from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path


class HyplibError(ValueError):
    """A mistake in what the user gave. The message names it and the fix; the command line prints nothing else."""


def unknown(kind: str, name: str, choices: Iterable[str]) -> HyplibError:
    """The error for a name that is not among `choices`, with the nearest one."""
    choices = list(choices)
    nearest = get_close_matches(name, choices, n=1)
    fix = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(choices)}."
    return HyplibError(f"Unknown {kind} {name!r}. {fix}")


def quoted_names(names: Iterable[object], most: int = 12) -> str:
    names = [repr(str(name)[:40]) for name in names]
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def file_error(path: Path, row: int, cause: object) -> HyplibError:
    """The error for a fault in a data file. A `row` of 0 means the file as a whole."""
    return HyplibError(f"{path}, row {row}: {cause}" if row else f"{path}: {cause}")
