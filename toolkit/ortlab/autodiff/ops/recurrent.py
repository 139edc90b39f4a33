"""RNN, GRU and LSTM, each as a Scan over its cell."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ortlab.autodiff.builder import Builder
from ortlab.autodiff.ops.scan import scan
from ortlab.autodiff.rules import lowers
from ortlab.autodiff.tensors import (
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
    """One direction of a layer. Each method takes the step's projected input and returns the new states."""

    g: Builder
    r: Value
    r_bias: Value
    peepholes: Value | None
    activations: list[Activation]
    clip: float | None
    linear_before_reset: int
    input_forget: int

    def gate(self, which: int, x: Value) -> Value:
        return self.activations[which](x if self.clip is None else self.g.Clip(x, -self.clip, self.clip))

    def RNN(self, x: Value, h: Value) -> list[Value]:
        return [self.gate(0, x + self.g.Gemm(h, self.r, self.r_bias, transB=1))]

    def GRU(self, x: Value, h: Value) -> list[Value]:
        g = self.g
        xz, xr, xh = chunks(g, x, 3)
        hz, hr, hh = chunks(g, g.Gemm(h, self.r, self.r_bias, transB=1), 3)
        z, reset = self.gate(0, xz + hz), self.gate(0, xr + hr)
        if self.linear_before_reset:
            hh = reset * hh
        else:
            hh = g.Gemm(reset * h, chunks(g, self.r, 3, 0)[2], chunks(g, self.r_bias, 3, 0)[2], transB=1)
        return [(1 - z) * self.gate(1, xh + hh) + z * h]

    def LSTM(self, x: Value, h: Value, c: Value) -> list[Value]:
        g = self.g
        i, o, f, candidate = chunks(g, x + g.Gemm(h, self.r, self.r_bias, transB=1), 4)
        peep = chunks(g, self.peepholes, 3) if self.peepholes else None
        i = self.gate(0, i + peep[0] * c if peep else i)
        f = 1 - i if self.input_forget else self.gate(0, f + peep[2] * c if peep else f)
        c = f * c + i * self.gate(1, candidate)
        return [self.gate(0, o + peep[1] * c if peep else o) * self.activations[2](c), c]


def _step(g: Builder, cell: Callable[..., list[Value]], carried: int, *inputs: Value) -> list[Value]:
    states, (x, *live) = inputs[:carried], inputs[carried:]
    new = cell(x, *states)
    if not live:
        return [*new, new[0]]
    kept = [g.Where(live[0], fresh, old) for fresh, old in zip(new, states, strict=True)]
    return [*kept, g.Where(live[0], new[0], 0.0)]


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
            biases = chunks(g, g.Gather(b, side), 2) if b else [g.ConstantOfShape([g.dim(r, 1)])] * 2
            own = functions[side * len(usual) :]
            cell = _Cell(
                g,
                g.Gather(r, side),
                biases[1],
                peepholes and g.Gather(peepholes, side),
                own,
                clip,
                linear_before_reset,
                input_forget,
            )
            sequences = [x @ g.Transpose(g.Gather(w, side)) + biases[0]]
            if lengths is not None:
                sequences.append(along(g, arange(g, g.dim(x, 0)), 0, 3) < along(g, g.as_int(lengths), 1, 3))
            starts = [g.Gather(state, side) if state else zeros for state in (h, c)[:carried]]
            step = functools.partial(_step, g, getattr(cell, op), carried)
            last, (y,) = scan(g, step, starts, [flip(g, each) if backwards else each for each in sequences])
            if lengths is not None:
                last = [state * along(g, g.as_float(lengths > 0), 0, 2) for state in last]
            outputs.append([flip(g, y) if backwards else y, *last])
        ys, *states = zip(*outputs, strict=True)
        y = move_axis(g, stack(g, ys, 1), 2, 0 if layout else 2)
        return [y, *(stack(g, parts, layout) for parts in states)]


_recurrent("RNN", ["Tanh"], 1)
_recurrent("GRU", ["Sigmoid", "Tanh"], 1)
_recurrent("LSTM", ["Sigmoid", "Tanh", "Tanh"], 2)
