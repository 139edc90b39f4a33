"""Runs torch's ONNX exporter without its noise, and without the rewrites that lose parameters."""

import contextlib
import logging
import warnings
from collections.abc import Iterator
from typing import Any

from ortlab.errors import InstallationError, ModelError


def import_torch() -> Any:
    try:
        import torch
    except ImportError as error:
        raise InstallationError(f"This needs PyTorch, which does not import: {error}") from error
    return torch


def export(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any, what: str) -> Any:
    """The `torch.onnx.ONNXProgram`. torch's optimizer would merge equal tensors and fold BatchNorm."""
    torch = import_torch()
    with _quiet():
        try:
            return torch.onnx.export(
                module,
                args,
                kwargs=kwargs,
                dynamic_shapes=dynamic_shapes,
                dynamo=True,
                optimize=False,
                verbose=False,
                opset_version=20,
            )
        except Exception as error:
            cause: BaseException = error
            while cause.__cause__ is not None:
                cause = cause.__cause__
            reason = (str(cause).strip().splitlines() or [type(cause).__name__])[0]
            raise ModelError(f"torch cannot export {what}: {reason}") from error


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
