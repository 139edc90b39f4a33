"""Reads a table for a model: by the model's record if it has one, and otherwise deciding that record."""

import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from ortlab.base.arrays import Array
from ortlab.base.errors import DataError, listing
from ortlab.data import matching
from ortlab.data.matching import Interface
from ortlab.data.preprocessor import Preprocessor, TargetInfo
from ortlab.data.splitting import Split, split_rows
from ortlab.data.table import Table, TablePreparation, cells, targets
from ortlab.data.table.columns import Number
from ortlab.data.table.inputs import match_columns
from ortlab.data.table.targets import Target
from ortlab.finetuning import scaling
from ortlab.model.state import ModelState
from ortlab.model.tensor import Tensor
from ortlab.reading import table_units

# Given the table, the names of the columns that may be used and the rows for training, it returns the names
# that it uses, and a function from rows to their inputs.
InputReader = Callable[[Table, list[str], Array], tuple[list[str], Callable[[Array], Any]]]
_DECIDED = ("columns", "categories", "classes", "target")


class _Draft:
    """What `read_data` decided for a model that has not learned since. Other data may still replace it."""

    def __init__(self, model: ModelState) -> None:
        self.before, self.after, self.is_open = model.preprocessor.copy(), model.preprocessor.copy(), True
        self.was_new = not (self.before.target or self.before.columns or scaling.is_scaled(model.contents))
        model.watch(self)

    def before_change(self, tensors: Collection[Tensor]) -> None:
        self.is_open = False

    def withdraw(self, record: Preprocessor) -> None:
        """What was set by other means since, such as by a new head, stays."""
        for part in _DECIDED:
            if getattr(record, part) == getattr(self.after, part):
                setattr(record, part, getattr(self.before, part))


_DRAFTS = weakref.WeakKeyDictionary[ModelState, _Draft]()


def interface_of(model: ModelState) -> Interface:
    model.diagnose()  # It finds the shapes.
    return Interface.of(model.contents.without_weights.graph, model.contents.types, model.preprocessor)


def read_as_it_is(
    table: Table, target: Any, columns: Sequence[str] | None, holdout: float, seed: int
) -> tuple[Split, Split | None]:
    """With no model, the inputs are a frame, and several targets are one too."""
    table, found, names = _apart(table, targets.target_columns(table, target, None), columns)
    values = found.values.astype(np.int64) if found.values.dtype.kind == "i" else found.values
    rows = split_rows(values, holdout, seed, by_class=targets.kind_of(values) == "classes")
    frame = table.to_frame(names)
    return _splits(rows, lambda part: _frame_rows(frame, part), found, values, names, named=True)


def read_for(
    model: ModelState,
    table: Table,
    target: Any,
    columns: Sequence[str] | None,
    holdout: float,
    seed: int,
    scale: bool | None,
    reader: InputReader | None = None,
) -> tuple[Split, Split | None]:
    """`reader` takes the place of the table's numbers, for a model of texts or of pictures."""
    record, draft = model.preprocessor, _DRAFTS.get(model)
    with record.kept_if_valid():
        draft = draft if draft and draft.is_open else None
        if draft and not _is_same_job(table, target, columns, record):
            draft.withdraw(record)
        is_first = record.target is None and not record.columns
        draft = draft or _Draft(model)
        interface = interface_of(model)
        several = record.target is not None and record.target.kind == "labels"
        wanted = targets.target_columns(table, target, interface)
        table, found, names = _apart(table, wanted, columns, interface.classes if several else ())
        labels = matching.as_labels(found.values, interface)
        rows = split_rows(
            labels, holdout, seed, by_class=not record.target or record.target.kind != "numbers"
        )
        decided = _decided_target(found, labels[rows[0]], interface)
        if reader is not None:
            names, take = reader(table, names, rows[0])
            if is_first or scale is not None:
                decided = table_units.decide(model, None, rows[0], labels, decided, scale, draft.was_new)
        elif isinstance(record.preparation, TablePreparation):
            names, take = _by_record(table, record.preparation)
        else:
            matched = match_columns(table, names, interface, columns is not None, rows[0])
            names, take = [name for each in matched.names.values() for name in each], matched.take
            record.categories = record.categories | matched.categories
            if len(interface.inputs) == 1 and len(names) > 1 and not record.columns:
                record.columns = matched.names
            known = record.columns.get(interface.inputs[0].name, [])
            if list(map(table.lookup, known)) == names:  # `fit` compares these names letter by letter.
                names = list(known)
            if is_first or scale is not None:
                decided = table_units.decide(model, matched, rows[0], labels, decided, scale, draft.was_new)
        _record_target(record, decided, found, labels[rows[0]], interface)
        draft.after, _DRAFTS[model] = record.copy(), draft
    return _splits(rows, lambda part: _only(take(part)), found, labels, names, named=False)


