"""From a torch module to a `Model`, and the trained weights back."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from ortlab.api.loading import warn_of_blockers
from ortlab.api.model import Model
from ortlab.base.errors import ModelError, UsageError, listing
from ortlab.base.resource_errors import guarded
from ortlab.base.typing import TensorTree
from ortlab.pytorch import structure
from ortlab.pytorch.capture import Call, Flat, capture
from ortlab.pytorch.probing import check_exportable, name_dimensions


@guarded
def from_torch(module: torch.nn.Module, /, *args: TensorTree, **kwargs: TensorTree) -> Model:
    """Turn a torch module into a `Model`, by exporting one call of it in its current train or eval mode.

    Parameters keep their names, ties and `requires_grad`. An input dimension stays free wherever the module
    takes another size; if torch cannot export that, a warning says which sizes are fixed.

    Args:
        module: The module. It is left as it was.
        args: Example arguments for `module(*args, **kwargs)`. NumPy arrays serve as tensors.
        kwargs: Example keyword arguments. A nested input is named by its path, such as `batch.image`.

    Returns:
        A `Model` with its own copy of the weights. `ortlab.to_torch` writes them back.

    Example:
        >>> import torch
        >>> ortlab.from_torch(torch.nn.Linear(2, 3), torch.zeros(4, 2)).trainable
        ['weight', 'bias']
    """
    if not isinstance(module, torch.nn.Module):
        raise UsageError(f"Expected a torch.nn.Module, not {type(module).__name__}.")
    args, kwargs = _as_tensors(args), _as_tensors(kwargs)
    call = Call.of(module, args, kwargs)
    inputs, template = structure.flatten(call.arguments)
    if not inputs:
        raise UsageError("from_torch needs example inputs: ortlab.from_torch(module, x).")
    if all(
        tensor.shape[:1] in ((), (1,)) for tensor in inputs.values()
    ):  # torch takes a size of 1 for fixed.
        inputs = {
            name: torch.cat([tensor, tensor]) if tensor.ndim else tensor for name, tensor in inputs.items()
        }
    flat = Flat(module, template, call.positional)
    check_exportable(flat, inputs)
    contents = capture(flat, inputs)
    name_dimensions(contents.without_floats, flat, inputs)
    model = Model(contents)
    warn_of_blockers(model)
    frozen = [
        name
        for name, each in module.named_parameters()
        if not each.requires_grad and name in model.parameters
    ]
    return model.freeze(*frozen) if frozen else model


def to_torch(model: Model, module: torch.nn.Module) -> torch.nn.Module:
    """Write a model's weights and buffers into a torch module.

    Args:
        model: The trained model.
        module: The module that it came from, or one with the same names and shapes. If any of its tensors
            has no match, that is an error, and nothing is written.

    Returns:
        `module` itself.

    Example:
        >>> import torch
        >>> model = ortlab.toys.mlp([2, 2])
        >>> model.parameters["head.bias"].value = [1, 2]
        >>> ortlab.to_torch(model, torch.nn.ModuleDict({"head": torch.nn.Linear(2, 2)})).head.bias.tolist()
        [1.0, 2.0]
    """
    targets = {
        name: tensor
        for name, tensor in (*module.named_parameters(), *module.named_buffers())
        if tensor.is_floating_point()
    }
    wrong = [
        name
        for name, tensor in targets.items()
        if name not in model.parameters or model.parameters[name].shape != tensor.shape
    ]
    if wrong:
        raise ModelError(
            f"The model has no tensor of the same name and shape for the module's {listing(wrong)}. Nothing "
            "was written."
        )
    with model.core.lock, torch.no_grad():
        for name, tensor in targets.items():
            source = model.core.by_any_name[name]
            tensor.copy_(
                torch.from_numpy(source.in_file_type() if tensor.dtype == torch.float64 else source.array)
            )
    return module


def _as_tensors(given: Any) -> Any:
    def converted(item: Any) -> Any:
        if not isinstance(item, np.ndarray):
            return item
        return torch.tensor(item, dtype=torch.get_default_dtype() if item.dtype == np.float64 else None)

    return (
        {key: converted(item) for key, item in given.items()}
        if isinstance(given, dict)
        else tuple(map(converted, given))
    )
