"""Looks inside a run of the user's own graph."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

from onnx import GraphProto, ModelProto, ValueInfoProto, helper

from ortlab.analysis.quantization import Quantization
from ortlab.base import tables
from ortlab.base.errors import UnknownNameError, UsageError, suggestion, whole_number
from ortlab.data.encoder import Feeds
from ortlab.graph import editing, modes, walking
from ortlab.inference.forward import encoder_for
from ortlab.model import runnable, trials
from ortlab.runtime.profiling import Timed

if TYPE_CHECKING:
    from pandas import DataFrame

    from ortlab.model.state import ModelState


def _feeds(model: ModelState, inputs: Any) -> Feeds:
    return encoder_for(model).clean(inputs)


def intermediates(model: ModelState, inputs: Any, names: tuple[str, ...]) -> dict[str, Any]:
    wanted = {key: tensor for name in names or ["*"] for key, tensor in _tensors(model, name).items()}
    feeds, skeleton = _feeds(model, inputs), modes.for_inference(model.runnable().skeleton)
    graph = skeleton.graph
    wanted |= _decoded(model, graph, {key: tensor for key, tensor in wanted.items() if key != tensor})
    made = {name for node in graph.node for name in node.output}
    # BatchNorm has extra outputs only in training.
    outputs = dict.fromkeys(tensor for tensor in wanted.values() if tensor in made)
    needed = editing.needed_for(graph, outputs)
    editing.replace(graph.node, [node for node in graph.node if not needed.isdisjoint(node.output)])
    editing.replace(graph.output, [ValueInfoProto(name=name) for name in outputs])
    with model.lock:
        results = runnable.inference_graph(skeleton, model.contents).run(feeds) if outputs else {}
    results |= {name: feeds[name].copy() for name in wanted.values() if name in feeds}
    return {key: results[tensor] for key, tensor in wanted.items() if tensor in results}


def _decoded(model: ModelState, graph: GraphProto, wanted: Mapping[str, str]) -> dict[str, str]:
    """Adds nodes that give real numbers for each module whose output is the codes of a quantized graph."""
    source, found = Quantization(model.contents.without_weights, model.contents.uses), dict[str, str]()
    for key, tensor in wanted.items():
        if key in model.graph_info().outline.modules and (units := source.units(tensor)):
            found[key] = f"ortlab~decoded{len(found)}"
            graph.node.append(helper.make_node("DequantizeLinear", [tensor, *units], [found[key]]))
    return found


def _tensors(model: ModelState, name: str) -> dict[str, str]:
    """The tensors that a name or a glob stands for, each by the name that found it."""
    if not isinstance(name, str):
        raise UsageError(f"A name is a string, not {name!r:.60}. Unpack a list with *.")
    graph, outline = model.contents.without_weights.graph, model.graph_info().outline
    made = {tensor: tensor for node in graph.node for tensor in node.output if tensor} | {
        n: n for n in model.inputs
    }
    nodes = {walking.label(node): node.output[0] for node in graph.node if node.output}
    if name in made or name in nodes:
        return {name: made.get(name) or nodes[name]}
    flowing = [tensor for item in outline.items for tensor in item.outputs if tensor in made]
    scopes = {
        own: item
        for item in outline.items[1:]
        for own in ([*item.paths, item.name] if item.children else item.paths)
    }
    if name in outline.modules:  # The module's path as the file's node names spell it.
        scopes[name] = outline.modules[name]
    matched = [name] if name in scopes else [own for own in scopes if name != "*" and fnmatchcase(own, name)]
    found: dict[str, str] = {}
    for own in matched:
        leaving = scopes[own].outputs[:1] or [link.value for link in scopes[own].crossing(inwards=False)[-1:]]
        if leaving and leaving[0] in made:
            found[own] = leaving[0]
    found = found or {tensor: tensor for tensor in flowing if fnmatchcase(tensor, name)}
    if not found:
        if name in outline.aliases:
            hint = "What is made inside a body or a function cannot be read."
        else:
            hint = suggestion(name, [*scopes, *flowing[:5000]])
        raise UnknownNameError(f"The graph has no tensor, node or module that matches {name!r}. {hint}")
    return found


class Profile(Mapping[str, float]):
    """A read-only dict of each node's median milliseconds, slowest first. It shows as a table.

    Made by `model.profile` and `session.profile`. `GraphView` takes it as an overlay.

    Attributes:
        made_up: Whether the inputs were made up. Real ones may take another time.
        on_cpu: For a session on a GPU, the nodes that fell back to the CPU, each with the operators that ran
            there. Arithmetic on sizes and labels does not count.
    """

    def __init__(
        self, model: ModelState, timed: list[Timed], made_up: bool = False, on_gpu: bool = False
    ) -> None:
        self.made_up = made_up
        self._ops = {walking.label(node): node.op_type for node in model.contents.without_weights.graph.node}
        self._phases: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        self.on_cpu: dict[str, list[str]] = {}
        for name, phase, milliseconds, on_host in timed:
            if on_gpu and on_host and on_host not in self.on_cpu.setdefault(name, []):
                self.on_cpu[name].append(on_host)
            self._phases[name]["backward" if phase == "backward" else "forward"] += milliseconds
        totals = {name: sum(parts.values()) for name, parts in self._phases.items()}
        self._totals = dict(sorted(totals.items(), key=lambda pair: -pair[1]))

    def __getitem__(self, name: str) -> float:
        return self._totals[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._totals)

    def __len__(self) -> int:
        return len(self._totals)

    def of_phase(self, phase: str) -> dict[str, float]:
        """Pick out the times of one pass.

        Args:
            phase: "forward" or "backward".

        Returns:
            Milliseconds by node.

        Example:
            >>> profile = ortlab.Session(ortlab.toys.mlp([2, 2])).profile([[0, 1]], [1])
            >>> "/head/Gemm" in profile.of_phase("forward")
            True
        """
        return {name: parts[phase] for name, parts in self._phases.items() if parts.get(phase)}

    def to_frame(self) -> DataFrame:
        """Make a table of all nodes. It needs pandas.

        Returns:
            A DataFrame with a row for each node, slowest first.

        Example:
            >>> list(ortlab.toys.mlp([2, 4, 2]).profile().to_frame().columns)
            ['node', 'operator', 'forward_ms', 'backward_ms', 'total_ms']
        """
        return tables.as_frame(self._rows(), ["node", "operator", "forward_ms", "backward_ms", "total_ms"])

    def _rows(self) -> list[tuple[str, str, float, float, float]]:
        return [
            (
                name,
                self._ops.get(name, ""),
                self._phases[name]["forward"],
                self._phases[name]["backward"],
                total,
            )
            for name, total in self.items()
        ]

    def _table(self) -> tuple[list[list[str]], str]:
        whole, rows = sum(self.values()), self._rows()
        table = [["Node", "Operator", "Forward ms", "Backward ms", "Share"]]
        table += [
            [name, op, f"{a:.3f}", f"{b:.3f}", f"{both / (whole or 1):.0%}"]
            for name, op, a, b, both in rows[:12]
        ]
        if not any(row[3] for row in rows):
            table = [[*row[:3], row[4]] for row in table]
        doubt = " The inputs were made up: pass real ones for true times." if self.made_up else ""
        fell_back = ", ".join(f"{name} ({'/'.join(ops)})" for name, ops in self.on_cpu.items())
        if fell_back:
            doubt += f" On the CPU: {tables.shown(fell_back)}."
        return table, f"{whole:.3g} ms in {len(self):,} nodes.{doubt}"

    def __repr__(self) -> str:
        table, note = self._table()
        return f"{tables.as_text(table, 2)}\n{note}"

    def _repr_html_(self) -> str:
        table, note = self._table()
        return tables.as_html(table, 2, [note])


def profile(model: ModelState, inputs: Any, runs: int) -> Profile:
    """It takes no lock, since a time does not depend on the weights' values."""
    runs, skeleton = whole_number("runs", runs, most=1000), model.runnable().skeleton
    if inputs is None and runnable.has_unchecked_kernels(skeleton):
        raise UsageError(
            "This graph has operators that may crash on made-up inputs. Pass real ones as inputs=."
        )
    feeds = _made_up(skeleton) if inputs is None else _feeds(model, inputs)
    graph = runnable.inference_graph(skeleton, model.contents, profiled=True)
    for _ in range(runs + 1):
        graph.run(feeds)
    return Profile(model, graph.timings(), made_up=inputs is None)


def _made_up(skeleton: ModelProto) -> Feeds:
    """Inputs to time. Lengths and scales get usual values, or a speech model would do almost no work."""
    feeds = trials.trial_inputs(skeleton)
    steps = max((array.shape[1] for array in feeds.values() if array.ndim > 1), default=1)
    for name, array in feeds.items():
        if array.ndim < 2 and array.dtype.kind in "iu" and re.search(r"(^|_)len(gth)?s?$", name.lower()):
            array[...] = steps
        elif array.ndim < 2 and array.dtype.kind == "f" and re.search("scale|speed", name.lower()):
            array[...] = 1
    return feeds
