"""The least and greatest number that a value can hold, whatever the inputs and the weights."""

import math
from collections.abc import Callable

import numpy as np

from ortlab.autodiff.recording import Call, Recorder
from ortlab.autodiff.values import BOOL, Value

Interval = tuple[float, float]
ANY, UNIT = (-math.inf, math.inf), (0.0, 1.0)
# Operators that copy entries of their first input.
MOVES = frozenset(
    "Reshape Flatten Squeeze Unsqueeze Transpose Slice Gather GatherElements GatherND Expand Tile Split "
    "DepthToSpace SpaceToDepth Compress".split()
)
# And those that choose among them, or average them.
AVERAGES = frozenset("ReduceMean ReduceMax ReduceMin GlobalAveragePool GlobalMaxPool MaxPool TopK".split())
_OF_RESULT = {
    **dict.fromkeys(["Sigmoid", "Softmax", "HardSigmoid", "Hardmax"], UNIT),
    **dict.fromkeys(["Exp", "Softplus", "Sqrt"], (0.0, math.inf)),
    **dict.fromkeys(["Tanh", "Erf", "Softsign", "Sin", "Cos"], (-1.0, 1.0)),
}
_DEEPEST = 48


class Bounds:
    """`is_share` says whether a quotient or the like is a part over its whole, which no interval shows."""

    def __init__(self, g: Recorder, is_share: Callable[[Value, Call], object]) -> None:
        self._is_share = is_share
        self._g, self._found, self._depth = g, dict[Value, Interval](), 0

    def __call__(self, value: Value) -> Interval:
        if value not in self._found:
            if self._depth > _DEEPEST:
                return ANY
            self._depth += 1
            low, high = self._of(value)
            self._depth -= 1
            self._found[value] = ANY if math.isnan(low) or math.isnan(high) else (low, high)
        return self._found[value]

    def _of(self, value: Value) -> Interval:
        if value.constant is not None:
            return (float(value.constant.min()), float(value.constant.max())) if value.constant.size else ANY
        call = self._g.call_of(value)
        op, inputs, form = call
        if op in ("Div", "Mul", "Exp", "LpNormalization") and self._is_share(value, call):
            return UNIT
        if op in _OF_RESULT:
            return _OF_RESULT[op]
        if op == "Cast" and inputs[0].dtype == BOOL:
            return UNIT
        if op in MOVES or op in AVERAGES or (op == "Resize" and form.get("mode") != "cubic"):
            return self(inputs[0])
        if op == "AveragePool":
            return _hull(self(inputs[0]), (0.0, 0.0))
        if op in ("Concat", "Mean", "Where"):
            return _hull(*map(self, inputs[op == "Where" :]))
        if op in ("If", "Loop", "Scan"):
            return self._of_body(value, call)
        if op.startswith("ai.onnx.ml::") and op.endswith("Classifier"):
            return UNIT if form.get("post_transform") in ("LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO") else ANY
        return self._arithmetic(call)

    def _arithmetic(self, call: Call) -> Interval:
        op, inputs, _ = call
        if op in ("Add", "Sum", "Max", "Min"):
            join: Callable[..., float] = {"Max": max, "Min": min}.get(op, sum)
            lows, highs = zip(*map(self, inputs), strict=True)
            return join(lows), join(highs)
        if op not in ("Sub", "Neg", "Mul", "Div", "Reciprocal", "Relu", "Abs", "Clip", "Pow"):
            return ANY
        low, high = self(inputs[0])
        if op == "Sub":
            return low - self(inputs[1])[1], high - self(inputs[1])[0]
        if op == "Mul":
            a, b = _product((low, high), self(inputs[1]))
            return (max(a, 0), b) if inputs[0] is inputs[1] else (a, b)
        if op in ("Div", "Reciprocal"):
            least, most = self(inputs[-1])
            return (
                _product((low, high) if op == "Div" else (1, 1), (1 / most, 1 / least)) if least > 0 else ANY
            )
        if op == "Clip":
            limits = [*inputs[1:], None, None]
            for limit, choose in zip(limits, (max, min), strict=False):
                if limit is not None:
                    low, high = choose(low, self(limit)[0]), choose(high, self(limit)[1])
            return low, high
        if op == "Pow":
            if 0 <= low <= high <= 1 and self(inputs[1])[0] >= 0:
                return UNIT
            return (0.0, math.inf) if low >= 0 or self(inputs[1]) == (2, 2) else ANY
        return {
            "Neg": (-high, -low),
            "Relu": (max(low, 0), max(high, 0)),
            "Abs": (max(low, 0), max(-low, high)),
        }[op]

    def _of_body(self, value: Value, call: Call) -> Interval:
        assert value.node is not None
        at = value.node.outputs.index(value)
        if call.op == "If":
            return _hull(*(self(body.outputs[at]) for body in call.attributes.values()))
        last = self(call.attributes["body"].outputs[at + (call.op == "Loop")])
        carried = call.inputs[2:] if call.op == "Loop" else call.inputs[: -call.attributes["num_scan_inputs"]]
        return _hull(last, self(carried[at])) if at < len(carried) else last


def _hull(*intervals: Interval) -> Interval:
    return min(low for low, _ in intervals), max(high for _, high in intervals)


def _product(a: Interval, b: Interval) -> Interval:
    with np.errstate(invalid="ignore"):
        corners = np.nan_to_num(np.outer(a, b), nan=0.0, posinf=np.inf, neginf=-np.inf)
    return float(corners.min()), float(corners.max())
