"""Calls Python functions from a graph, through onnxruntime-extensions.

That package's own Python ops are fragile: redefining one breaks later sessions, adding one crashes
existing sessions, and an exception in one aborts the process. So a fixed set of dispatcher ops is
declared once, before any session has the library. An attribute tells each node which function to
call, and a failure is kept here, to be raised when the run has ended.
"""

import functools
import json
import threading
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from ortlab.base.errors import ExtensionError
from ortlab.graph.signature import Array

PACKAGE, DOMAIN, DISPATCHER = "onnxruntime_extensions", "ai.onnx.contrib", "OrtlabPython"
MOST_INPUTS = 8
# By (domain, operator).
FORWARDS: dict[tuple[str, str], Callable[..., Any]] = {}
BACKWARDS: dict[tuple[str, str], Callable[..., Any]] = {}
_failure = threading.local()  # The runtime runs a graph's nodes in the calling thread.


@functools.cache
def declare_dispatchers() -> None:
    from onnxruntime_extensions import PyOp, onnx_op

    for count in range(1, MOST_INPUTS + 2):  # A backward takes the gradient too.
        inputs, outputs = [PyOp.dt_double] * count, [PyOp.dt_float, PyOp.dt_int64]
        onnx_op(op_type=f"{DISPATCHER}{count}", inputs=inputs, outputs=outputs, attrs=["call"])(_dispatch)


def any_among(operators: Collection[str]) -> bool:
    """Whether a graph that runs, and has operators of these names, calls Python."""
    return any(op.startswith(DISPATCHER) for op in operators)


def forget_failure() -> None:
    _failure.error = None


def raise_failure() -> None:
    error, _failure.error = getattr(_failure, "error", None), None
    if error is not None:
        raise error


def _dispatch(*arrays: Array, call: str) -> tuple[Array, Array]:
    """The result, and 1 for a failure, with which the next node stops the run."""
    domain, op, slot, types, attributes = json.loads(call)
    what = f"The Python op '{op}'" if slot is None else f"The backward of '{op}'"
    try:
        inputs = [array.astype(kind) for array, kind in zip(arrays, types, strict=True)]
        if slot is None:
            result = _numbers(FORWARDS[domain, op](*inputs, **attributes))
        else:
            result = _gradient(BACKWARDS[domain, op](*inputs, **attributes), inputs[1:], slot)
        return result[None], np.zeros(1, np.int64)
    except BaseException as error:
        _failure.error = ExtensionError(f"{what} failed with {type(error).__name__}: {error}")
        _failure.error.__cause__ = error
        return np.zeros(1, np.float32), np.ones(1, np.int64)


def _gradient(result: Any, inputs: list[Array], slot: int) -> Array:
    gradients = (
        result if isinstance(result, tuple) or (isinstance(result, list) and len(inputs) > 1) else (result,)
    )
    if len(gradients) != len(inputs):
        raise ValueError(f"it returned {len(gradients)} gradient(s) for {len(inputs)} input(s)")
    if gradients[slot] is None:
        raise ValueError(f"it returned None for input {slot}, which leads to a trainable weight")
    if (gradient := _numbers(gradients[slot])).shape != inputs[slot].shape:
        raise ValueError(
            f"its gradient has shape {list(gradient.shape)}, but input {slot} has {list(inputs[slot].shape)}"
        )
    return gradient


def _numbers(result: Any) -> Array:
    if isinstance(result, tuple) or np.asarray(result).dtype.kind not in "biuf":
        raise TypeError(f"it must return one array of real numbers, not {type(result).__name__}")
    return np.asarray(result, np.float32)
