"""The one error that a user's mistake raises."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class HyplibError(ValueError):
    """A mistake in what the user gave. The message names it and the fix; the command line prints nothing else."""


def unknown(kind: str, name: str, choices: Iterable[str]) -> HyplibError:
    """The error for a name that is not among `choices`, with the nearest one."""
    choices = list(choices)
    nearest = get_close_matches(name, choices, n=1)
    fix = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(choices)}."
    return HyplibError(f"Unknown {kind} {name!r}. {fix}")


@contextmanager
def advising(spellings: dict[str, str]) -> Iterator[None]:
    """For a way in that lacks a flag which errors advise. Each pattern gives way to what does the same there."""
    try:
        yield
    except HyplibError as error:
        for pattern, spelling in spellings.items():
            error.args = (spelling.join(re.split(pattern, str(error))),)
        raise


def images_from(setting: str) -> dict[str, str]:
    return {r"\(--images\)": f"(--set {setting}.images=FOLDER)"}
