"""Settings that never change: losses, optimizers and schedules. Their one registry, and each as Python."""
# ruff: noqa: SLF001

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, NoReturn, TypeVar, dataclass_transform

BUILT_IN: dict[str, type[Configurable]] = {}  # By the name that files store.
DEFINED: dict[str, type[Configurable]] = {}  # The user's own classes, by name. The latest definition holds.


@dataclass_transform(frozen_default=True)
class Configurable:
    """A frozen dataclass, as each subclass is too.

    A built-in class gives its `name` in its class statement. With `offered=False`, only files know the name.
    """

    _package: ClassVar[str]  # Where users find the built-in classes.
    _offered: ClassVar[bool]
    _how_to_change: ClassVar[str] = "Make a new one."

    def __init_subclass__(cls, name: str = "", offered: bool = True) -> None:
        dataclasses.dataclass(frozen=True)(cls)
        del cls.__setattr__, cls.__delattr__  # So that a subclass may also be decorated as a dataclass.
        cls._offered = offered
        if name:
            BUILT_IN[name] = cls
        elif not cls.__module__.startswith("ortlab.") and not cls.__name__.startswith("_"):
            DEFINED[cls.__name__] = cls

    def get_config(self) -> dict[str, object]:
        """Gather the settings.

        Returns:
            The arguments that make an equal object, by name.

        Example:
            >>> ortlab.losses.Huber(delta=2).get_config()["delta"]
            2.0
        """
        return {field.name: getattr(self, field.name) for field in _arguments(type(self))}

    def _set(self, **checked: object) -> None:
        """Replace settings with their checked forms, while the object is being made."""
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        self.__delattr__(name)

    def __delattr__(self, name: str) -> NoReturn:
        raise dataclasses.FrozenInstanceError(
            f"{type(self).__name__} does not change. {self._how_to_change.format(name=name)}"
        )


C = TypeVar("C", bound=Configurable)


def built_in(base: type[C]) -> dict[str, type[C]]:
    """The classes of one kind that a user can choose by name."""
    return {name: kind for name, kind in BUILT_IN.items() if issubclass(kind, base) and kind._offered}


def defined(base: type[C]) -> dict[str, type[C]]:
    """The user's own classes of one kind."""
    return {name: kind for name, kind in DEFINED.items() if issubclass(kind, base)}


def stored_name(value: object) -> str | None:
    """The name of a built-in class. A user's subclass has none."""
    return next((name for name, kind in BUILT_IN.items() if kind is type(value)), None)


def is_writable(value: object) -> bool:
    """Whether `code_of` gives code that stands on its own."""
    if isinstance(value, Configurable):
        return _is_exported(value) and is_writable(value.get_config())
    if isinstance(value, Mapping):
        return is_writable(list(value.values()))
    if isinstance(value, tuple | list):
        return all(map(is_writable, value))
    return isinstance(value, str | int | float | None)


def code_of(value: Any) -> str:
    """The Python that makes a setting, with the defaults left out. A user's own class goes by its name."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key!r}: {code_of(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(code_of, value))}]"
    name = type(value).__name__
    if not _is_exported(value) and DEFINED.get(name) is not type(value):
        return str(getattr(value, "__name__", None) or repr(value))
    config = value.get_config()
    given = [
        f"{field.name}={code_of(config[field.name])}"
        for field in sorted(_arguments(type(value)), key=lambda field: field.name == "clip_norm")
        if field.name == "lr" or not _is_default(config[field.name], field.default)
    ]
    return f"{f'{value._package}.' if _is_exported(value) else ''}{name}({', '.join(given)})"


def _is_exported(value: Any) -> bool:
    return stored_name(value) is not None and bool(value._package)


def _is_default(value: object, default: object) -> bool:
    return not hasattr(value, "shape") and value == default  # A user's setting may be an array.


def _arguments(kind: Any) -> list[dataclasses.Field[Any]]:
    return [field for field in dataclasses.fields(kind) if field.init]
