"""Checks the gradient of a whole graph against finite differences."""

import warnings

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import ortlab
from support import run_plain


def gradients(model, feeds, learning, cotangents, free=(), device="cpu"):
    """Through the public calls: sum(output * cotangent) in training, the outputs, and that sum's gradient.

    The inputs become stored tensors, except those in `free`. Each of `learning` is also added to the
    loss, times zero, so that one with a zero gradient can be unfrozen too. The gradient of the cotangent
    `name*` is that output as the training graph computes it, after all rewrites.
    """
    model = onnx.ModelProto.FromString(model.SerializeToString())
    graph, terms = model.graph, []
    stored = {name: a for name, a in feeds.items() if name not in free}
    stored["nought"] = np.float32(0)
    stored |= {f"{name}*": np.asarray(c, np.float32) for name, c in cotangents.items()}
    graph.initializer.extend(numpy_helper.from_array(np.asarray(a), name) for name, a in stored.items())
    graph.node.extend(helper.make_node("Mul", [name, f"{name}*"], [f"{name}**"]) for name in cotangents)
    graph.node.extend(helper.make_node("Mul", [name, "nought"], [f"{name}**"]) for name in learning)
    for name in [f"{name}**" for name in (*cotangents, *learning)]:
        terms.append(f"sum of {name}")
        graph.node.append(helper.make_node("ReduceSum", [name], terms[-1:], keepdims=0))
    graph.node.append(helper.make_node("Sum", terms, ["total"]))
    graph.output.append(helper.make_tensor_value_info("total", TensorProto.FLOAT, []))
    if all(entry.domain for entry in model.opset_import):
        model.opset_import.append(helper.make_opsetid("", 20))
    with warnings.catch_warnings(action="ignore"):
        loaded = ortlab.load(model).freeze().unfreeze(*learning, *(f"{name}*" for name in cotangents))
    session = ortlab.Session(loaded, ortlab.losses.InGraph("total"), threads=1, device=device)
    inputs = {name: feeds[name] for name in free}
    found = session.gradients(inputs)
    outputs = session.predict(inputs)
    names = [*learning, *(f"{name}*" for name in cotangents)]
    return session.step(inputs), outputs, {name: found[loaded.parameters[name].name] for name in names}


def in_float64(model):
    """ONNX's reference evaluator, which shares no code with the runtime or with ortlab."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    _widen(model.graph)
    evaluator = ReferenceEvaluator(model)

    def run(feeds):
        wide = {name: a.astype(np.float64) if a.dtype == np.float32 else a for name, a in feeds.items()}
        return dict(zip(evaluator.output_names, evaluator.run(None, wide), strict=True))

    return run


def _widen(graph):
    for entry in (*graph.input, *graph.output):
        if entry.type.tensor_type.elem_type == TensorProto.FLOAT:
            entry.type.tensor_type.elem_type = TensorProto.DOUBLE
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for attribute in attributes:
        if attribute.HasField("g"):
            _widen(attribute.g)
        if attribute.name == "to" and attribute.i == TensorProto.FLOAT:
            attribute.i = TensorProto.DOUBLE
    for tensor in (*graph.initializer, *(attribute.t for attribute in attributes)):
        if tensor.data_type == TensorProto.FLOAT:
            tensor.CopyFrom(
                numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float64), tensor.name)
            )


def in_runtime(model):
    names = [output.name for output in model.graph.output]

    def run(feeds):
        narrow = {
            name: np.asarray(a, np.float32) if a.dtype == np.float64 else a for name, a in feeds.items()
        }
        return dict(zip(names, run_plain(model, **narrow), strict=True))

    return run


def disagreement(run, feeds, name, gradient, cotangents, steps, tolerance, directions=3):
    """None if `gradient` gives the slope of sum(output * cotangent) along random directions.

    The tolerance is relative to the gradient's own size. Beyond it, only rounding is allowed for: the
    oracle's over the step, and float32's on the cotangents.
    """

    def total(direction, step):
        with np.errstate(all="ignore"):
            outputs = run({**feeds, name: np.asarray(feeds[name].astype(np.float64) + step * direction)})
        terms = {out: np.asarray(outputs[out], np.float64) * c for out, c in cotangents.items()}
        rounding = sum(np.finfo(outputs[out].dtype).eps * np.linalg.norm(terms[out]) for out in terms)
        return sum(map(np.sum, terms.values())), rounding

    if not np.isfinite(gradient).all():
        return f"the gradient of {name} is not finite"
    floor = 1e-6 * sum(map(np.linalg.norm, cotangents.values()))
    for seed in range(directions):
        direction = np.random.default_rng(seed).standard_normal(gradient.shape)
        analytic, slopes = np.sum(gradient * direction), []
        for step in steps:
            (ahead, rounding), (behind, _) = total(direction, step), total(direction, -step)
            slopes.append((ahead - behind) / (2 * step))
            allowed = min(floor + 4 * rounding / step, tolerance) + tolerance * np.linalg.norm(gradient)
            if abs(analytic - slopes[-1]) <= allowed:
                break
        else:
            return f"{name}: the gradient gives {analytic:.6g}, and differences {slopes}"
    return None
