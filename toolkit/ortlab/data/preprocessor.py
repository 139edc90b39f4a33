"""A model's record of how its inputs are prepared, and of what its outputs are called."""

import ast
import contextlib
import importlib
import json
import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar, Self

from onnx import ModelProto

from ortlab.base import tables
from ortlab.base.errors import Error, ModelError, listing
from ortlab.data.rows import SampleList
from ortlab.graph.signature import Port, inputs_of

_NAME_TABLES = ("columns", "categories", "classes")
_METADATA_KEYS = {f"ortlab.{name}": name for name in (*_NAME_TABLES, "preparation", "target")}
_IMAGE_KEYS = ("image.bitmappixelformat", "image.nominalpixelrange")  # ONNX's own.
_MOST_NAMES_TEXT = 2**21
# The module that defines each kind of preparation. It is imported when a record of that kind is read.
_MODULES = {"table": "ortlab.data.table", "text": "ortlab.data.text", "image": "ortlab.data.image"}


class Preparation(ABC):
    """Turns one kind of raw data into a graph's inputs. It never changes, so copies of a model share it."""

    kind: ClassVar[str]
    # Whether a data set stays raw until a batch is taken. If not, all of it is prepared at once.
    per_batch: ClassVar[bool] = True

    @abstractmethod
    def accepts(self, raw: Any) -> bool:
        """Whether `raw` is data of this kind, and not arrays that are ready. Every batch asks: be quick."""

    @abstractmethod
    def __call__(self, raw: Any) -> Any:
        """The inputs, in any form that `step` takes. With `per_batch`, `raw` is a list of some `samples`."""

    def with_target(self, raw: Any, target: Any) -> tuple[Any, Any]:
        """The inputs and the target, for kinds that prepare both together: words and their tags, say."""
        return self(raw), target

    def samples(self, raw: Any) -> list[Any] | SampleList:
        """One item for each sample of what `accepts` takes. It is called once for a whole data set."""
        return list(raw)

    @abstractmethod
    def get_config(self) -> dict[str, Any]:
        """Plain JSON, from which `from_config` makes an equal preparation."""

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """The config comes from a file. If it is wrong, raise ValueError, TypeError or LookupError."""
        return cls(**config)

    @abstractmethod
    def describe(self) -> Sequence[tuple[str, ...]]:
        """A few rows for people, each a name and one or two cells about it."""


@dataclass(frozen=True)
class TargetInfo:
    """What a model predicts, as the training table decided it.

    `kind` is "classes", "labels" for several columns of 0 and 1, or "numbers". `columns` are the table's.
    For numbers, `spread` is each column's standard deviation in the training rows. For masks, `values` is the
    pixel value of each class.
    """

    kind: str
    columns: tuple[str, ...] = ()
    spread: tuple[float, ...] = ()
    values: tuple[int, ...] = ()


