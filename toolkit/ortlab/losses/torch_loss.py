"""A loss that is written in torch."""

from __future__ import annotations

import copy
import warnings
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from onnx import ModelProto

from ortlab.autodiff.values import Value
from ortlab.base.arrays import as_array, numbers
from ortlab.base.errors import UsageError
from ortlab.graph.signature import Array
from ortlab.losses.base import FLOAT32, INT64, Form, Loss, Sizes, Target, alike, mismatch
from ortlab.losses.graphs import GraphLoss
from ortlab.losses.heads import Head
from ortlab.model.tensor import Tensor
from ortlab.model.traced import Traced
from ortlab.torch_export import running

if TYPE_CHECKING:
    import torch

# A module that serves several outputs still has one set of parameters. By their names in the module.
_PARAMETERS = weakref.WeakKeyDictionary[Any, dict[str, Tensor]]()


@dataclass(frozen=True)
class Torch(GraphLoss):
    """A torch function or module as the loss. It is exported into the graph at the first batch.

        loss = mean(function(output, target))

    The function sees the output as it is, so here an output of probabilities is not treated specially.

    Args:
        function: Takes `(output, target)` as tensors. A target that is a tuple of arrays arrives as a tuple.
            A module's own parameters learn too, under names such as "loss.scale".
        output: The output, or tensor inside the graph, that the loss is on. By default the only float output,
            or the one called `logits`.
        scale: The factor of this loss in a sum of several.
        reduction: "mean" or "sum".
        weight: Not supported: weigh the terms inside the loss itself.

    Example:
        >>> quartic = ortlab.losses.Torch(lambda output, target: ((output - target) ** 4).mean())
        >>> session = ortlab.Session(ortlab.toys.mlp([1, 1]), quartic)
        >>> session.step([[1]], [[5.0]]) > session.step([[1]], [[5.0]])
        True
    """

    function: Callable[..., torch.Tensor]
    _graphs: dict[Any, ModelProto] = field(default_factory=dict, init=False, repr=False, compare=False)

    def tensors(self) -> Sequence[Tensor]:
        return list(self._parameters().values())

    def detached(self) -> Loss:
        return replace(self, function=copy.deepcopy(self.function)) if self.tensors() else self

    def prepare(self, given: Any, heads: list[Head], shapes: list[Sizes]) -> Target:
        (head,), (shape,) = heads, shapes
        # A DataLoader turns a tuple into a list. A list of rows of one shape is one array.
        several = isinstance(given, tuple | list) and all(getattr(part, "shape", ()) for part in given)
        several = several and (isinstance(given, tuple) or {part.shape[:1] for part in given} == {shape[:1]})
        several = several and not (isinstance(given, list) and (len(given), *given[0].shape) == shape)
        parts = given if several else () if given is None else (given,)
        arrays = tuple(_checked(part, head, shape) for part in parts)
        names = [f"target{at}" for at in range(len(arrays))] if several else ["target"]
        form = Form(
            (len(shape),), tuple((name, a.dtype, a.ndim) for name, a in zip(names, arrays, strict=False))
        )
        if form not in self._graphs:
            self._graphs[form] = self._export(shape, arrays, several)
        return Target(arrays, form, float("nan"))

    def usual_form(self, heads: list[Head]) -> Form:
        raise UsageError("A torch loss is exported at the first batch. Take a step first.")

    def build(self, traced: Traced, heads: list[Head], targets: list[Value], form: Form) -> Value:
        stored = {f"function.{name}": traced.weights[tensor] for name, tensor in self._parameters().items()}
        return self.replay(traced, self._graphs[form], heads, targets, stored)

    def _parameters(self) -> dict[str, Tensor]:
        """Each shares its memory with the module's, so that the module sees what is learned."""
        module = self.function
        if not hasattr(module, "named_parameters"):
            return {}
        if module not in _PARAMETERS:
            found = {}
            for key, parameter in module.named_parameters():
                if parameter.requires_grad:
                    if (
                        str(parameter.dtype) != "torch.float32"
                        or not parameter.is_cpu
                        or not parameter.is_contiguous()
                    ):
                        raise UsageError(
                            f"The loss's parameter '{key}' must be contiguous float32 on the CPU."
                        )
                    name = ".".join(filter(None, ["loss", self.output, key]))
                    found[key] = Tensor(name, name, "weight", "", parameter.detach().numpy())
            _PARAMETERS[module] = found
        return _PARAMETERS[module]

    def _export(self, shape: Sizes, arrays: tuple[Array, ...], several: bool) -> ModelProto:
        torch, function = running.import_torch(), self.function

        class Wrapped(torch.nn.Module):  # type: ignore[name-defined, misc]
            def __init__(self) -> None:
                super().__init__()
                self.function = function

            def forward(self, output: Any, targets: tuple[Any, ...]) -> Any:
                return self.function(output, targets) if several else self.function(output, *targets)

        # torch takes a size of 1 for a constant, so a batch of one is doubled.
        examples = [np.zeros(shape, np.float32), *arrays]
        examples = [torch.tensor(np.repeat(a, 2, 0) if a.shape[:1] == (1,) else a) for a in examples]
        free = [dict.fromkeys(range(example.ndim), torch.export.Dim.AUTO) for example in examples]
        given = examples[0], tuple(examples[1:])
        with running.exporting("the loss function"):
            captured = not self.tensors() and getattr(Wrapped()(*given), "requires_grad", False)
            program = torch.export.export(
                Wrapped(), given, dynamic_shapes=(free[0], tuple(free[1:])), strict=False
            )
            graph: ModelProto = running.to_onnx(program).model_proto
        if captured:
            warnings.warn(
                "The loss function uses a parameter from outside, which will not learn. To train it, make "
                "the loss a torch.nn.Module that holds it.",
                stacklevel=2,
            )
        return graph


def _checked(given: Any, head: Head, shape: Sizes) -> Array:
    array = as_array(given, "The target")
    array = numbers(array, INT64 if array.dtype.kind in "iu" else FLOAT32, "The target")
    if array.ndim and shape and array.shape[0] != shape[0]:
        raise mismatch(array.shape, shape, head.name, "")
    return array.reshape(shape) if array.dtype == FLOAT32 and alike(array.shape, shape) else array
