"""One setting of the C allocator, which speeds up work on large tensors and images."""

import ctypes
import os
import platform

M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4


def reuse_freed_memory() -> None:
    """Make glibc keep freed blocks for reuse, for the rest of the process.

    By default it returns each large block to the system, and pays for fresh pages at the next one. Reuse makes a CPU
    about a fifth faster. A user's own MALLOC_ variables take precedence.
    """
    tuned_by_user = "MALLOC_MMAP_MAX_" in os.environ or "MALLOC_TRIM_THRESHOLD_" in os.environ
    if platform.libc_ver()[0] == "glibc" and not tuned_by_user:
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 400_000_000)
