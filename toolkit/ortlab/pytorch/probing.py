"""Runs a module once in torch, to find gradients that no export can carry."""

import torch
from torch.autograd.function import BackwardCFunction

from ortlab.errors import ModelError
from ortlab.pytorch.capture import Flat


def refuse_custom_gradients(flat: Flat, inputs: dict[str, torch.Tensor]) -> None:
    """An export keeps a custom Function's forward, and differentiates that in place of its backward."""
    buffers = {name: buffer.clone() for name, buffer in flat.named_buffers()}
    tensors = tuple(
        tensor.detach().clone().requires_grad_(tensor.requires_grad) for tensor in inputs.values()
    )
    with torch.enable_grad(), torch.random.fork_rng(devices=[]):
        try:
            outputs = torch.func.functional_call(flat, buffers, tensors)
        except Exception as error:
            raise ModelError(
                f"{type(flat.wrapped).__name__} fails on the inputs {', '.join(inputs)}: {error}"
            ) from error
    pending, seen = [output.grad_fn for output in outputs], set()
    while pending:
        if (step := pending.pop()) is None or step in seen:
            continue
        seen.add(step)
        if isinstance(step, BackwardCFunction):
            name = type(step).__name__.removesuffix("Backward")
            raise ModelError(
                f"The module uses the custom autograd.Function '{name}', whose backward cannot be exported. "
                "Write it with ordinary operators and detach()."
            )
        pending += [earlier for earlier, _ in step.next_functions]
