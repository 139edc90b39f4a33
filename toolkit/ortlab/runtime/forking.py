"""Keeps a forked child from hanging on the runtime's sessions that it inherits."""

import ctypes
import os
import weakref
from typing import Any

_SESSIONS = weakref.WeakSet[Any]()


def track(session: Any) -> None:
    _SESSIONS.add(session)


def _keep_for_ever() -> None:
    """They still run, but freeing one, even at exit, would wait for threads that only the parent has."""
    for session in list(_SESSIONS):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keep_for_ever)
