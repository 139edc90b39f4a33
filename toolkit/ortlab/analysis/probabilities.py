"""Proves that a value holds probabilities, however they are spelled, and finds their logarithms.

A loss on those is exact, and has a gradient even where a probability rounds to 0 or 1.
"""

import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from ortlab.analysis.axis_flow import AxisFlow
from ortlab.analysis.bounds import AVERAGES, MOVES, Bounds
from ortlab.autodiff.recording import Call, Recorder
from ortlab.autodiff.tensors import flip
from ortlab.autodiff.values import FLOAT, Value

_TINY = 1e-30  # Stands in for a probability of 0.
_SLACK = 1e-3  # Graphs add a small number to a probability before they take its logarithm.
_DEEPEST = 64
_SPREADING = ("Reshape", "Unsqueeze", "Expand", "Tile")
_JOINING = ("Sum", "Mean", "Concat", "Max", "Min")
_NEUTRAL = {"Add": 0.0, "Sub": 0.0, "Mul": 1.0, "Div": 1.0, "Max": -math.inf}
_LAYERS = ("MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum")


class Probabilities(NamedTuple):
    """What is known of a value that holds probabilities.

    Attributes:
        kind: "Softmax" for the shares of one whole, "Sigmoid" for independent ones, and "Range" where only
            their range is proved.
        log: Adds the nodes for log(p).
        log_rest: The same for log(1 - p).
        axis: For "Softmax", that of the classes, if they still have one.
        logits: What this is exactly the softmax or the sigmoid of, in the same shape.
        origin: The value that these were rearranged from, and whether they are 1 minus that.
    """

    kind: Literal["Softmax", "Sigmoid", "Range"]
    log: Callable[[], Value]
    log_rest: Callable[[], Value]
    axis: int | None = None
    logits: Value | None = None
    origin: tuple[Value, bool] | None = None


