"""Writes a new ONNX network that takes a table's raw columns."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, helper, numpy_helper

from ortlab.base.arrays import Array
from ortlab.base.errors import DataError, UsageError, listing, warn
from ortlab.data import frames
from ortlab.data.preprocessor import Preprocessor, TargetInfo
from ortlab.data.table import targets
from ortlab.data.table.columns import KINDS, Column, spread_of
from ortlab.data.table.nodes import Nodes
from ortlab.data.table.preparation import TablePreparation
from ortlab.data.table.sources import table_of, target_table
from ortlab.data.table.table import Table, are_whole
from ortlab.data.table.targets import Target

SCORES, VALUES = "logits", "prediction"

MOST_CLASSES = 10_000
_DROPOUT = 0.2  # Without it, a table of a few hundred rows soon does worse than a linear model.


def network_for(train: Any, hidden: Sequence[int], seed: int, kinds: Mapping[str, str]) -> ModelProto:
    """A network for a pair `(frame, target)`, with the record of its columns in its metadata."""
    if not isinstance(train, tuple) or len(train) != 2 or not frames.is_frame(train[0]):
        found = type(train[0] if isinstance(train, tuple) and train else train).__name__
        raise UsageError(
            f"from_table takes a pair (frame, target), not {found}. For a file, pass the first result of "
            "ortlab.read_data(path, target=...), with no model."
        )
    table, given = table_of(train[0]), target_table(train[1], getattr(train, "target", None))
    if given.rows != table.rows:
        raise DataError(f"The frame has {table.rows} rows, and the target has {given.rows}.")
    if both := [name for name in given.columns if name in table.columns and given.named]:
        raise DataError(f"The frame still holds the target {listing(both)}. Drop it from the inputs.")
    named = getattr(train, "target", None)
    sources = (named,) if isinstance(named, str) else tuple(given.columns)
    asked = next((kinds[name] for name in kinds if name in sources), None)
    chosen = {table.find(name): kind for name, kind in kinds.items() if name not in sources}
    target = _checked_target(given)
    kind = _target_kind(target, sources[0], asked)
    record = Preprocessor(target=TargetInfo(kind, sources))
    record.preparation = preparation = TablePreparation.learn(table, chosen, taken=(SCORES, VALUES))
    values = target.values.reshape(table.rows, -1)
    if kind == "numbers":
        spreads = [spread_of(each) for each in values.T.astype(np.float64)]
        units, width = (values.mean(0, np.float64), np.array(spreads)), len(spreads)
        record.target = TargetInfo(kind, sources, tuple(spreads))
        record.columns = {VALUES: target.names} if len(spreads) > 1 and given.named else {}
    else:
        names = target.names if target.values.ndim > 1 else targets.class_names(target.values, target.names)
        _check_classes(names, table.rows, sources[0])
        record.classes, units, width = {SCORES: names}, None, len(names)
        record.columns = {SCORES: names} if target.values.ndim > 1 and given.named else {}
    return record.write_into(_network(preparation.columns, hidden, width, seed, units))


def _checked_target(given: Table) -> Target:
    """A pair's rows cannot be left out here, since `fit` gets the same pair."""
    names = list(given.columns)
    if len(names) > 1 or given.columns[names[0]].dtype != object or given.holds_vectors(names[0]):
        return targets.read_target(given, names)
    return Target(names, given.texts(names[0]), given.categories.get(names[0], []))


def _target_kind(target: Target, name: str, asked: str | None) -> str:
    values = target.values
    if asked not in (None, "number", "category"):
        raise UsageError(f"The target '{name}' is a 'number' or a 'category', not {asked!r:.40}.")
    if asked == "number" and values.dtype == object:
        raise DataError(f"The target '{name}' holds text, such as {values[0]!r:.40}, and no numbers.")
    if asked == "category" and values.dtype != object and not are_whole(values):
        raise DataError(f"The target '{name}' holds fractions, which cannot be classes. Make them text.")
    if asked == "number" or (asked and values.ndim == 1):
        return "numbers" if asked == "number" else "classes"
    kind = targets.kind_of(values)
    if values.ndim == 1 and values.dtype.kind in "iuf" and are_whole(values):
        distinct, counts = np.unique(values, return_counts=True)
        sure = len(distinct) <= 2 or (kind == "classes" and targets.are_numbered_classes(distinct, counts))
        if not sure and (kind == "classes" or len(distinct) <= min(30, len(values) / 4)):
            taken, other = ("classes", "number") if kind == "classes" else ("a quantity", "category")
            warn(
                f"The target '{name}' has {len(distinct)} whole values from {distinct[0]:g} to "
                f"{distinct[-1]:g}, and is taken for {taken}. Otherwise give kinds={{{name!r}: {other!r}}}."
            )
    return kind


def _check_classes(names: list[str], rows: int, target: str) -> None:
    if len(names) < 2:
        raise DataError(
            f"The target '{target}' is {listing(names)} in every row, so there is nothing to learn."
        )
    if len(names) > MOST_CLASSES or len(names) > max(20, 0.8 * rows):
        raise DataError(
            f"The target '{target}' has {len(names):,} classes in {rows:,} rows, such as "
            f"{listing(names, 3)}. It looks like an id or free text. Choose another column."
        )


def _network(
    columns: Sequence[Column],
    hidden: Sequence[int],
    width: int,
    seed: int,
    units: tuple[Array, Array] | None,
) -> ModelProto:
    """`units` are the target's mean and deviation, for a network that predicts numbers."""
    g, random, weights = Nodes(), np.random.default_rng(seed), []
    groups = {kind: [each for each in columns if type(each) is kind] for kind in KINDS.values()}
    features = [made for kind, group in groups.items() if group for made in kind.features(g, group)]
    g.scope = "columns"
    value = g.add("Concat", *(name for name, _ in features), axis=1)
    widths = [sum(size for _, size in features), *hidden, width]
    for number, (before, after) in enumerate(itertools.pairwise(widths), 1):
        is_head = number == len(widths) - 1
        g.scope, bound = "head" if is_head else f"hidden{number}", before**-0.5  # As torch draws them.
        drawn = {
            "weight": random.uniform(-bound, bound, (after, before)),
            "bias": np.zeros(after) if is_head else random.uniform(-bound, bound, after),
        }
        weights += [
            numpy_helper.from_array(array.astype(np.float32), f"{g.scope}.{role}")
            for role, array in drawn.items()
        ]
        value = g.add("Gemm", value, f"{g.scope}.weight", f"{g.scope}.bias", transB=1)
        if not is_head:
            value = g.add("Dropout", g.add("Relu", value), g.constant(_DROPOUT), g.constant(True))
    if units is not None:
        g.scope = "output"
        g.add("Add", g.add("Mul", value, g.constant(units[1], "std")), g.constant(units[0], "mean"))
    g.nodes[-1].output[0] = output = SCORES if units is None else VALUES
    graph = helper.make_graph(
        g.nodes,
        "table",
        [helper.make_tensor_value_info(each.input, each.dtype, ["batch", 1]) for each in columns],
        [helper.make_tensor_value_info(output, g.FLOAT, ["batch", width])],
        weights,
    )
    opsets = [helper.make_opsetid("", 20)]
    if any(node.domain for node in g.nodes):
        opsets.append(helper.make_opsetid("ai.onnx.ml", 2))
    return helper.make_model(graph, opset_imports=opsets, ir_version=9, producer_name="ortlab")
