"""RNN, GRU and LSTM, each as a Scan over its cell."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ortlab.autodiff.builder import Builder
from ortlab.autodiff.ops.scan import Scanned, scan
from ortlab.autodiff.rules import lowers
from ortlab.autodiff.tensors import (
    Gradients,
    along,
    arange,
    chunks,
    flip,
    move_axis,
    stack,
)
from ortlab.autodiff.values import Unsupported, Value

Activation = Callable[[Value], Value]
# The runtime's default alpha and beta, where an activation takes them.
_DEFAULTS: dict[str, dict[str, float]] = {
    "Relu": {}, "Tanh": {}, "Sigmoid": {}, "Softsign": {}, "Softplus": {},
    "Affine": {"alpha": 1.0, "beta": 0.0},
    "ScaledTanh": {"alpha": 1.0, "beta": 1.0},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "LeakyRelu": {"alpha": 0.01},
    "ThresholdedRelu": {"alpha": 1.0},
    "Elu": {"alpha": 1.0},
}  # fmt: skip


def _activate(g: Builder, op: str, form: dict[str, float], x: Value) -> Value:
    if op == "Affine":
        return form["alpha"] * x + form["beta"]
    if op == "ScaledTanh":
        return form["alpha"] * g.Tanh(form["beta"] * x)
    return g.op(op, [x], form)[0]


def _activations(
    g: Builder, names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[Activation]:
    given = {"alpha": iter(alphas), "beta": iter(betas)}
    spelled = {op.lower(): op for op in _DEFAULTS}
    made: list[Activation] = []
    for name in names:
        if (op := spelled.get(name.lower())) is None:
            raise Unsupported(f"its activation is '{name}'")
        form = {key: next(given[key], default) for key, default in _DEFAULTS[op].items()}
        made.append(functools.partial(_activate, g, op, form))
    return made


@dataclass
class _Cell:
    """One direction of a layer.

    Each method takes the step's inputs and states. It returns the new states, and then what the gradient
    should not compute again. The last input is the one that the recurrent product is added to.
    """

    g: Builder
    r: Value
    turned: Value  # `r` transposed. Either kernel call is then the faster one.
    r_bias: Value
    peepholes: Value | None
    functions: list[Activation]
    clip: float | None
    linear_before_reset: int
    input_forget: int

    def gate(self, which: int, x: Value) -> Value:
        return self.functions[which](x if self.clip is None else self.g.Clip(x, -self.clip, self.clip))

    def plus_product(self, x: Value, h: Value) -> Value:
        """The gradient of `r` is left to `_with_weight_gradient`."""
        g, r = self.g, self.g.detach(self.r)
        return g.as_one(lambda: g.Gemm(h, self.turned, x), [x, h], lambda dy: [dy, lambda: g.Gemm(dy, r)])

    def RNN(self, x: Value, h: Value) -> list[Value]:
        return [self.gate(0, self.plus_product(x, h))]

    def GRU(self, *inputs: Value) -> list[Value]:
        g, (candidate, x, h) = self.g, inputs
        size = g.dim(h, 1)
        both, own = g.op("Split", [mixed := self.plus_product(x, h), [2 * size, size]], {"axis": 1}, 2)
        z, reset = chunks(g, gates := self.gate(0, both), 2)
        if self.linear_before_reset:
            own = reset * own
        else:
            own = g.Gemm(reset * h, chunks(g, self.r, 3, 0)[2], chunks(g, self.r_bias, 3, 0)[2], transB=1)
        new = self.gate(1, candidate + own)
        return [new + z * (h - new), mixed, gates, new]

    def LSTM(self, x: Value, h: Value, c: Value) -> list[Value]:
        g, mixed, size = self.g, self.plus_product(x, h), self.g.dim(h, 1)
        if self.peepholes is None:
            three, candidate = g.op("Split", [mixed, [3 * size, size]], {"axis": 1}, 2)
            kept = [self.gate(0, three)]
            i, o, f = chunks(g, kept[0], 3)
        else:
            (i, o, f, candidate), peep = chunks(g, mixed, 4), chunks(g, self.peepholes, 3)
            i, f, kept = self.gate(0, i + peep[0] * c), self.gate(0, f + peep[2] * c), [mixed]
        c = (1 - i if self.input_forget else f) * c + i * (candidate := self.gate(1, candidate))
        o = o if self.peepholes is None else self.gate(0, o + peep[1] * c)
        return [o * (squashed := self.functions[2](c)), c, *kept, candidate, squashed]


def _step(
    g: Builder, cell: Callable[..., list[Value]], carried: int, masked: bool, *inputs: Value
) -> list[Value]:
    states, sequences = inputs[:carried], inputs[carried : len(inputs) - masked]
    results = cell(*sequences, *states)
    new, kept = results[:carried], results[carried:]
    if not masked:
        return [*new, new[0], *kept]
    held = [g.Where(inputs[-1], fresh, old) for fresh, old in zip(new, states, strict=True)]
    return [*held, g.Where(inputs[-1], new[0], 0.0), *kept]


def _with_weight_gradient(g: Builder, x: Value, r: Value, states: Callable[[], Value]) -> Value:
    """`x`, to which each step adds its state times `r`. One product over all steps gives `r`'s gradient."""

    def backward(dx: Value) -> Gradients:
        return dx, lambda: g.Gemm(g.Flatten(dx, axis=2), g.Flatten(states(), axis=2), transA=1)

    return g.as_one(lambda: g.detach(x), [x, r], backward)


