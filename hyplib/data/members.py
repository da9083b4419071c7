"""Files that are read in place, inside a tar archive.

Such a *member* has the path ARCHIVE.tar#OFFSET+SIZE/NAME, which is all that any process needs in order to read it.
"""

import os
import re
from pathlib import Path
from typing import NamedTuple

_MEMBER_PATH = re.compile(r"(.+\.tar)#(\d+)\+(\d+)[/\\]", re.IGNORECASE | re.DOTALL)


class Member(NamedTuple):
    archive: str
    offset: int
    size: int

    @staticmethod
    def of(path: str | Path) -> "Member | None":
        """The member that a path names, or None for an ordinary file."""
        match = _MEMBER_PATH.match(str(path))
        return Member(match[1], int(match[2]), int(match[3])) if match else None

    def path(self, name: str) -> str:
        return f"{self.archive}#{self.offset}+{self.size}/{name}"

    def read(self) -> bytes:
        with open(self.archive, "rb") as file:  # noqa: PTH123 (a Path for each of a million images is slow)
            file.seek(self.offset)
            return file.read(self.size)


def file_stamp(path: str) -> tuple[int, int, int, int]:
    """A file's inode, size and times of modification and change. A member has its archive's, but for the size."""
    member = Member.of(path)
    stat = os.stat(member.archive if member else path)  # noqa: PTH116 (likewise)
    return stat.st_ino, member.size if member else stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