def _is_same_job(table: Table, target: Any, columns: Sequence[str] | None, record: Preprocessor) -> bool:
    """Whether this table is one more, such as a test set, of the kind that the record was decided on."""
    known = next(iter(record.columns.values()), [])
    if record.target is None or not all(map(table.lookup, known)):
        return False
    if not all(map(table.lookup, record.target.columns)):
        return bool(known)  # Only its target has another name.
    own = [table.find(name) for name in record.target.columns]
    if target is not None and targets.target_columns(table, target, None) != own:
        return False
    if columns is not None and known and _found(table, columns) != _found(table, known):
        return False
    classes = next(iter(record.classes.values()), [])
    if record.target.kind != "classes" or not classes or len(own) != 1 or table.holds_vectors(own[0]):
        return True
    present = map(cells.text_of, set(table.columns[own[0]].tolist()))
    return all(name in classes or cells.is_gap(name) for name in present)


def _found(table: Table, names: Sequence[Any]) -> list[str]:
    return [table.find(name) for name in ([names] if isinstance(names, str) else names)]


def _apart(
    table: Table, wanted: list[str], columns: Sequence[str] | None, labels: Sequence[str] = ()
) -> tuple[Table, Target, list[str]]:
    """The rows that have a target, that target, and the names of the columns that may be inputs."""
    names = (
        [name for name in table.columns if name not in wanted] if columns is None else _found(table, columns)
    )
    if both := set(names) & set(wanted):
        raise DataError(f"The column {listing(both)} is both an input and the target.")
    if not names:
        raise DataError(
            f"{table.source} has no column besides the target, {listing(wanted)}. Its cells must be "
            "separated by commas, semicolons, tabs, bars or spaces."
        )
    table = targets.with_target(table, wanted, labels)
    return table, targets.read_target(table, wanted, labels), names


def _by_record(table: Table, preparation: TablePreparation) -> tuple[list[str], Callable[[Array], Any]]:
    names = preparation.names_in(table)
    pairs = list(zip(preparation.columns, names, strict=True))
    for column, name in pairs:  # Here a message can still give the line.
        if not isinstance(column, Number) or not table.is_numeric(name):
            column.read(table, name)
    frame = table.to_frame(names, as_text=[name for column, name in pairs if not isinstance(column, Number)])
    return names, lambda rows: _frame_rows(frame, rows)


def _decided_target(found: Target, labels: Array, model: Interface) -> TargetInfo | None:
    """None if the target does not fit the model's head as it is."""
    if model.record.target is not None:
        return model.record.target
    if labels.ndim > 1:
        kind = targets.kind_of(labels) if labels.shape[1:] == (model.width,) else None
    elif labels.dtype.kind != "f":
        kind = "classes"
    else:
        kind = None if model.width != 1 else "classes" if set(np.unique(labels)) == {0, 1} else "numbers"
    return TargetInfo(kind, tuple(found.columns)) if kind else None


def _record_target(
    record: Preprocessor, decided: TargetInfo | None, found: Target, labels: Array, model: Interface
) -> None:
    record.target = decided
    if decided is None or decided.kind == "numbers" or record.classes or model.names_its_classes:
        return
    if labels.ndim > 1 or labels.dtype == object:
        names = found.names if labels.ndim > 1 else targets.class_names(labels, found.names)
        if len(names) == max(model.width or 0, 2) and model.width:
            record.classes = {model.output: names}


def _frame_rows(frame: Any, rows: Array) -> Any:
    """The index keeps each row's place in the table."""
    return frame if len(rows) == len(frame) else frame.take(rows)


def _only(inputs: Any) -> Any:
    return next(iter(inputs.values())) if isinstance(inputs, dict) and len(inputs) == 1 else inputs


def _splits(
    rows: tuple[Array, Array],
    take: Callable[[Array], Any],
    found: Target,
    labels: Array,
    names: list[str],
    named: bool,
) -> tuple[Split, Split | None]:
    """A stated order of classes goes along with the target. With `named`, so do the names of several."""

    def split(part: Array) -> Split:
        target: Any = labels[part]
        if found.names and (named or labels.dtype == object):
            import pandas

            if labels.ndim > 1:
                target = pandas.DataFrame(target, part, found.names)
            else:
                target = pandas.Categorical(target, found.names)
        made = Split((take(part), target))
        made.columns, made.target = names, found.columns if len(found.columns) > 1 else found.columns[0]
        return made

    return split(rows[0]), split(rows[1]) if len(rows[1]) else None