@dataclass(repr=False)
class Preprocessor:
    """How a model's inputs are prepared, and what its outputs are called. It shows as a table.

    It is decided once, by the training data or by the file's publisher, and goes wherever the weights go.

    Attributes:
        columns: The names of a table's columns, by input or output name.
        categories: The categories of a column in the order of their numbers, by column name.
        classes: The names of the classes, by output name.
        preparation: What turns a table, texts or pictures into the graph's inputs, or None.
        target: What the model predicts, and from which columns of a table it learned that; or None.
    """

    # A dict here is replaced and never changed, so that a copy can share it.
    columns: dict[str, list[str]] = field(default_factory=dict)
    categories: dict[str, list[str]] = field(default_factory=dict)
    classes: dict[str, list[str]] = field(default_factory=dict)
    preparation: Preparation | None = None
    target: TargetInfo | None = None

    def __bool__(self) -> bool:
        return bool(self.columns or self.categories or self.classes or self.preparation or self.target)

    def __repr__(self) -> str:
        return tables.as_text(self._rows(), left=3)

    def _repr_html_(self) -> str:
        return tables.as_html(self._rows(), left=3)

    def __reduce__(self) -> tuple[Any, ...]:
        return Preprocessor.parse, (self.as_json(),)  # A preparation may hold what cannot be pickled.

    @classmethod
    def of(cls, model: ModelProto) -> "Preprocessor":
        """Reads what `write_into` wrote, or else what the file's publisher did."""
        stored = {entry.key: entry.value for entry in model.metadata_props}
        record = cls.parse({name: stored[key] for key, name in _METADATA_KEYS.items() if key in stored})
        stored = {key.lower(): text for key, text in stored.items()}
        if not record.classes and "names" in stored:
            record.classes = _listed_classes(stored["names"], model)
        inputs = inputs_of(model.graph)
        pictures = stored.get("task") == "classify" or not stored.keys().isdisjoint(_IMAGE_KEYS)
        if record.preparation is None and pictures and len(inputs) == 1:
            from ortlab.data.image.publishers import from_metadata

            record.preparation = from_metadata(stored, Port.of(inputs[0]))
        return record

    @classmethod
    def parse(cls, stored: Mapping[str, str]) -> "Preprocessor":
        """Reads what `as_json` gave."""
        record = cls()
        for name in _NAME_TABLES:
            setattr(record, name, _parse_names(name, stored.get(name, "{}")))
        if "preparation" in stored:
            record.preparation = _parse_preparation(stored["preparation"])
        if "target" in stored:
            record.target = _parse_target(stored["target"])
        return record

    def as_json(self) -> dict[str, str]:
        """The JSON text of each part that is not empty."""
        parts = {name: getattr(self, name) for name in _NAME_TABLES}
        if self.preparation is not None:
            parts["preparation"] = {"kind": self.preparation.kind, "config": self.preparation.get_config()}
        if self.target is not None:
            parts["target"] = asdict(self.target)
        return {name: json.dumps(part) for name, part in parts.items() if part}

    def write_into(self, model: ModelProto) -> ModelProto:
        """Puts the record into the metadata of `model`, and returns it."""
        for at in reversed(range(len(model.metadata_props))):
            if model.metadata_props[at].key in _METADATA_KEYS:
                del model.metadata_props[at]
        for name, text in self.as_json().items():
            model.metadata_props.add(key=f"ortlab.{name}", value=text)
        return model

    def copy(self) -> "Preprocessor":
        return Preprocessor(self.columns, self.categories, self.classes, self.preparation, self.target)

    def restore(self, other: "Preprocessor") -> None:
        """Becomes equal to `other`, in place, since encoders hold this object."""
        vars(self).update(vars(other))

    @contextlib.contextmanager
    def kept_if_valid(self) -> Iterator[None]:
        """Data that is refused, or whose check is interrupted, leaves nothing in the record."""
        before = self.copy()
        try:
            yield
        except BaseException:
            self.restore(before)
            raise

    def forget_outputs(self, inputs: Collection[str]) -> None:
        """After a new head, the old names of classes and of target columns mean nothing."""
        self.columns = {port: names for port, names in self.columns.items() if port in inputs}
        self.classes, self.target = {}, None

    def _rows(self) -> list[tuple[str, ...]]:
        kind = self.preparation.kind if self.preparation else "arrays"
        rows: list[tuple[str, ...]] = (
            [("Column", "Kind", "Preparation")] if kind == "table" else [("Setting", "Value"), ("data", kind)]
        )
        if self.preparation is not None:
            rows += self.preparation.describe()
        if self.target is not None:
            rows.append(("target", self.target.kind, listing(self.target.columns or self.target.values)))
        for part in _NAME_TABLES:
            for key, names in getattr(self, part).items():
                rows.append((f"{part} of '{key}'", listing(names)))
        return [row if len(row) == 3 else (row[0], "", row[1]) for row in rows]


def _parse_names(key: str, text: str) -> dict[str, list[str]]:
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


def _listed_classes(text: str, model: ModelProto) -> dict[str, list[str]]:
    """Ultralytics writes `{0: 'cat', 1: 'dog'}`. Other text under the same key is not ours to judge."""
    try:
        listed = ast.literal_eval(text) if len(text) <= _MOST_NAMES_TEXT else None
        if isinstance(listed, dict):
            by_number = {int(number): name for number, name in listed.items()}
            listed = [by_number[number] for number in range(len(listed))]
    except (ValueError, TypeError, KeyError, SyntaxError, OverflowError, MemoryError, RecursionError):
        return {}
    if not isinstance(listed, list) or not listed or not all(isinstance(name, str | int) for name in listed):
        return {}
    for port in map(Port.of, model.graph.output):  # A classifier's has a score for each name.
        width = port.shape[1] if port.shape and len(port.shape) > 1 else None
        if width == len(listed) or (len(port.shape or ()) == 2 and not isinstance(width, int)):
            return {port.name: list(map(str, listed))}
    return {}


def _parse_target(text: str) -> TargetInfo:
    try:
        stored = json.loads(text)
        columns, spread = tuple(map(str, stored["columns"])), tuple(map(float, stored["spread"]))
        if stored["kind"] in ("classes", "labels", "numbers") and all(
            0 <= each < math.inf for each in spread
        ):
            return TargetInfo(
                stored["kind"], columns, spread, tuple(sorted(map(int, stored.get("values", ()))))
            )
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError):
        pass
    raise ModelError("The model's metadata 'ortlab.target' is damaged.")


def _parse_preparation(text: str) -> Preparation:
    try:
        stored = json.loads(text)
        if (kind := stored["kind"]) not in _MODULES:
            raise ValueError(f"this version of ortlab knows no data of the kind {kind!r:.40}")
        importlib.import_module(_MODULES[kind])
        (defined,) = (each for each in Preparation.__subclasses__() if each.kind == kind)
        return defined.from_config(stored["config"])
    except (Error, ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise ModelError(f"The model's metadata 'ortlab.preparation' cannot be read: {error}") from error