class Reader:
    def __init__(self, g: Recorder) -> None:
        self._g, self._bounds = g, Bounds(g, self._of_probabilities)
        self._found: dict[tuple[Value, bool], Probabilities | None] = {}
        self._depth = 0

    def probabilities(self, value: Value) -> Probabilities | None:
        return self._read(value, False)

    def logarithms(self, value: Value) -> Probabilities | None:
        """The probabilities that `value` holds the logarithms of."""
        return self._read(value, True)

    def taken_as_they_are(self, p: Value) -> Probabilities:
        g = self._g
        return Probabilities("Range", lambda: g.Log(g.Max(p, _TINY)), lambda: g.Log(g.Max(1 - p, _TINY)))

    def is_linear(self, value: Value, depth: int = 0) -> bool:
        """Whether a layer's result is passed on with no curve after it, which leaves it unbounded."""
        op, inputs, _ = self._g.call_of(self._unrounded(value))
        if op in _LAYERS:
            return not any(self._bounds(each)[0] >= 0 and self.probabilities(each) for each in inputs[:1])
        if depth > 12 or op not in (*MOVES, *AVERAGES, "Resize", "Concat", "Add", "Sub", "Mul", "Neg"):
            return False
        followed = inputs if op in ("Add", "Sub", "Mul") else inputs[:1]
        return any(self.is_linear(each, depth + 3 * (len(followed) > 1) + 1) for each in followed)

    def _read(self, value: Value, logarithmic: bool) -> Probabilities | None:
        if (value, logarithmic) not in self._found:
            if self._depth > _DEEPEST or value.constant is not None or value.dtype not in (FLOAT, 0):
                return None
            self._depth += 1
            inner = self._unrounded(value)
            call = self._g.call_of(inner)
            found = self._rearranged(inner, call, logarithmic) or (
                self._of_logarithms(inner, call) if logarithmic else self._of_probabilities(inner, call)
            )
            if found is None and not logarithmic:
                low, high = self._bounds(inner)
                if low >= 0 and high <= 1 + _SLACK:
                    found = self.taken_as_they_are(value)._replace(origin=(inner, False))
            self._depth -= 1
            self._found[value, logarithmic] = found
        return self._found[value, logarithmic]

    def _unrounded(self, value: Value) -> Value:
        """`value` without the steps that change nothing but its rounding."""
        while True:
            op, inputs, _ = self._g.call_of(value)
            if op == "DequantizeLinear" and (codes := self._g.call_of(inputs[0])).op == "QuantizeLinear":
                value = codes.inputs[0]
            elif (op == "Abs" and self._bounds(inputs[0])[0] >= 0) or (op in _JOINING and len(inputs) == 1):
                value = inputs[0]
            elif op in _NEUTRAL and (other := _beside(inputs, op, _NEUTRAL[op])):
                value = other
            else:
                return value

    def _rearranged(self, value: Value, call: Call, logarithmic: bool) -> Probabilities | None:
        g, (op, inputs, form) = self._g, call
        if op == "Concat":
            parts = [self._read(part, logarithmic) for part in inputs]
            return self._joined([part for part in parts if part], value, form["axis"]) if all(parts) else None
        if op not in MOVES or not (inner := self._read(inputs[0], logarithmic)):
            return None
        outputs = value.node.outputs if op == "Split" and value.node else [value]

        def moved(make: Callable[[], Value]) -> Callable[[], Value]:
            return lambda: g.op(op, [make(), *inputs[1:]], form, len(outputs))[outputs.index(value)]

        axis = None if inner.axis is None else self._axis_after(inputs[0], value, inner.axis)
        reshaped = op in ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
        same = reshaped and value.shape is not None and value.shape == inputs[0].shape
        return Probabilities(
            inner.kind,
            moved(inner.log),
            moved(inner.log_rest),
            axis,
            inner.logits if same else None,
            inner.origin if reshaped else None,
        )

    def _axis_after(self, x: Value, y: Value, axis: int) -> int | None:
        if x.shape is None or y.shape is None or y.node is None:
            return None
        flow = AxisFlow(self._g.symbols)
        flow.follow("classes", x, axis % x.rank)
        flow.run([x], [y.node], [y])
        place = flow.places(y).get("classes")
        return place.axis if place and flow.resolve(y.shape[place.axis]) == x.shape[axis] else None

    def _joined(self, parts: list[Probabilities], value: Value, axis: int) -> Probabilities:
        g, kinds, axes = self._g, {part.kind for part in parts}, {part.axis for part in parts}
        joined = Probabilities(
            kinds.pop() if len(kinds) == 1 else "Range",
            lambda: g.Concat(*(part.log() for part in parts), axis=axis),
            lambda: g.Concat(*(part.log_rest() for part in parts), axis=axis),
            axes.pop() if len(axes) == 1 else None,
        )
        first, last = parts[0].origin, parts[-1].origin
        opposite = len(parts) == 2 and first and last and first[0] is last[0] and first[1] != last[1]
        if opposite and (value.shape is None or not isinstance(size := value.shape[axis], int) or size == 2):
            return joined._replace(kind="Softmax", axis=axis)  # [1 - p, p]
        return joined

    def _of_probabilities(self, value: Value, call: Call) -> Probabilities | None:
        op, inputs, form = call
        if op == "Softmax":
            return self._softmax(inputs[0], form.get("axis", -1))
        if op == "Sigmoid":
            return self._sigmoid(inputs[0])
        if op == "Exp":
            return self.logarithms(inputs[0])
        if op == "LpNormalization" and form.get("p") == 1:
            return self._shares(inputs[0], form.get("axis", -1))
        if op == "Sub" and _is(inputs[0], 1) and (other := self.probabilities(inputs[1])):
            origin = other.origin or (self._unrounded(inputs[1]), False)
            kind = other.kind if other.kind == "Sigmoid" else "Range"
            return Probabilities(kind, other.log_rest, other.log, origin=(origin[0], not origin[1]))
        if op in ("Clip", "Max", "Min"):
            return self._clipped(call)
        return self._quotient(*found) if (found := self._fraction(call)) else None

    def _of_logarithms(self, value: Value, call: Call) -> Probabilities | None:
        op, inputs, form = call
        if op == "LogSoftmax":
            return self._softmax(inputs[0], form.get("axis", -1))
        if op == "Log":
            return self.probabilities(inputs[0])
        if op == "Neg" and (inner := self._g.call_of(inputs[0])).op == "Softplus":
            negated = self._g.call_of(inner.inputs[0])
            return self._sigmoid(negated.inputs[0]) if negated.op == "Neg" else None
        if op == "Sub" and (axis := self._log_sum_exp_axis(*inputs)) is not None:
            return self._softmax(inputs[0], axis)
        return None

    def _softmax(self, scores: Value, axis: int) -> Probabilities:
        return self._distribution(lambda: scores, scores, axis)._replace(logits=self._unshifted(scores, axis))

    def _distribution(self, scores: Callable[[], Value], like: Value, axis: int) -> Probabilities:
        g = self._g

        def log() -> Value:
            return g.LogSoftmax(scores(), axis=axis)

        def log_rest() -> Value:
            if like.shape and like.shape[axis] == 2:
                return flip(g, log(), axis)
            return g.Log(g.Max(1 - g.Exp(log()), 1e-12))

        return Probabilities("Softmax", log, log_rest, axis)

    def _unshifted(self, scores: Value, axis: int) -> Value:
        """A softmax that is spelled out first subtracts the greatest score."""
        op, inputs, _ = self._g.call_of(scores)
        if op == "Sub" and self._reduction_axis(inputs[1], inputs[0], ("ReduceMax",), axis) is not None:
            return self._unshifted(inputs[0], axis)
        return scores

    def _sigmoid(self, score: Value, negated: bool = False) -> Probabilities:
        g, (op, inputs, _) = self._g, self._g.call_of(score)
        if op == "Neg":
            return self._sigmoid(inputs[0], not negated)
        rising, falling = (lambda: -g.Softplus(-score)), (lambda: -g.Softplus(score))
        if negated:
            return Probabilities("Sigmoid", falling, rising, origin=(score, True))
        return Probabilities("Sigmoid", rising, falling, logits=score, origin=(score, False))

    def _clipped(self, call: Call) -> Probabilities | None:
        g, (op, inputs, _) = self._g, call
        if op == "Clip":
            p, (low, high) = inputs[0], (*inputs, None, None)[1:3]
        else:
            p, limit = sorted(inputs[:2], key=lambda each: each.constant is not None)
            low, high = (limit, None) if op == "Max" else (None, limit)
        limits = [default if each is None else _number(each) for each, default in ((low, 0.0), (high, 1.0))]
        if len(inputs) > 2 + (op == "Clip") or None in limits or not (inner := self.probabilities(p)):
            return None
        least, most = (min(max(limit or 0.0, 0.0), 1.0) for limit in limits)
        if not least < most:
            return None

        def within(make: Callable[[], Value], a: float, b: float) -> Callable[[], Value]:
            return lambda: g.Clip(make(), math.log(a) if a else None, math.log(b) if b < 1 else None)

        if (least, most) == (0, 1):
            return inner
        return Probabilities(
            inner.kind,
            within(inner.log, least, most),
            within(inner.log_rest, 1 - most, 1 - least),
            inner.axis,
        )

    def _fraction(self, call: Call) -> tuple[Value, Value] | None:
        op, inputs, _ = call
        if op == "Div":
            return inputs[0], inputs[1]
        if op == "Reciprocal" or (op == "Pow" and _is(inputs[1], -1)):
            return self._g.tensor(1.0), inputs[0]
        for top, inverse in (inputs, inputs[::-1]) if op == "Mul" else ():
            while (inner := self._g.call_of(inverse)).op == "Expand":
                inverse = inner.inputs[0]
            if inner.op != "Mul" and (found := self._fraction(inner)) and _is(found[0], 1):
                return top, found[1]
        return None

    def _quotient(self, top: Value, bottom: Value) -> Probabilities | None:
        g, top = self._g, self._unrounded(top)
        op, inputs, _ = g.call_of(bottom)
        power = _beside(inputs, op, 1.0) if op == "Add" else None
        if power and (exp := g.call_of(power)).op == "Exp" and (_is(top, 1) or top is power):
            return self._sigmoid(exp.inputs[0], negated=top is not power)  # Such as 1 / (1 + exp(-z)).
        total, guarded = self._unguarded(bottom)
        whole, (op, inputs, _) = top, g.call_of(top)
        if (
            guarded and op == "Add" and self._tests_for_zero(inputs[1])
        ):  # Parts that are all 0 get equal shares.
            top = inputs[0]
        axis = self._reduction_axis(total, top, ("ReduceSum", "ReduceL1"))
        if axis is None or not (shares := self._shares(top, axis)):
            return None
        if not guarded:
            return shares
        scores = self._log_of(top)
        exact = self.taken_as_they_are(whole / bottom)
        return exact._replace(kind="Softmax", axis=axis, log=lambda: scores() - g.Log(g.Max(bottom, _TINY)))

    def _unguarded(self, total: Value) -> tuple[Value, bool]:
        """A divisor without what keeps it from 0, and whether there was such a thing."""
        op, inputs, _ = self._g.call_of(total)
        if op == "Expand":
            return self._unguarded(inputs[0])
        if op in ("Add", "Max", "Clip") and len(inputs) >= 2:
            for own, guard in (inputs[:2], inputs[1::-1]):
                if self._tests_for_zero(guard) or 0 < (_number(guard) or 0) <= _SLACK:
                    return own, True
        if op == "Where" and self._g.call_of(inputs[0]).op == "Equal" and inputs[1].constant is not None:
            return inputs[2], True
        return total, False

    def _tests_for_zero(self, value: Value) -> bool:
        op, inputs, _ = self._g.call_of(value)
        if op == "Mul" and inputs[1].constant is not None:
            op, inputs, _ = self._g.call_of(inputs[0])
        return op == "Cast" and self._g.call_of(inputs[0]).op in ("Equal", "Not")

    def _shares(self, parts: Value, axis: int) -> Probabilities | None:
        """`parts` over their sum."""
        parts = self._unrounded(parts)
        if (call := self._g.call_of(parts)).op == "Exp":
            return self._softmax(call.inputs[0], axis)
        if self._bounds(parts)[0] < 0 and not self.probabilities(parts):
            return None
        return self._distribution(self._log_of(parts), parts, axis)

    def _log_of(self, parts: Value) -> Callable[[], Value]:
        if (call := self._g.call_of(parts)).op == "Exp":
            return lambda: call.inputs[0]
        return (self.probabilities(parts) or self.taken_as_they_are(parts)).log

    def _log_sum_exp_axis(self, scores: Value, total: Value) -> int | None:
        if (axis := self._reduction_axis(total, scores, ("ReduceLogSumExp",))) is not None:
            return axis
        op, inputs, _ = self._g.call_of(self._unspread(total))
        if op == "Add":  # max + log(sum(exp(scores - max)))
            for peak, rest in (inputs, inputs[::-1]):
                shifted = self._exponent(rest)
                if not shifted or (sub := self._g.call_of(shifted[0])).op != "Sub":
                    continue
                if sub.inputs[0] is scores and self._unspread(sub.inputs[1]) is self._unspread(peak):
                    return shifted[1] if _broadcasts_along(total, scores, shifted[1]) else None
        found = self._exponent(total)
        return (
            found[1] if found and found[0] is scores and _broadcasts_along(total, scores, found[1]) else None
        )

    def _exponent(self, value: Value) -> tuple[Value, int] | None:
        """`z` and the axis, if `value` is log(sum(exp(z)))."""
        call = self._g.call_of(self._unspread(value))
        if call.op == "Log":
            call = self._g.call_of(self._unspread(self._unrounded(call.inputs[0])))
        elif call.op != "ReduceLogSum":
            return None
        if call.op not in ("ReduceSum", "ReduceLogSum") or (axis := _one_axis(call)) is None:
            return None
        exp = self._g.call_of(call.inputs[0])
        return (exp.inputs[0], axis) if exp.op == "Exp" else None

    def _unspread(self, value: Value) -> Value:
        while (call := self._g.call_of(value := self._unrounded(value))).op in _SPREADING:
            value = call.inputs[0]
        return value

    def _reduction_axis(
        self, total: Value, x: Value, ops: tuple[str, ...], wanted: int | None = None
    ) -> int | None:
        """The axis of `x` that `total` is reduced over, if it is spread back along that same axis."""
        call = self._g.call_of(self._unspread(total))
        if call.op not in ops or self._unrounded(call.inputs[0]) is not self._unrounded(x):
            return None
        if (axis := _one_axis(call)) is None or (wanted is not None and x.shape and (axis - wanted) % x.rank):
            return None
        while (spread := self._g.call_of(total)).op in ("Expand", "Tile"):
            total = spread.inputs[0]
        kept = total is self._unspread(total) and call.attributes.get("keepdims", 1)
        return axis if kept or _broadcasts_along(total, x, axis) else None


