"""Paths from users, and writing files so that a failure leaves the earlier file whole."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from ortlab.base.errors import FileError, UsageError

PathLike = str | os.PathLike[str]


def as_path(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in os.fspath(path):
        raise UsageError(f"Expected a path, not {type(path).__name__} {path!r:.60}.")
    return Path(os.path.expanduser(path))


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FileError(f"Cannot make the folder '{folder}': {error.strerror}.") from error


@contextlib.contextmanager
def reading(path: Path) -> Iterator[BinaryIO]:
    try:
        if path.exists() and not path.is_file():
            raise FileError(f"Cannot read '{path}': it is a folder or a device, not a file.")
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise FileError(f"Cannot read '{path}': {error.strerror or error}.") from error


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only when the block ends without an error."""
    target = Path(os.path.realpath(as_path(path)))  # Write through a link, not over it.
    partial = target.parent / f".{secrets.token_hex(6)}.partial"
    try:
        if target.exists() and not target.is_file():
            raise FileError(f"Cannot write '{path}': it is a folder or a device, not a file.")
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, partial)
        os.replace(partial, target)
    except OSError as error:
        raise FileError(f"Cannot write '{path}': {error.strerror or error}.") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
