"""The four files that ORT's on-device training APIs read."""

import contextlib
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from onnx import ModelProto, TensorProto, helper

from ortlab.base import files
from ortlab.base.errors import ModelError
from ortlab.graph import walking
from ortlab.graph.signature import Array
from ortlab.runtime import api, checkpoints, op_support, python_ops

TRAINING, EVAL, OPTIMIZER, CHECKPOINT = "training_model", "eval_model", "optimizer_model", "checkpoint"
_OPTIONAL = {"nominal_checkpoint", f"{CHECKPOINT}.data", *(f"{n}.ort" for n in (TRAINING, EVAL, OPTIMIZER))}


def add_accumulators(model: ModelProto, gradients: Mapping[str, Sequence[int]]) -> None:
    """Put a graph with an output `<name>_grad` for each weight into the form that `Module` runs."""
    graph = model.graph
    kept = [output for output in graph.output if output.name.removesuffix("_grad") not in gradients]
    del graph.output[:]
    graph.output.extend(kept)
    for name, shape in gradients.items():
        buffer, done = f"{name}_grad.accumulation.buffer", f"{name}_grad.accumulation.out"
        reads = [buffer, f"{name}_grad", "lazy_reset_grad"]
        graph.node.append(
            helper.make_node("InPlaceAccumulatorV2", reads, [done], done, domain="com.microsoft")
        )
        graph.input.append(helper.make_tensor_value_info(buffer, TensorProto.FLOAT, shape))
        graph.output.append(helper.make_tensor_value_info(done, TensorProto.BOOL, [1]))
    graph.input.append(helper.make_tensor_value_info("lazy_reset_grad", TensorProto.BOOL, [1]))
    if all(entry.domain != "com.microsoft" for entry in model.opset_import):
        model.opset_import.append(helper.make_opsetid("com.microsoft", 1))


def write(
    folder: files.PathLike,
    graphs: Mapping[str, ModelProto],
    trainable: Mapping[str, Array],
    frozen: Mapping[str, Array],
    ort_format: bool,
    nominal_checkpoint: bool,
) -> None:
    """Makes every file before it replaces any, so that a failure leaves an earlier export whole."""
    target = files.as_path(folder)
    if ort_format:
        api.require_training_wheel("ort_format=True")
    for graph in graphs.values():
        for node in (node for body in walking.graphs(graph.graph) for node in body.node):
            if node.op_type.startswith(python_ops.DISPATCHER):
                raise ModelError(
                    f"The node '{node.name.rpartition('#')[0]}' or its gradient runs in Python, which a "
                    "device does not have. Write it with ONNX operators; or, if only its gradient is "
                    "Python, freeze the weights before it."
                )
        for missing in op_support.missing_operators(graph):
            raise ModelError(str(missing))
    with tempfile.TemporaryDirectory() as scratch:
        made = Path(scratch)
        for name, graph in graphs.items():
            (made / f"{name}.onnx").write_bytes(graph.SerializeToString())
            if ort_format:
                _convert(graph, made / f"{name}.ort")
        checkpoints.write(made, CHECKPOINT, trainable, frozen, nominal=False)
        if nominal_checkpoint:
            checkpoints.write(made, "nominal_checkpoint", trainable, frozen, nominal=True)
        files.make_folder(target)
        with contextlib.ExitStack() as pending:
            for path in made.iterdir():
                with path.open("rb") as source:
                    copy = pending.enter_context(files.replacing(target / path.name))
                    shutil.copyfileobj(source, copy)
                    copy.flush()
        # An app would load what an earlier export left beside the new checkpoint.
        for name in _OPTIONAL.difference(path.name for path in made.iterdir()):
            (target / name).unlink(missing_ok=True)


def _convert(graph: ModelProto, path: Path) -> None:
    settings = api.options(graph)
    settings.optimized_model_filepath = str(path)
    settings.add_session_config_entry("session.save_model_format", "ORT")
    try:
        api.ort.InferenceSession(graph.SerializeToString(), settings, ["CPUExecutionProvider"])
    except api.FAILURES as error:
        raise ModelError(f"The runtime cannot write {path.name}: {api.explain(error)}") from error
