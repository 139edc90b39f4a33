"""Moved to `ortlab.base.config`."""

from ortlab.base.config import built_in, code_of, is_writable
from ortlab.schedules import Schedule

SCHEDULES = built_in(Schedule)
__all__ = ["SCHEDULES", "code_of", "is_writable"]
