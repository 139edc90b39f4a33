"""Chooses the axis of each input that holds the samples, from the signs that a file gives.

The signs are the names of dimensions, what layers take an axis for, and whether its entries mix.
"""

import json
import re
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from onnx import ModelProto

from ortlab.analysis.axis_flow import AxisFlow, Label
from ortlab.analysis.subscripts import BATCH, RECURRENT_BATCH, TIME
from ortlab.autodiff.values import Value
from ortlab.base.errors import ModelError, UsageError, suggestion, whole_number
from ortlab.graph import metadata
from ortlab.graph.signature import Dim, Port, inputs_of, shape_text

Axes = dict[str, int | None]
_KEY = "ortlab.batch_axis"
_BATCH_NAME = re.compile(r"batch(?!_?first)|^(bs|bsz|n_?samples)$", re.IGNORECASE)
_SHORT_BATCH_NAME = re.compile(r"[nb]", re.IGNORECASE)
_TIME_NAME = re.compile(r"seq|time|step|frames|len(gth)?$|^[tls]$", re.IGNORECASE)


def declare(skeleton: ModelProto, given: Any) -> None:
    """Record the user's `batch_axis` in the graph, so that it goes wherever the graph goes."""
    ports = {port.name: port for port in map(Port.of, inputs_of(skeleton.graph))}
    if not isinstance(given, Mapping):
        axis = whole_number("batch_axis", given, least=-32)
        given = {name: axis for name, port in ports.items() if port.dtype and _has(port, axis)}
        if not given:
            raise UsageError(f"batch_axis is {axis}, but no input has that axis.")
    axes: Axes = {}
    for name, axis in given.items():
        if name not in ports:
            raise UsageError(f"batch_axis names no input {name!r}. {suggestion(str(name), ports)}")
        if axis is not None:
            axis = whole_number(f"The batch_axis of '{name}'", axis, least=-32)
            if not _has(ports[name], axis):
                raise UsageError(f"The input '{name}' {shape_text(ports[name].shape)} has no axis {axis}.")
            axis += len(ports[name].shape or ()) if axis < 0 else 0
        axes[name] = axis
    metadata.write(skeleton, _KEY, json.dumps(axes))


def declared(skeleton: ModelProto) -> Axes:
    """What `declare` recorded, for the inputs that are still there."""
    ports = {port.name: port for port in map(Port.of, inputs_of(skeleton.graph))}
    try:
        axes = {
            name: axis
            for name, axis in json.loads(metadata.read(skeleton, _KEY) or "{}").items()
            if name in ports
        }
    except (ValueError, AttributeError, RecursionError) as error:
        raise ModelError(f"The metadata '{_KEY}' is not valid. Load the file with batch_axis=.") from error
    for name, axis in axes.items():
        if axis is not None and not (type(axis) is int and axis >= 0 and _has(ports[name], axis)):
            raise ModelError(f"The metadata '{_KEY}' does not fit '{name}'. Load the file with batch_axis=.")
    return axes


def _has(port: Port, axis: int) -> bool:
    return 0 <= axis < 32 if port.shape is None else -len(port.shape) <= axis < len(port.shape)


class _Sureness(IntEnum):
    FIXED_FIRST = 0
    FREE_FIRST = 1
    STRUCTURE = 2
    NAMED = 3
    DECLARED = 4


class _Axis(NamedTuple):
    """One axis of one input, with its signs."""

    number: int
    dim: Dim
    group: Label
    mixes: bool
    is_time: bool
    in_layer: bool  # A layer takes it for its batch.
    in_recurrent_layer: bool
    reaches_output: bool

    @property
    def free(self) -> bool:
        return not isinstance(self.dim, int)

    def named(self, pattern: re.Pattern[str]) -> bool:
        search = pattern.fullmatch if pattern is _SHORT_BATCH_NAME else pattern.search
        return isinstance(self.dim, str) and bool(search(self.dim))


class _Choice(NamedTuple):
    axis: _Axis
    sureness: _Sureness
    conflict: str = ""


class InputAxes(NamedTuple):
    """`conflict` says why `axes` are only a guess."""

    axes: Axes
    conflict: str


