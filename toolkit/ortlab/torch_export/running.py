"""Runs torch's ONNX exporter without its noise, and without the rewrites that lose parameters."""

import contextlib
import importlib.util
import io
import logging
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from ortlab.base.errors import Error, InstallationError, ModelError
from ortlab.graph.walking import STOP_GRADIENT


def import_torch() -> Any:
    try:
        import torch
    except ImportError as error:
        raise InstallationError(f"This needs PyTorch ({error}). Run: pip install torch onnxscript") from error
    return torch


@contextlib.contextmanager
def exporting(what: str) -> Iterator[None]:
    """Silences the exporter, and restates its page-long errors by their first cause."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    except Error:
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        reason = (str(cause).strip().splitlines() or [type(cause).__name__])[0]
        raise ModelError(f"torch cannot export {what}: {textwrap.shorten(reason, 400)}") from error
    finally:
        logging.disable(before)


def to_onnx(program: Any) -> Any:
    """The `ONNXProgram` of an `ExportedProgram`. torch's optimizer would merge tensors and fold BatchNorm."""
    if importlib.util.find_spec("onnxscript") is None:
        raise InstallationError("torch's ONNX exporter needs onnxscript. Run: pip install onnxscript")
    from ortlab.torch_export import rewrites

    rewrites.rewrite(program)
    options = {
        "optimize": False,
        "verbose": False,
        "opset_version": 20,
        "custom_translation_table": rewrites.translations(),
    }
    exported = import_torch().onnx.export(program, (), dynamo=True, **options)
    for node in exported.model.graph.all_nodes():
        # Attention's dropout is exported without its switch, which means off.
        if node.op_type == "Dropout" and len(node.inputs) == 2:
            _switch_on(node)
        source = node.metadata_props.get("pkg.torch.onnx.fx_node", "")
        # The exporter takes training mode away together with the statistics that nothing reads.
        if node.op_type == "BatchNormalization" and "_legit_functional" in source and ", True, " in source:
            _normalize_by_batch(node)
        if node.op_type == "Identity" and rewrites.STOP in source:
            node.metadata_props[STOP_GRADIENT] = "1"
    return exported


def _normalize_by_batch(norm: Any) -> None:
    import onnx_ir as ir

    norm.attributes["training_mode"] = ir.AttrInt64("training_mode", 1)
    norm.resize_outputs(3)
    for output, role in zip(norm.outputs[1:], ("mean", "var"), strict=True):
        output.name = output.name or f"{norm.outputs[0].name}_running_{role}"


def _switch_on(dropout: Any) -> None:
    import onnx_ir as ir

    switch = ir.node("Constant", [], {"value": ir.tensor(True)})
    switch.outputs[0].name = f"{dropout.outputs[0].name}_training"
    dropout.prepend(switch)
    dropout.resize_inputs(3)
    dropout.replace_input_with(2, switch.outputs[0])


def rename(graph: Any, ports: Sequence[str], prefix: str) -> None:
    """Give an onnx-ir graph's inputs and outputs these names, and take `prefix` off its initializers."""
    import onnx_ir as ir

    for at, output in enumerate(graph.outputs):
        if output.producer() is None or output in graph.outputs[:at]:
            graph.append(copy := ir.node("Identity", [output]))
            graph.outputs[at] = copy.outputs[0]
            copy.outputs[0].type, copy.outputs[0].shape = output.type, output.shape
    wanted = dict(zip([*graph.inputs, *graph.outputs], ports, strict=True))
    wanted |= {value: name.removeprefix(prefix) for name, value in graph.initializers.items()}
    taken = set(wanted.values())
    if len(taken) < len(wanted):
        raise ModelError("An input or an output of the module has the name of one of its parameters.")
    for value in (value for node in graph.all_nodes() for value in node.outputs):
        if value not in wanted and value.name in taken:
            value.name = f"{value.name}~"
    for value, name in wanted.items():
        value.name = name
