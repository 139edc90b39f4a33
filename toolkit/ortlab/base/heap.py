"""Hands freed memory back to the system."""

import ctypes
import gc
import platform


def release() -> None:
    """glibc keeps freed blocks that lie between live ones, unless it is asked."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
