"""A model's layers and what they cost."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from onnx import TensorProto

from ortlab.analysis.items import Item
from ortlab.base import gc_pause, tables
from ortlab.base.errors import whole_number
from ortlab.data.encoder import Encoder, Feeds
from ortlab.data.roles import Roles
from ortlab.graph.signature import Port, inputs_of, shape_text
from ortlab.model.graph_info import Measured, Shapes
from ortlab.model.quantized import quantized_tensors
from ortlab.model.tensor import Tensor

if TYPE_CHECKING:
    from pandas import DataFrame

    from ortlab.model.state import ModelState

_MOST_ROWS = 32
_MOST_NODES_COSTED = 4000
# What stands in for a free size, when there is no example.
_IMAGE_SIDE, _LENGTH = 224, 128


class Row(NamedTuple):
    """One module in a `Summary`. None stands for what is unknown.

    Attributes:
        module: Its path, such as `encoder.layer.0`.
        depth: How many modules it lies in.
        kind: Its operator, or how many nodes it holds.
        output_shape: The shape of what it computes.
        parameters: How many weights it has. One that several modules share counts at the first.
        trainable: How many of those learn.
        multiply_adds: The work of its matrix products, convolutions and recurrent layers.
    """

    module: str
    depth: int
    kind: str
    output_shape: tuple[int, ...] | None
    parameters: int
    trainable: int
    multiply_adds: int | None


class Summary:
    """A model's modules, and what they cost. Made by `model.summary`, and shows as a table.

    Attributes:
        rows: A `Row` for each module.
        shapes: The shapes of the inputs that the figures are for.
        parameters: The number of weights. A tied weight counts once.
        trainable: How many of them learn.
        frozen: How many do not, quantized ones included.
        multiply_adds: The work of one forward pass, or None if a size is unknown.
        memory: The bytes that training with AdamW needs, by purpose. `activations` is what the backward pass
            reads, without working space.
    """

    @gc_pause.paused()
    def __init__(self, model: ModelState, inputs: Any, depth: int | None, with_costs: bool = True) -> None:
        self._with_costs = with_costs
        info, trainable = model.graph_info(), model.trainable
        outline, tensors = info.outline, info.contents.tensors
        feeds = None if inputs is None else _example(model, inputs)
        self.shapes = _usual_shapes(model) if feeds is None else _shapes_of(feeds)
        sizes = {tensor.name: tensor.size for tensor in info.weights}
        self.parameters = sum(sizes.values())
        self.trainable = sum(size for name, size in sizes.items() if name in trainable)
        self.frozen = self.parameters - self.trainable
        quantized = quantized_tensors(info.contents)
        self._integers = sum(tensor.size for tensor in quantized)
        self.memory = {
            "weights": 4 * sum(tensor.size for tensor in tensors) + _stored_bytes(model, quantized),
            "first weights": 4 * self.trainable,
            "gradients": 4 * self.trainable,
            "optimizer": 8 * self.trainable,
            "activations": info.kept_bytes(self.shapes, trainable, feeds) if with_costs else None,
        }
        measured = info.measure(self.shapes, feeds) if with_costs else Measured({}, {}, "")
        first_use = {name: leaf for leaf in reversed(list(outline.root.leaves())) for name in leaf.weights}

        def counted(names: Container[str]) -> dict[Item, float]:
            def own(item: Item) -> int | None:
                first = (name for name in item.weights if first_use[name] is item and name in names)
                return None if item.children else sum(sizes[name] for name in first)

            return outline.totals(own)

        def work(item: Item) -> float | None:
            if (
                item.node is None
                or (own := measured.multiply_adds.get(item.name, 0 if measured.shapes else None)) == 0
            ):
                return None
            return float("nan") if own is None else own

        counts, learning = counted(sizes), counted(trainable)
        works = {item: None if total != total else int(total) for item, total in outline.totals(work).items()}
        self.multiply_adds = works.get(outline.root, 0)
        opened = set(outline.levels(_MOST_ROWS, count_open=True))
        most = None if depth is None else whole_number("depth", depth)

        def visit(scope: Item, level: int) -> Iterator[tuple[Item, int]]:
            for item in scope.children:
                if not item.is_port:
                    yield item, level
                    if item in opened if most is None else level + 1 < most:
                        yield from visit(item, level + 1)

        shape_of = measured.shapes.get if with_costs else lambda name: info.proved_shape(name, self.shapes)
        self.rows, self._titles = list[Row](), list[str]()
        for item, level in visit(outline.root, 0):
            made = item.outputs[:1] or [link.value for link in item.crossing(inwards=False)[-1:]]
            shape = shape_of(made[0]) if made else None
            kind = item.op or (tables.counted(item.nodes, "node") if item.children else item.role)
            numbers = int(counts[item]), int(learning[item]), works.get(item, 0)
            self.rows.append(
                Row(
                    (item.paths or [item.name])[0],
                    level,
                    kind,
                    None if shape is None else tuple(shape),
                    *numbers,
                )
            )
            self._titles.append("  " * level + item.title)
        self._doubt = ""
        if self.multiply_adds is None or any(row.output_shape is None for row in self.rows):
            self._doubt = (
                f'A "?" could not be worked out. {measured.failure}'
                if measured.failure
                else 'A "?" depends on the data. Pass real inputs to summary.'
                if feeds is None
                else 'A "?" is no tensor, or lies inside a branch or a loop.'
            )

    def to_frame(self) -> DataFrame:
        """Make a table of `rows`. It needs pandas.

        Returns:
            A DataFrame. Its rows of depth 0 add up to the whole model.

        Example:
            >>> frame = ortlab.toys.mlp([2, 4, 2]).summary().to_frame()
            >>> int(frame[frame.depth == 0].parameters.sum())
            22
        """
        return tables.as_frame(self.rows, Row._fields)

    def _table(self, count_text: Callable[[int], str]) -> list[list[str]]:
        rows = [["Module", "Kind", "Output", "Weights", "Trainable", "Multiply-adds"]]
        for title, row in zip(self._titles, self.rows, strict=True):
            shape = "?" if row.output_shape is None else shape_text(row.output_shape)
            counts = [count_text(row.parameters), count_text(row.trainable)] if row.parameters else ["", ""]
            rows.append(
                [title, row.kind, shape, *counts, _work(row.multiply_adds) if row.multiply_adds != 0 else ""]
            )
        return rows if self._with_costs else [row[:-1] for row in rows]

    def _notes(self) -> list[str]:
        fixed = sum(size or 0 for name, size in self.memory.items() if name != "activations")
        kept, given = (
            self.memory["activations"],
            [f"{name} {shape_text(shape)}" for name, shape in self.shapes.items()],
        )
        integers = f" {self._integers:,} are stored as integers." if self._integers else ""
        counts = (
            f"{self.parameters:,} weights: {self.trainable:,} trainable, {self.frozen:,} frozen.{integers}"
        )
        inputs = ", ".join([*given[:3], "…"] if given[3:] else given) or "no input"
        if not self._with_costs:
            return [counts, f"For {inputs}. model.summary() also counts multiply-adds and memory."]
        return [
            counts,
            f"For {inputs}: {_work(self.multiply_adds)} multiply-adds.",
            f"Training with AdamW needs {tables.bytes_text(fixed)}, and "
            f"{'an unknown amount' if kept is None else tables.bytes_text(kept)} more for a batch of this "
            "size.",
            *filter(None, [self._doubt]),
        ]

    def __repr__(self) -> str:
        return "\n".join(
            [
                tables.as_text(self._table("{:,}".format), left=3),
                "",
                *(tables.shown(note, 400) for note in self._notes()),
            ]
        )

    def _repr_html_(self) -> str:
        header, *rows = self._table(tables.count_text)  # Rounded, to fit a narrow page.
        merged = [[name if name.strip() == kind else f"{name} ({kind})", *rest] for name, kind, *rest in rows]
        return tables.as_html([[header[0], *header[2:]], *merged], 2, self._notes())


def at_a_glance(model: ModelState) -> Summary:
    """What a model shows as. The costs of a very large graph would take longer than loading it did."""
    return Summary(model, None, None, with_costs=len(model.contents.uses.nodes) <= _MOST_NODES_COSTED)


def _work(count: int | None) -> str:
    return "?" if count is None else tables.count_text(count)


def _stored_bytes(model: ModelState, quantized: Iterable[Tensor]) -> int:
    names = {tensor.initializer for tensor in quantized}
    stored = (t for t in model.contents.without_weights.graph.initializer if t.name in names)
    return sum(
        math.prod(t.dims) // (2 if t.data_type in (TensorProto.INT4, TensorProto.UINT4) else 1)
        for t in stored
    )


def _ports(model: ModelState) -> list[Port]:
    return [Port.of(entry) for entry in inputs_of(model.contents.without_weights.graph)]


def _example(model: ModelState, inputs: Any) -> Feeds:
    free = [port._replace(shape=(None, *port.shape[1:])) if port.shape else port for port in _ports(model)]
    roles = Roles.of(model.contents.uses, model.inputs)
    return Encoder(free, None, preprocessor=model.preprocessor, roles=roles).clean(inputs)


def _shapes_of(feeds: Feeds) -> Shapes:
    return {name: array.shape for name, array in feeds.items() if hasattr(array, "shape")}


def _usual_shapes(model: ModelState) -> Shapes:
    """One sample, with usual sizes for what the file leaves free."""
    return {
        port.name: tuple(
            size if isinstance(size, int) else 1 if axis == 0 else _IMAGE_SIDE if _is_image(port) else _LENGTH
            for axis, size in enumerate(port.shape)
        )
        for port in _ports(model)
        if port.shape is not None
    }


def _is_image(port: Port) -> bool:
    return port.shape is not None and len(port.shape) == 4 and bool({1, 3} & {port.shape[1], port.shape[3]})
