"""Runs a module in torch, to learn what its export does not tell."""

import copy
import dataclasses
import functools
import warnings
from collections.abc import MutableMapping
from typing import Any

import onnx
import torch
from torch.autograd.function import BackwardCFunction

from ortlab.base.errors import ModelError
from ortlab.pytorch import structure, watching
from ortlab.pytorch.capture import Call, Flat


def refuse_custom_gradients(flat: Flat, inputs: dict[str, torch.Tensor]) -> None:
    """An export keeps a custom Function's forward, and differentiates that in place of its backward."""
    try:
        outputs = run_aside(flat, inputs)
    except Exception as error:
        raise ModelError(
            f"{type(flat.wrapped).__name__} fails on the inputs {', '.join(inputs)}: {error}"
        ) from error
    pending, seen = [output.grad_fn for output in outputs], set()
    while pending:
        if (step := pending.pop()) is None or step in seen:
            continue
        seen.add(step)
        # torch.onnx.ops.symbolic stands for a library's operator, whose gradient is given to ortlab.
        if isinstance(step, BackwardCFunction) and "_onnx_symbolic_" not in type(step).__name__:
            name = type(step).__name__.removesuffix("Backward")
            raise ModelError(
                f"The module uses the custom autograd.Function '{name}', whose backward cannot be exported. "
                "Write it with ordinary operators and detach()."
            )
        pending += [earlier for earlier, _ in step.next_functions]


def name_dimensions(skeleton: onnx.ModelProto, flat: Flat, inputs: dict[str, torch.Tensor]) -> None:
    """Replace the exporter's symbols by words, and by numbers where the module takes no other size.

    The exporter leaves a dimension free whose constraint it cannot solve, such as an image's height
    before Flatten and Linear.
    """

    def takes(axis: int, size: int, other: int) -> bool:
        rows = torch.arange(other) % size
        changed = {
            name: x.index_select(axis, rows) if x.shape[axis : axis + 1] == (size,) else x
            for name, x in inputs.items()
        }
        try:
            with warnings.catch_warnings(action="ignore"):
                run_aside(flat, changed, gradients=False)
        except Exception:  # Whatever the module raises, it does not take this size.
            return False
        return True

    @functools.cache
    def is_free(axis: int, size: int) -> bool:
        return not axis or any(takes(axis, size, other) for other in (size // 2, 2 * size))

    graph, words = skeleton.graph, dict[str, str | int]()
    for entry, tensor in zip(graph.input, inputs.values(), strict=True):
        for axis, (dim, size) in enumerate(zip(entry.type.tensor_type.shape.dim, tensor.shape, strict=True)):
            if dim.dim_param and dim.dim_param not in words:
                word = {
                    4: ["", "channels", "height", "width"],
                    3: ["", "length", "width"],
                    2: ["", "length"],
                }.get(tensor.ndim, [""] * 99)[axis]
                words[dim.dim_param] = (
                    (word or (f"axis{axis}" if axis else "batch")) if is_free(axis, size) else size
                )
    for entry in (*graph.input, *graph.output):
        for dim in entry.type.tensor_type.shape.dim:
            if dim.dim_param:
                found = words.get(dim.dim_param)
                dim.Clear()
                if found is not None:
                    setattr(dim, "dim_value" if isinstance(found, int) else "dim_param", found)
    del graph.value_info[:]


def run_aside(flat: Flat, inputs: dict[str, torch.Tensor], gradients: bool = True) -> Any:
    """Leaves the module's buffers, the inputs and the random stream as they are."""
    buffers = {name: buffer.clone() for name, buffer in flat.named_buffers()}
    with torch.set_grad_enabled(gradients), torch.random.fork_rng(devices=[]):
        return torch.func.functional_call(flat, buffers, tuple(tensor.clone() for tensor in inputs.values()))


def order_matters(flat: Flat, call: Call) -> bool:
    """Whether the result changes when every dict among the inputs is turned around."""

    def turned(item: Any) -> Any:
        if isinstance(item, MutableMapping):
            rebuilt = copy.copy(item)
            for key in reversed(list(item)):
                # Hugging Face's output classes take no `pop`, and have one order anyway.
                rebuilt[key] = turned(item[key] if dataclasses.is_dataclass(item) else rebuilt.pop(key))
            return rebuilt
        parts = list(map(turned, item)) if isinstance(item, tuple | list) else None
        return (
            item if parts is None else type(item)(*parts) if hasattr(item, "_fields") else type(item)(parts)
        )

    def run(arguments: dict[str, Any]) -> dict[str, torch.Tensor]:
        inputs, template = structure.flatten(arguments)
        random = torch.Generator().manual_seed(0)  # Equal inputs would hide a swap.
        inputs = {
            name: inputs[name] + 0.01 * torch.rand((), generator=random)
            if inputs[name].is_floating_point()
            else inputs[name]
            for name in sorted(inputs)
        }
        other = Flat(flat.wrapped, template, call.positional)
        outputs = run_aside(
            other, {name: inputs[name] for name in structure.flatten(arguments)[0]}, gradients=False
        )
        return dict(zip(other.seen()[0], outputs, strict=True))

    backwards = turned(call.arguments)
    orders: tuple[list[Any], list[Any]] = [], []
    watching.input_form(call.arguments, orders[0]), watching.input_form(backwards, orders[1])
    if [key for key in orders[0] if key not in call.positional] == [
        key for key in orders[1] if key not in call.positional
    ]:
        return False
    try:
        torch.testing.assert_close(run(backwards), run(call.arguments), equal_nan=True)
    except Exception:  # A difference, or a module that fails in the other order.
        return True
    return False