def choose(ports: Sequence[Port], flow: AxisFlow, outputs: Sequence[Value], said: Axes) -> InputAxes:
    """`flow` has followed each axis of each input, under the label (name, axis)."""
    signs = _signs(ports, flow, outputs)
    choices = {
        name: _own_choice(name, axes) if name not in said else _Choice(axes[index], _Sureness.DECLARED)
        for name, axes in signs.items()
        if axes and (index := said.get(name, 0)) is not None and index < len(axes)
    }
    found: Axes = {port.name: 0 if port.dtype and port.shape is None else None for port in ports} | said
    if not choices:
        return InputAxes(found, "")
    leader = max(choices, key=lambda name: choices[name].sureness)
    lead, conflicts = choices[leader], [choices[leader].conflict]
    for name, own in choices.items():
        if name == leader or name in said:
            found[name] = own.axis.number
            continue
        found[name], conflict = _beside(name, signs[name], own, lead.axis, signs[leader])
        conflicts.append(conflict)
    conflict = next(filter(None, conflicts), "")
    if conflict:
        example = ", ".join(f"{name!r}: ..." for name in list(choices)[:2])
        conflict = (
            f"It is not clear which axis holds the samples: {conflict}. Say which with ortlab.load(..., "
            f"batch_axis={{{example}}}), with None for an input that has no samples."
        )
    return InputAxes(found, conflict)


def _signs(ports: Sequence[Port], flow: AxisFlow, outputs: Sequence[Value]) -> dict[str, list[_Axis]]:
    mixed, time, layer, recurrent = (
        set(map(flow.root, labels))
        for labels in (flow.mixed, flow.roles[TIME], flow.roles[BATCH], flow.roles[RECURRENT_BATCH])
    )
    reaching = {label for value in outputs for label in flow.places(value)}
    tests = (mixed, time, layer | recurrent, recurrent, reaching)
    return {
        port.name: [
            _Axis(index, dim, group := flow.root((port.name, index)), *(group in each for each in tests))
            for index, dim in enumerate(port.shape or ())
        ]
        for port in ports
    }


def _own_choice(name: str, axes: list[_Axis]) -> _Choice:
    """What one input's signs say, without a look at the other inputs."""
    first = axes[0]
    if named := next((axis for axis in axes if axis.named(_BATCH_NAME)), None):
        rival = next((axis for axis in axes if axis.in_layer and not axis.mixes and axis is not named), None)
        conflict = ""
        if named.is_time and not named.in_recurrent_layer:
            conflict = f"{_about(name, named)} is what a recurrent layer takes for time"
        elif named.mixes and rival and not named.in_layer:
            conflict = f"the graph mixes {_about(name, named)}, and takes axis {rival.number} for its batch"
        return _Choice(named, _Sureness.NAMED, conflict)
    if (
        first.in_layer
        and not first.is_time
        and not (first.mixes and any(a.in_recurrent_layer for a in axes[1:]))
    ):
        return _Choice(first, _Sureness.STRUCTURE if first.free else _Sureness.FIXED_FIRST)
    default = _Choice(first, _Sureness.FREE_FIRST if first.free else _Sureness.FIXED_FIRST)
    others = [axis for axis in axes[1:] if not axis.is_time]
    recurrent = [axis for axis in others if axis.in_recurrent_layer]
    if first.is_time:
        rivals = recurrent or [axis for axis in others if axis.reaches_output and not axis.mixes]
    elif first.dim == 1:  # A batch of one, unless it is the one direction of a recurrent state.
        rivals = recurrent if first.mixes else []
    elif first.mixes:
        rivals = recurrent or [
            axis
            for axis in others
            if not axis.mixes and (axis.in_layer or (axis.free and axis.reaches_output))
        ]
    else:  # Either axis would do, so only the names can tell.
        timed = first.named(_TIME_NAME) or not first.free
        rivals = [axis for axis in others if timed and axis.named(_SHORT_BATCH_NAME) and not axis.mixes]
    for narrower in (lambda a: a.named(_SHORT_BATCH_NAME), lambda a: a.in_layer, lambda a: a.free):
        rivals = list(filter(narrower, rivals)) or rivals
    if first.named(_SHORT_BATCH_NAME) and not any(axis.named(_SHORT_BATCH_NAME) for axis in rivals):
        if not first.is_time:
            return default
        rivals = []
    if len(rivals) == 1:
        return _Choice(rivals[0], _Sureness.STRUCTURE)
    if first.is_time and (rivals or first.dim != 1):
        return default._replace(conflict=f"{_about(name, first)} is what a recurrent layer takes for time")
    if rivals:
        places = " or ".join(str(axis.number) for axis in rivals)
        return default._replace(
            conflict=f"the graph mixes {_about(name, first)}, and it could be axis {places}"
        )
    return default


