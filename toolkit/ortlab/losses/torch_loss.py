"""A loss that is written in torch, and runs there."""

from __future__ import annotations

import copy
import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ortlab.base.arrays import as_array, numbers
from ortlab.base.errors import DataError, Error, UsageError, warn
from ortlab.graph.signature import Array
from ortlab.losses.base import Loss, Needs
from ortlab.losses.graphs import ForeignLoss
from ortlab.losses.heads import Head
from ortlab.losses.targets import FLOAT32, INT64, Form, Predictions, Sizes, Target, alike
from ortlab.model.tensor import Tensor
from ortlab.torch_export.running import import_torch

if TYPE_CHECKING:
    import torch

# A module that serves several outputs still has one set of parameters. By their names in the module.
_PARAMETERS = weakref.WeakKeyDictionary[Any, dict[str, Tensor]]()


class Torch(ForeignLoss):
    """A torch function or module as the loss. It runs in torch, so it may hold any Python.

        loss = mean(function(output, target))

    The graph runs forward, torch finds the loss and its gradient for the output, and the graph runs backward
    from there. The function sees the output as it is, so here probabilities are not treated specially.
    Only an export traces it, and refuses if the trace does not hold for other sizes and values.

    Args:
        function: Takes `(output, target)` as tensors. Rows of unequal lengths arrive as a list of tensors,
            and tuples, dicts and text as they are. To take `sample_weight`, it returns a value for each
            sample. A module's own parameters learn too, under names such as "loss.scale".
        output: The output, or tensor inside the graph, that the loss is on. By default the only float output,
            or the one called `logits`. For a list of names, the function gets a tuple.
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
    _needs = Needs(target="raw", outputs="several")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not callable(self.function) or isinstance(self.function, type):
            raise UsageError(f"Expected a function or a module's instance, not {self.function!r:.60}.")

    def _tensors(self) -> Sequence[Tensor]:
        return list(self._parameters().values())

    def _detached(self) -> Loss:
        return replace(self, function=copy.deepcopy(self.function)) if self._tensors() else self

    def _class_count(self, head: Head, shape: Sizes, rank: int) -> int | None:
        """Text names a class only for one row of scores. A reader's texts reach the function as they are."""
        return max(shape[1], 2) if len(shape) == 2 and rank == 1 else None

    def _prepare(self, given: Any, heads: list[Head], shapes: list[Sizes]) -> Target:
        """The target is one array, or whatever else it is inside an array with no axes."""
        converted = _converted(given)
        if not isinstance(converted, np.ndarray):
            converted = boxed(converted)
        return Target((converted,), self._form(tuple(map(len, shapes))))

    def _usual_form(self, heads: list[Head]) -> Form:
        return self._form(tuple(head.rank for head in heads))

    def _form(self, ranks: tuple[int, ...]) -> Form:
        return Form(ranks, (("target", np.dtype(object), 0),))  # No node reads it.

    def _predictions(self, output: Array, head: Head, target: Target) -> Predictions | None:
        given = _fitted(unboxed(target.arrays[0]), output.shape)
        if isinstance(self.output, tuple) or not isinstance(given, np.ndarray):
            return None
        if head.sample_axis and given.shape != output.shape:  # Nothing tells where its samples lie.
            return None
        return super()._predictions(output, head, target._replace(arrays=(given,)))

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
                    name = ".".join(["loss", *([self.output] if isinstance(self.output, str) else ()), key])
                    found[key] = Tensor(name, name, "weight", "", parameter.detach().numpy())
            _PARAMETERS[module] = found
        return _PARAMETERS[module]


class TorchCall:
    """Calls a `Torch` loss for one term. `last` has the latest call's outputs and target, for an export."""

    def __init__(self, loss: Torch) -> None:
        self.loss, self.parameters = loss, list(loss._parameters())  # noqa: SLF001
        self.last: tuple[list[Array], Any] | None = None
        self._looked_for_captures = False

    def __call__(
        self, arrays: Sequence[Array], target: Array, weights: Array | None, differentiate: bool
    ) -> tuple[float, list[Array]]:
        """The loss, and its gradient for each of `arrays`: the outputs, and then the module's parameters."""
        torch, count = import_torch(), len(arrays) - len(self.parameters)
        with torch.inference_mode(False), torch.set_grad_enabled(differentiate):
            leaves = [torch.tensor(array, requires_grad=differentiate) for array in arrays]
            given = _fitted(unboxed(target), arrays[0].shape)
            self.last = [leaf.detach().numpy() for leaf in leaves[:count]], given
            try:
                # Clones, so that the function may work in place.
                outputs = [leaf.clone() for leaf in leaves[:count]]
                each = self.apply(outputs, map_arrays(torch.tensor, given), leaves[count:])
                loss = self._reduced(each, weights)
                return loss.item(), self._gradients(loss, leaves) if differentiate else []
            except (Error, MemoryError):
                raise
            except Exception as error:
                shapes = ", ".join(str(list(array.shape)) for array in arrays[:count])
                raise DataError(
                    f"The loss function raised {type(error).__name__}: {str(error)[:400].rstrip('.')}. It "
                    f"got the output {shapes}, and as its target {_described(given)}."
                ) from error

    def apply(self, outputs: Sequence[Any], target: Any, parameters: Sequence[Any] = ()) -> Any:
        """What the function returns for tensors. On a GPU, the module's own parameters are out of date."""
        function = self.loss.function
        arguments = [tuple(outputs) if isinstance(self.loss.output, tuple) else outputs[0]]
        if target is not None or _needs_two(function):
            arguments.append(target)
        if not parameters:
            return function(*arguments)
        current = dict(zip(self.parameters, parameters, strict=True))
        return import_torch().func.functional_call(function, current, tuple(arguments))

    def _reduced(self, each: Any, weights: Array | None) -> Any:
        torch, is_sum = import_torch(), self.loss.reduction == "sum"
        if not isinstance(each, torch.Tensor | int | float):
            raise UsageError(f"The loss function must return a tensor, not {each!r:.60}.")
        each = torch.as_tensor(each).float()
        if weights is None:
            return each.sum() if is_sum else each.mean()
        if each.shape[:1] != weights.shape:
            raise UsageError(
                f"sample_weight needs a loss for each of the {len(weights)} samples, but the function "
                f"returns shape {list(each.shape)}. In torch's own losses, pass reduction='none'."
            )
        rows, factors = each.reshape(len(weights), -1), torch.tensor(weights)
        return rows.sum(1) @ factors if is_sum else rows.mean(1) @ factors / (float(weights.sum()) or 1.0)

    def _gradients(self, loss: Any, leaves: list[Any]) -> list[Array]:
        if not loss.requires_grad:
            if loss.item():  # A plain 0 is what a sum over no boxes gives.
                raise UsageError(
                    "The loss function's result has no gradient. Compute it from the output with torch's "
                    "operations, and not through NumPy, item(), argmax() or detach()."
                )
            return [np.zeros(leaf.shape, np.float32) for leaf in leaves]
        if not self._looked_for_captures:
            self._looked_for_captures = True
            if not {id(leaf) for leaf in leaves}.issuperset(map(id, _leaves_of(loss))):
                warn(
                    "The loss function uses a parameter from outside, which will not learn. To train it, "
                    "make the loss a torch.nn.Module that holds it."
                )
        found = import_torch().autograd.grad(loss, leaves, allow_unused=True, materialize_grads=True)
        return [np.require(gradient.numpy(), FLOAT32, "C") for gradient in found]