def _one_axis(call: Call) -> int | None:
    axes = call.inputs[1].constant if len(call.inputs) > 1 and call.inputs[1] is not None else None
    return int(axes.item()) if axes is not None and axes.size == 1 else None


def _broadcasts_along(total: Value, x: Value, axis: int) -> bool:
    if total.shape is None or x.shape is None or total.rank != x.rank:
        return False
    others = (pair for at, pair in enumerate(zip(total.shape, x.shape, strict=True)) if at != axis % x.rank)
    return not any(a != b and (a == 1 or (isinstance(a, int) and isinstance(b, int))) for a, b in others)


def _number(value: Value | None) -> float | None:
    """The one number that a constant holds."""
    array = None if value is None else value.constant
    return (
        float(array.flat[0]) if array is not None and array.size and (array == array.flat[0]).all() else None
    )


def _is(value: Value, number: float) -> bool:
    return _number(value) == number


def _beside(inputs: Sequence[Value], op: str, number: float) -> Value | None:
    """The other one of two operands, if one is just `number`."""
    for own, other in [inputs, inputs[::-1]][: 1 if op in ("Sub", "Div") else 2] if len(inputs) == 2 else ():
        if (
            _is(other, number)
            and all(size == 1 for size in other.sizes)
            and (own.shape is None or other.rank <= own.rank)
        ):
            return own
    return None
