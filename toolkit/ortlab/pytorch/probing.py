"""Runs a module in torch, to learn what its export does not tell."""

import functools
import pickle
import random
import warnings
from typing import Any

import numpy as np
import onnx
import torch
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from ortlab.base.errors import ModelError, warn
from ortlab.pytorch.capture import Flat


class _HookWatcher(TorchFunctionMode):
    found = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.found |= func is torch.Tensor.register_hook
        return func(*args, **(kwargs or {}))


def check_exportable(flat: Flat, inputs: dict[str, torch.Tensor]) -> None:
    """Refuses or names what an export would drop in silence.

    It keeps a custom Function's forward, and differentiates that in place of its backward.
    """
    before = _random_states()
    try:
        with _HookWatcher() as hooks:
            outputs = run_aside(flat, inputs)
    except Exception as error:
        raise ModelError(
            f"{type(flat.wrapped).__name__} fails on the inputs {', '.join(inputs)}: {error}"
        ) from error
    if _random_states() != before:
        warn("forward draws from Python's or NumPy's random numbers, and the graph keeps one draw.")
    if hooks.found:
        warn("forward puts a hook on a gradient, which the graph does not have. ortlab.ORTModule obeys it.")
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


def _random_states() -> tuple[Any, ...]:
    return random.getstate(), pickle.dumps(np.random.get_state())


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
                word = word or (f"axis{axis}" if axis else "batch")
                # The runtime takes two axes with one name for equal.
                word = f"{entry.name}_{word}" if word in words.values() else word
                words[dim.dim_param] = word if is_free(axis, size) else size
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
