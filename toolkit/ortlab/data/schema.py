"""The names that training data gave to a model's columns and classes."""

import contextlib
import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from onnx import ModelProto

from ortlab.base.errors import ModelError

_KEYS = {f"ortlab.{name}": name for name in ("columns", "categories", "classes")}


@dataclass
class Schema:
    """`columns` are by input or output name, `categories` by column, and `classes` by output.

    A table is replaced and never changed, so that a copy can share it.
    """

    columns: dict[str, list[str]] = field(default_factory=dict)
    categories: dict[str, list[str]] = field(default_factory=dict)
    classes: dict[str, list[str]] = field(default_factory=dict)

    @classmethod
    def of(cls, model: ModelProto) -> "Schema":
        """Reads what `write_into` wrote."""
        stored = {entry.key: entry.value for entry in model.metadata_props}
        return cls.parse({name: stored[key] for key, name in _KEYS.items() if key in stored})

    @classmethod
    def parse(cls, tables: Mapping[str, str]) -> "Schema":
        return cls(**{name: _table(name, text) for name, text in tables.items()})

    def as_json(self) -> dict[str, str]:
        """Each table that is not empty."""
        return {name: json.dumps(table) for name, table in asdict(self).items() if table}

    def write_into(self, model: ModelProto) -> ModelProto:
        """Puts the names into the metadata of `model`, and returns it."""
        for at in reversed(range(len(model.metadata_props))):
            if model.metadata_props[at].key in _KEYS:
                del model.metadata_props[at]
        for name, text in self.as_json().items():
            model.metadata_props.add(key=f"ortlab.{name}", value=text)
        return model

    def copy(self) -> "Schema":
        return Schema(self.columns, self.categories, self.classes)

    def restore(self, other: "Schema") -> None:
        self.columns, self.categories, self.classes = other.columns, other.categories, other.classes

    @contextlib.contextmanager
    def kept_if_valid(self) -> Iterator[None]:
        """Data that is refused leaves no names behind."""
        before = self.copy()
        try:
            yield
        except Exception:
            self.restore(before)
            raise

    def forget_outputs(self, inputs: Collection[str]) -> None:
        """After a new head, the old names of classes and of target columns mean nothing."""
        self.columns, self.classes = {k: v for k, v in self.columns.items() if k in inputs}, {}


def _table(key: str, text: str) -> dict[str, list[str]]:
    table: Any
    try:
        table = json.loads(text)
    except (ValueError, RecursionError):
        table = None
    if not isinstance(table, dict) or not all(
        isinstance(names, list) and all(isinstance(name, str) for name in names) for names in table.values()
    ):
        raise ModelError(
            f"The model's metadata 'ortlab.{key}' is damaged: it must be JSON with lists of names."
        )
    return table
