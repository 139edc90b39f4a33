"""Restates running out of memory or disk as ortlab's errors."""

import errno
import functools
import inspect
import traceback
from collections.abc import Callable
from typing import Any, TypeVar, cast

from ortlab.base.errors import Error, FileError, OutOfMemoryError

Guarded = TypeVar("Guarded", bound=Callable[..., Any])
ADVICE = (
    "Use a smaller batch or model, freeze more weights, or delete sessions and arrays that you are done with."
)
_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def guarded(public: Guarded) -> Guarded:
    """Decorates a public function, or every public method of a class."""
    if isinstance(public, type):
        for name, member in list(vars(public).items()):
            if name.startswith("_") and name not in ("__init__", "__call__"):
                continue
            if isinstance(member, classmethod):
                setattr(public, name, classmethod(guarded(member.__func__)))
            elif inspect.isfunction(member):
                setattr(public, name, guarded(member))
        return public

    @functools.wraps(public)
    def call(*arguments: Any, **options: Any) -> Any:
        try:
            return public(*arguments, **options)
        except (MemoryError, OSError) as error:
            if isinstance(error, MemoryError):
                # A notebook keeps the last traceback, and with it all that the call had allocated.
                clear_frames(error)
            if isinstance(error, Error) or not _is_exhaustion(error):
                raise
            raise _restated(error) from error

    return cast(Guarded, call)


def clear_frames(error: BaseException | None) -> None:
    """Drops the locals that an error keeps, and those of the errors that led to it."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def _is_exhaustion(error: MemoryError | OSError) -> bool:
    return isinstance(error, MemoryError) or error.errno in (errno.ENOMEM, *_NO_SPACE)


def _restated(error: MemoryError | OSError) -> Error:
    if isinstance(error, OSError) and error.errno in _NO_SPACE:
        where = f" for '{error.filename}'" if error.filename else ""
        return FileError(f"There is no disk space left{where}: {error.strerror}.")
    return OutOfMemoryError(f"Out of memory: {str(error).rstrip('.') or 'an allocation failed'}. {ADVICE}")