def _beside(
    name: str, axes: list[_Axis], own: _Choice, lead: _Axis, leader: list[_Axis]
) -> tuple[int | None, str]:
    """The sample axis of a further input, given that of the input with the surest signs."""

    def matches(axis: _Axis, other: _Axis) -> bool:
        return axis.group == other.group or (isinstance(axis.dim, str) and axis.dim == other.dim)

    lined_up = [axis for axis in axes if axis.group == lead.group and (axis.free or axis.dim == lead.dim)]
    alike = lined_up or [axis for axis in axes if matches(axis, lead) and axis.free]
    if alike:
        best = own.axis if own.axis in alike else alike[0]
        if own.sureness == _Sureness.NAMED and best is not own.axis:
            return best.number, f"the samples line up with axis {best.number}, not {_about(name, own.axis)}"
        return best.number, ""
    elsewhere = any(matches(own.axis, other) and other.dim != 1 for other in leader if other is not lead)
    if elsewhere and own.sureness < _Sureness.NAMED:
        return None, ""  # Such as positions, or a mask over time.
    if not own.axis.free and own.axis.dim != lead.dim:
        free = [
            axis
            for axis in axes
            if axis.free and not axis.mixes and not any(matches(axis, a) for a in leader)
        ]
        unnamed = len(free) == 1 and lead.free and not free[0].named(_TIME_NAME) and axes[0].mixes
        return (free[0].number if unnamed else None), ""
    if "mask" in name.lower() and len(axes) == len(leader) > 1 and matches(axes[-1], leader[-1]):
        return own.axis.number, own.conflict  # Each sample gathers its own row, which looks like mixing.
    both_named = isinstance(own.axis.dim, str) and isinstance(lead.dim, str)
    if own.sureness == _Sureness.FREE_FIRST and own.axis.mixes and not lead.mixes and both_named:
        return None, ""  # A table with a length of its own, which every sample reads.
    return own.axis.number, own.conflict


def _about(name: str, axis: _Axis) -> str:
    return f"axis {axis.number} of '{name}'" + (f" ({axis.dim})" if isinstance(axis.dim, str) else "")


def output_axis(port: Port, value: Value, flow: AxisFlow, inputs: Mapping[Port, int]) -> int | None:
    """`flow` has followed the samples from `inputs`. Where it lost them, shapes and names decide."""
    dims = {each.shape[axis] for each, axis in inputs.items() if each.shape}
    if place := flow.places(value).get(BATCH):
        return place.axis if place.outer == 1 or 1 in dims else None
    if () in (port.shape, value.shape) or not (flow.lost or flow.mixed):
        return None
    if named := [at for at, dim in enumerate(port.shape or ()) if isinstance(dim, str) and dim in dims]:
        return named[0]
    if place := flow.places(value).get(RECURRENT_BATCH):
        return place.axis
    for state, axis in inputs.items():  # Such as 'stateN' for 'state'.
        if port.name.startswith(state.name) and len(port.shape or ()) == len(state.shape or ()) > axis > 0:
            return axis
    shape = value.shape or ()  # A declared size may be stale.
    if shape and isinstance(shape[0], int) and shape[0] not in dims:
        fitting = [at for at, size in enumerate(shape) if size in dims or not isinstance(size, int)]
        return fitting[0] if len(fitting) == 1 and flow.lost else None
    return 0
