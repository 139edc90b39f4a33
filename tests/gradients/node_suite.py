"""ONNX's own node test cases, as a gradient suite."""

import functools
import warnings
from collections import defaultdict

import numpy as np

import ortlab
from differences import disagreement, gradients, in_float64, in_runtime

# Float inputs that are indices, sizes or settings: for each operator, the first such input.
SETTINGS_FROM = {"Resize": 1, "Upsample": 1, "Dropout": 1, "Range": 0, "RoiAlign": 1, "MelWeightMatrix": 0}
# The reference evaluator lacks these, or mixes running statistics into BatchNorm's training mode.
NO_REFERENCE = {"Scatter", "BatchNormalization"}


@functools.cache
def collected():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        return collect_testcases(None)


@functools.cache
def cases():
    found = defaultdict(list)
    for case in collected():
        inputs, outputs = case.data_sets[0]
        if (
            len(case.model.graph.node) == 1
            and "_expanded" not in case.name
            and all(isinstance(a, np.ndarray | np.generic) for a in inputs)
        ):
            op = case.model.graph.node[0].op_type
            # Noise has no finite differences, and Scan's opset 8 has no oracle. Both are tested elsewhere.
            if (
                not case.name.startswith(("test_training_dropout", "test_bernoulli"))
                and case.name != "test_scan_sum"
                # The reference divides an overhanging window by the whole kernel. torch is the oracle there.
                and not case.name.endswith("count_include_pad_is_1_ceil_mode_is_True")
                and op != "DynamicQuantizeLinear"  # Its gradient passes straight through, on purpose.
                and _learning(case)
                and any(_is_float(a) for a in outputs)
            ):
                found[op].append(case)
    return dict(found)


def _is_float(array):
    return getattr(array, "dtype", None) == np.float32 and array.size


def _learning(case):
    (node,), inputs = case.model.graph.node, case.data_sets[0][0]
    slots = list(node.input)[: SETTINGS_FROM.get(node.op_type)]
    if node.op_type == "OneHot":
        slots = slots[2:]
    if node.op_type == "BatchNormalization":
        slots = slots[:3]
    named = dict(zip((entry.name for entry in case.model.graph.input), inputs, strict=True))
    return [name for name in slots if name and _is_float(named[name]) and np.isfinite(named[name]).all()]


def outcome(case, device="cpu"):
    """("right", ""), ("refused", message) or ("wrong", what)."""
    (node,), (inputs, outputs) = case.model.graph.node, case.data_sets[0]
    random, learning = np.random.default_rng(0), _learning(case)
    feeds = {entry.name: np.asarray(a) for entry, a in zip(case.model.graph.input, inputs, strict=True)}
    for name in learning:  # Off the ties, zeros and bounds where the cases like to sit.
        shrink = 0.9 if node.op_type in ("Acos", "Asin", "Atanh") else 1
        far = 100 if "zero_variance" in case.name else 1  # Close to that pole, float32 is all rounding.
        feeds[name] = np.asarray(
            shrink * feeds[name] + far * random.uniform(0.003, 0.03, feeds[name].shape), np.float32
        )
    if node.op_type in NO_REFERENCE:
        run, steps, tolerance = in_runtime(case.model), [1e-2, 3e-3, 1e-3], 5e-3
    else:
        run, steps, tolerance = in_float64(case.model), [1e-6, 1e-4, 1e-3], 1e-3
    with np.errstate(all="ignore"):
        expected = run(feeds)
    names = [entry.name for entry, a in zip(case.model.graph.output, outputs, strict=True) if _is_float(a)]
    names = names[:1] if node.op_type == "BatchNormalization" else names
    cotangents = {
        name: np.asarray(random.standard_normal(np.shape(expected[name])))
        for name in names
        if np.isfinite(expected[name]).all()
    }
    if not cotangents:
        return "infinite", ""
    try:
        _, results, found = gradients(case.model, feeds, learning, cotangents, device=device)
    except ortlab.Error as error:
        return "refused", str(error)
    for name in cotangents:
        if node.op_type not in NO_REFERENCE and (
            results[name].shape != np.shape(expected[name])
            or not np.allclose(results[name], expected[name], rtol=1e-3, atol=1e-3)
        ):
            return "wrong", f"the output {name} differs"
        if not np.allclose(found[f"{name}*"], expected[name], rtol=1e-3, atol=1e-3):
            return "wrong", f"the output {name} differs in the training graph"
    for name in learning:
        if problem := disagreement(run, feeds, name, found[name], cotangents, steps, tolerance, directions=2):
            return "wrong", problem
    return "right", ""