def boxed(target: Any) -> Array:
    box = np.empty((), object)
    box[()] = target
    return box


def unboxed(array: Array) -> Any:
    return array[()] if array.dtype == object else array


def map_arrays(function: Callable[[Array], Any], target: Any) -> Any:
    """The same nesting of tuples, lists and dicts, with `function` applied to each array."""
    if isinstance(target, dict):
        return {key: map_arrays(function, part) for key, part in target.items()}
    if isinstance(target, tuple | list):
        return type(target)(map_arrays(function, part) for part in target)
    return function(target) if isinstance(target, np.ndarray) else target


def rows_of(target: Any, rows: Array) -> Any:
    """Some samples of a converted target."""
    if isinstance(target, dict):
        return {key: rows_of(part, rows) for key, part in target.items()}
    if isinstance(target, tuple):
        return tuple(rows_of(part, rows) for part in target)
    if isinstance(target, list):
        return [target[row] for row in rows.tolist()]
    return target[rows] if isinstance(target, np.ndarray) and target.ndim else target


def _converted(given: Any) -> Any:
    """Arrays of int64 and float32, in the tuples, lists and dicts that they came in."""
    if given is None or isinstance(given, str):
        return given
    if isinstance(given, Mapping):
        return {key: _converted(part) for key, part in given.items()}
    if isinstance(given, tuple) and any(isinstance(part, list | Mapping) for part in given):
        return tuple(map(_converted, given))
    # A list of arrays stays one even if they are equally long, as a ragged target's may be by chance.
    if isinstance(given, tuple | list) and any(getattr(part, "shape", ()) for part in given):
        return (list if isinstance(given, list) else tuple)(map(_converted, given))
    try:
        array = as_array(given, "The target")
    except DataError:
        if not isinstance(given, tuple | list):
            raise
        return _rows(given)
    if array.dtype.kind in "OUST":
        return _rows(array.tolist()) if array.ndim else given
    return numbers(array, INT64 if array.dtype.kind in "iu" else FLOAT32, "The target")


def _rows(given: Sequence[Any]) -> Any:
    rows = [_converted(row) for row in given]
    if all(isinstance(row, np.ndarray) and not row.ndim for row in rows):
        return np.array(rows)
    # An empty list has no type or width of its own, so it gets those of the other rows.
    like = next((row for row in rows if isinstance(row, np.ndarray) and row.size and row.ndim), None)
    if like is None:
        return rows
    empty = np.zeros((0, *like.shape[1:]), like.dtype)
    return [empty if isinstance(row, np.ndarray) and row.shape == (0,) else row for row in rows]


def _fitted(target: Any, shape: Sizes) -> Any:
    """Values in the output's shape, where they differ from it only in axes of size 1 or in being a list."""
    if isinstance(target, tuple):
        return tuple(_fitted(part, shape) for part in target)
    if isinstance(target, list) and shape[:1] == (len(target),):
        rows = [(row.dtype, row.shape) if isinstance(row, np.ndarray) else None for row in target]
        return np.stack(target) if set(rows) == {(FLOAT32, shape[1:])} else target
    fits = isinstance(target, np.ndarray) and target.dtype == FLOAT32 and alike(target.shape, shape)
    return target.reshape(shape) if fits else target


def _needs_two(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(getattr(function, "forward", function)).bind(None)
    except TypeError:
        return True
    except ValueError:  # torch's compiled functions have no signature.
        pass
    return False


def _leaves_of(loss: Any) -> Iterator[Any]:
    waiting, seen = [loss.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable


def _described(target: Any) -> str:
    if isinstance(target, np.ndarray):
        return f"{target.dtype} {list(target.shape)}"
    return "None" if target is None else f"a {type(target).__name__} of {len(target)}"