def _projected(g: Builder, x: Value, w: Value, bias: Value) -> Value:
    y = g.Gemm(g.Flatten(x, axis=2), w, bias, transB=1)
    return g.Reshape(y, [g.dim(x, 0), g.dim(x, 1), g.dim(w, 0)], allowzero=1)


def _inputs(g: Builder, op: str, x: Value, w: Value, biases: Sequence[Value]) -> list[Value]:
    """Of all steps at once. A GRU's candidate must stay apart from its recurrent product."""
    if op != "GRU":
        return [_projected(g, x, w, biases[0] + biases[1])]
    *gates, candidate = chunks(g, w, 3, 0)
    *of_gates, of_candidate = chunks(g, biases[0], 3)
    both = _projected(g, x, g.Concat(*gates, axis=0), g.Concat(*of_gates, axis=0))
    return [
        _projected(g, x, candidate, of_candidate),
        g.Pad(both, [0, g.dim(candidate, 0)], None, [2]) + biases[1],
    ]


def _side(g: Builder, x: Value, side: int, sides: int) -> Value:
    return g.Gather(x, side) if sides > 1 else g.Squeeze(x, [0])


def _recurrent(op: str, usual: list[str], carried: int) -> None:
    @lowers(op, always=True)  # The runtime has no `layout`.
    def rule(
        g: Builder,
        x: Value,
        w: Value,
        r: Value,
        b: Value | None = None,
        lengths: Value | None = None,
        h: Value | None = None,
        c: Value | None = None,
        peepholes: Value | None = None,
        *,
        activation_alpha: Sequence[float] = (),
        activation_beta: Sequence[float] = (),
        activations: Sequence[str] = (),
        clip: float | None = None,
        direction: str = "forward",
        hidden_size: int = 0,
        input_forget: int = 0,
        layout: int = 0,
        linear_before_reset: int = 0,
    ) -> Any:
        if not layout and not g.follows(x, w, r, b, h, c, peepholes):
            return NotImplemented
        x, h, c = (move_axis(g, value, 0, 1) if value and layout else value for value in (x, h, c))  # type: ignore[assignment]
        functions = _activations(g, activations or usual * 2, activation_alpha, activation_beta)
        sides = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
        zeros = g.ConstantOfShape([g.dim(x, 1), g.dim(r, 2)])
        outputs = []
        for side, backwards in enumerate(sides):
            own_w, own_r, own_b, peep, *starts = (
                each and _side(g, each, side, len(sides)) for each in (w, r, b, peepholes, *(h, c)[:carried])
            )
            assert own_w is not None and own_r is not None
            biases = chunks(g, own_b, 2) if own_b else [g.ConstantOfShape([g.dim(r, 1)])] * 2
            with g.tracked(False):
                turned = g.Transpose(own_r)
            own = functions[side * len(usual) :]
            cell = _Cell(g, own_r, turned, biases[1], peep, own, clip, linear_before_reset, input_forget)
            steps = flip(g, x) if backwards else x
            sequences = _inputs(g, op, steps, own_w, biases)
            scanned: list[Scanned] = []
            sequences[-1] = _with_weight_gradient(
                g,
                sequences[-1],
                own_r,
                lambda made=scanned: made[0].incoming[0],  # type: ignore[misc]
            )
            if lengths is not None:
                live = along(g, arange(g, g.dim(x, 0)), 0, 3) < along(g, g.as_int(lengths), 1, 3)
                sequences.append(flip(g, live) if backwards else live)
            # So that the body knows its states to have the shape of its inputs.
            states = [g.Reshape(start, g.Shape(zeros), allowzero=1) if start else zeros for start in starts]
            step = functools.partial(_step, g, getattr(cell, op), carried, lengths is not None)
            scanned.append(scan(g, step, states, sequences))
            last, (y, *_), _ = scanned[0]
            if lengths is not None:
                last = [state * along(g, g.as_float(lengths > 0), 0, 2) for state in last]
            outputs.append([flip(g, y) if backwards else y, *last])
        ys, *finals = zip(*outputs, strict=True)
        y = move_axis(g, stack(g, ys, 1), 2, 0 if layout else 2)
        return [y, *(stack(g, parts, layout) for parts in finals)]


_recurrent("RNN", ["Tanh"], 1)
_recurrent("GRU", ["Sigmoid", "Tanh"], 1)
_recurrent("LSTM", ["Sigmoid", "Tanh", "Tanh"], 2)
