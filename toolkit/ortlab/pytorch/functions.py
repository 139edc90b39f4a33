"""How a recorded call treats each kind of torch function."""

import enum
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from ortlab.pytorch import operations
from ortlab.pytorch.operations import Function


class Kind(enum.Enum):
    QUERY = enum.auto()  # Asks for a size or a type, which a placeholder knows.
    PLACE = enum.auto()  # Asks for the device, where a placeholder must pretend.
    LIKE = enum.auto()  # Makes a tensor from only the shape of its first argument.
    DROPOUT = enum.auto()
    IN_TORCH = enum.auto()  # Concerns autograd or draws noise, which must come from torch's own stream.
    FOREIGN = enum.auto()  # Exists only on the runtime.
    ARITHMETIC = enum.auto()


PLACE_ANSWERS = {"device": torch.device("cpu"), "is_cpu": True, "is_meta": False}
_NAMES = {
    Kind.QUERY: "shape size dim ndim ndimension numel nelement dtype layout stride is_contiguous __len__ "
    "requires_grad is_floating_point is_complex is_cuda is_mps is_xpu is_xla is_nested is_sparse "
    "is_quantized element_size itemsize get_device result_type is_same_size",
    Kind.PLACE: " ".join(PLACE_ANSWERS),
    Kind.LIKE: "zeros_like ones_like empty_like full_like rand_like randn_like randint_like new_zeros "
    "new new_ones new_empty new_full new_tensor",
    Kind.IN_TORCH: "__set__ data grad backward requires_grad_ detach_ tensor as_strided as_strided_ "
    "bernoulli bernoulli_ multinomial normal normal_ uniform_ exponential_ random_ poisson gumbel_softmax "
    "rrelu rrelu_ dropout dropout_ alpha_dropout feature_alpha_dropout feature_dropout batch_norm "
    "native_batch_norm",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
_DROPOUTS = (functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d)


@functools.lru_cache(maxsize=4096)
def kind_of(function: Function) -> Kind:
    if function in _DROPOUTS:
        return Kind.DROPOUT
    if function is functional.batch_norm:
        return Kind.ARITHMETIC
    if operations.is_foreign(function):
        return Kind.FOREIGN
    if type(function).__name__.startswith("OpOverload") and not str(function).startswith("aten."):
        return Kind.IN_TORCH  # Another package's operator, with a gradient of its own.
    return _KINDS.get(operations.name_of(function), Kind.ARITHMETIC)


def runtime_agrees(function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """False for the forms of a function that lose an effect in ONNX."""
    if function is functional.embedding:
        return not (kwargs["sparse"] or kwargs["scale_grad_by_freq"] or kwargs["max_norm"])
    if function is functional.instance_norm:
        return kwargs["running_mean"] is None
    if function is functional.batch_norm:
        return not any(each is not None and (each.is_meta or each.requires_grad) for each in args[1:3])
    return True


def masked(x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    return x * mask.reshape(x.shape)  # So the gradient knows that nothing is broadcast.


def attention_dropout(
    query: Any, key: Any, value: Any, attn_mask: Any = None, dropout_p: float = 0, *_: Any, **__: Any
) -> float:
    return dropout_p


def noisy_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """`scaled_dot_product_attention` in steps, so that its dropout is an ordinary one."""
    if enable_gqa:
        key, value = (each.repeat_interleave(query.size(-3) // each.size(-3), -3) for each in (key, value))
    scores = (query * (query.size(-1) ** -0.5 if scale is None else scale)) @ key.transpose(-2, -1)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is None:
        return functional.dropout(scores.softmax(-1), dropout_p) @ value
    if attn_mask.dtype is torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -math.inf)
    blind = (attn_mask == -math.inf).all(-1, keepdim=True)  # Such a query gets zeros, and not NaN.
    weights = (scores + attn_mask.masked_fill(blind, 0)).softmax(-1)
    return (functional.dropout(weights, dropout_p) @ value) * (~blind).float()
