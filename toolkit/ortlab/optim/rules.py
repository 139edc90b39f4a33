"""The built-in formulas, with torch's argument names and defaults."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any, ClassVar

import numpy as np

from ortlab.autodiff.builder import Builder
from ortlab.autodiff.values import Value
from ortlab.base.errors import UsageError, real_number, whole_number
from ortlab.base.typing import Decay, Rates
from ortlab.optim.base import Moments, Optimizer, Updated
from ortlab.runtime.optimizer import ADAMW, Recipe
from ortlab.runtime.optimizer import SGD as SGD_NODE

_BELOW_ONE = {"below": 1 - 1e-7}


class _BuiltIn(Optimizer):
    bounds: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "eps": {"least": 1e-37},  # Must survive float32, or a zero gradient gives 0 / 0.
        **dict.fromkeys(["momentum", "alpha"], _BELOW_ONE),
        **{name: {} for name in ("weight_decay", "lr_decay", "initial_accumulator_value")},
    }

    def state_kind(self) -> str:
        return type(self).__name__ if self._is_ours() else super().state_kind()

    def cannot_overflow(self, rate: float) -> bool:
        return self._is_ours() and self._decay() <= 10 and rate * max(self._decay(), 0.1) <= 1

    def recipe(self) -> Recipe | str:
        return self._recipe() if self._is_ours() else super().recipe()

    def _recipe(self) -> Recipe | str:
        return "its formula is neither SGD's nor AdamW's"

    def _is_ours(self) -> bool:
        """A user's subclass may have another formula."""
        return type(self).__module__ == __name__

    def _checked(self, name: str, value: Any) -> Any:
        if name == "betas":
            if not isinstance(value, tuple | list) or len(value) != 2:
                raise UsageError(f"betas must be two numbers, not {value!r}.")
            return tuple(real_number("betas", beta, below=_BELOW_ONE["below"]) for beta in value)
        if name == "nesterov":
            if value not in (True, False):
                raise UsageError(f"nesterov must be True or False, not {value!r:.60}.")
            return bool(value)
        return super()._checked(name, value)


def _with_penalty(gradient: Value, weight: Value, decay: float) -> Value:
    return gradient + decay * weight if decay else gradient


def _shrunk(weight: Value, lr: Value, decay: float) -> Value:
    return weight * (1 - lr * decay) if decay else weight


def _average(old: Value, new: Value, keep: float) -> Value:
    """The two shares add up to 1 in float32, which Adam's bias correction relies on."""
    return keep * old + float(1 - np.float32(keep)) * new


class SGD(_BuiltIn, name="SGD"):
    """Stochastic gradient descent: each weight `w` moves against its gradient `g`.

        g = g + weight_decay * w
        b = momentum * b + g
        w = w - lr * b

    It matches `torch.optim.SGD`, but has no `dampening` or `maximize`.

    Args:
        lr: The learning rate: a number, a schedule, or a dict of those by glob over weight names.
        momentum: The share of the last update that is kept.
        clip_norm: First scale all gradients down to this joint norm, as `clip_grad_norm_` does.
        weight_decay: The L2 penalty. A number, or a dict of numbers by glob.
        nesterov: Move by `g + momentum * b` in place of `b`. It needs a momentum.

    Example:
        >>> optimizer = ortlab.optim.SGD(0.1, momentum=0.9, nesterov=True)
        >>> data = ortlab.toys.points("blobs")
        >>> session = ortlab.Session(ortlab.toys.mlp([2, 2]), optimizer=optimizer)
        >>> session.fit(data, epochs=3).loss[-1] < session.history.loss[0]
        True
    """

    momentum: float = 0.0
    _: KW_ONLY
    weight_decay: Decay = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nesterov and not self.momentum:
            raise UsageError("nesterov needs a momentum above 0.")

    def init(self, g: Builder, weight: Value) -> dict[str, float]:
        return {"momentum": 0.0} if self.momentum else {}

    def update(
        self, g: Builder, weight: Value, gradient: Value, state: Moments, lr: Value, step: Value
    ) -> Updated:
        gradient = _with_penalty(gradient, weight, self.weight_decay)
        if not self.momentum:
            return weight - lr * gradient, {}
        velocity = self.momentum * state["momentum"] + gradient
        direction = gradient + self.momentum * velocity if self.nesterov else velocity
        return weight - lr * direction, {"momentum": velocity}

    def state_kind(self) -> str:
        return super().state_kind() + " with momentum" * bool(self.momentum)

    def _recipe(self) -> Recipe | str:
        if self.nesterov:
            return "neither node looks ahead, as Nesterov momentum does"
        if not self.momentum:
            return Recipe(SGD_NODE, {}, self.weight_decay)
        # With beta = 1 Adam's second moment stays 0, so that the update is the first moment over epsilon.
        scale = float(1 - np.float32(self.momentum))
        return Recipe(ADAMW, _adam_node(self.momentum, 1, scale, correct=False), self.weight_decay)


class _Adaptive(_BuiltIn):
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: Decay = 0.0

    def init(self, g: Builder, weight: Value) -> dict[str, float]:
        return {"mean": 0.0, "square": 0.0}

    def _moments(self, gradient: Value, state: Moments) -> Moments:
        return {
            "mean": _average(state["mean"], gradient, self.betas[0]),
            "square": _average(state["square"], gradient * gradient, self.betas[1]),
        }

    def _corrections(self, g: Builder, step: Value) -> tuple[Value, Value]:
        """Adam's bias corrections: the divisors of the first moment, and of the second moment's root."""
        return 1 - self.betas[0] ** step, g.Sqrt(1 - self.betas[1] ** step)

    def _move(
        self, g: Builder, weight: Value, gradient: Value, state: Moments, lr: Value, step: Value
    ) -> Updated:
        state, (first, second) = self._moments(gradient, state), self._corrections(g, step)
        direction = state["mean"] / (g.Sqrt(state["square"]) + self.eps * second)
        return weight - direction * (lr * second / first), state


class Adam(_Adaptive, name="Adam"):
    """Divides each weight's mean gradient by its typical size, so that all move at a similar pace.

        g = g + weight_decay * w
        m = β₁ * m + (1 - β₁) * g
        v = β₂ * v + (1 - β₂) * g²
        w = w - lr * (m / (1 - β₁ᵗ)) / (sqrt(v / (1 - β₂ᵗ)) + eps)

    Here `w` is a weight, `g` its gradient, and `t` counts its updates. It matches `torch.optim.Adam`, but has
    no `amsgrad` or `maximize`.

    Args:
        lr: The learning rate: a number, a schedule, or a dict of those by glob over weight names.
        betas: β₁ and β₂: the share of `m`, and of `v`, that each update keeps.
        eps: Keeps the divisor above zero.
        weight_decay: The L2 penalty. A number, or a dict of numbers by glob.
        clip_norm: First scale all gradients down to this joint norm, as `clip_grad_norm_` does.

    Example:
        >>> optimizer = ortlab.optim.Adam({"*.bias": 0.1, "*": 0.01})
        >>> data = ortlab.toys.points("blobs")
        >>> session = ortlab.Session(ortlab.toys.mlp([2, 2]), optimizer=optimizer)
        >>> session.fit(data, epochs=3).loss[-1] < session.history.loss[0]
        True
    """

    def update(
        self, g: Builder, weight: Value, gradient: Value, state: Moments, lr: Value, step: Value
    ) -> Updated:
        return self._move(g, weight, _with_penalty(gradient, weight, self.weight_decay), state, lr, step)

    def _recipe(self) -> Recipe:
        return Recipe(ADAMW, _adam_node(*self.betas, self.eps), self.weight_decay)


class AdamW(_Adaptive, name="AdamW"):
    """Adam, with a weight decay that shrinks the weights directly. It is a session's default.

        w = w - lr * weight_decay * w
        m = β₁ * m + (1 - β₁) * g
        v = β₂ * v + (1 - β₂) * g²
        w = w - lr * (m / (1 - β₁ᵗ)) / (sqrt(v / (1 - β₂ᵗ)) + eps)

    Here `w` is a weight, `g` its gradient, and `t` counts its updates. It matches `torch.optim.AdamW`, but
    has no `amsgrad` or `maximize`. ONNX Runtime's own default AdamW is another formula.

    Args:
        lr: The learning rate: a number, a schedule, or a dict of those by glob over weight names.
        betas: β₁ and β₂: the share of `m`, and of `v`, that each update keeps.
        eps: Keeps the divisor above zero.
        weight_decay: How fast the weights shrink. A number, or a dict of numbers by glob.
        clip_norm: First scale all gradients down to this joint norm, as `clip_grad_norm_` does.

    Example:
        >>> optimizer = ortlab.optim.AdamW(0.01, weight_decay={"*.bias": 0, "*": 0.1})
        >>> data = ortlab.toys.points("blobs")
        >>> session = ortlab.Session(ortlab.toys.mlp([2, 2]), optimizer=optimizer)
        >>> session.fit(data, epochs=3).loss[-1] < session.history.loss[0]
        True
    """

    weight_decay: Decay = 1e-2

    def update(
        self, g: Builder, weight: Value, gradient: Value, state: Moments, lr: Value, step: Value
    ) -> Updated:
        return self._move(g, _shrunk(weight, lr, self.weight_decay), gradient, state, lr, step)

    def _recipe(self) -> Recipe:
        return Recipe(ADAMW, _adam_node(*self.betas, self.eps) | {"weight_decay": self.weight_decay})


class StockAdamW(AdamW, name="StockAdamW", offered=False):
    """What `generate_artifacts` writes: eps is added before the bias correction, and decay comes last."""

    eps: float = 1e-6
    weight_decay: Decay = 0.0
    correct_bias: bool = True
    _package = ""  # It only stands in for a block.

    def update(
        self, g: Builder, weight: Value, gradient: Value, state: Moments, lr: Value, step: Value
    ) -> Updated:
        state, (first, second) = self._moments(gradient, state), self._corrections(g, step)
        direction = state["mean"] / (g.Sqrt(state["square"]) + self.eps)
        moved = weight - direction * (lr * second / first if self.correct_bias else lr)
        return _shrunk(moved, lr, self.weight_decay), state

    def _recipe(self) -> Recipe:
        changes = {"weight_decay": self.weight_decay, "adam_mode": 1}
        return Recipe(ADAMW, _adam_node(*self.betas, self.eps, self.correct_bias) | changes)


class RMSprop(_BuiltIn, name="RMSprop"):
    """Divides each gradient `g` by its recent size, before it moves the weight `w`.

        g = g + weight_decay * w
        v = alpha * v + (1 - alpha) * g²
        w = w - lr * g / (sqrt(v) + eps)

    It matches `torch.optim.RMSprop`, but has no `momentum`, `centered` or `maximize`.

    Args:
        lr: The learning rate: a number, a schedule, or a dict of those by glob over weight names.
        alpha: The share of `v` that each update keeps.
        eps: Keeps the divisor above zero.
        weight_decay: The L2 penalty. A number, or a dict of numbers by glob.
        clip_norm: First scale all gradients down to this joint norm, as `clip_grad_norm_` does.

    Example:
        >>> optimizer = ortlab.optim.RMSprop(0.01, alpha=0.9)
        >>> data = ortlab.toys.points("blobs")
        >>> session = ortlab.Session(ortlab.toys.mlp([2, 2]), optimizer=optimizer)
        >>> session.fit(data, epochs=3).loss[-1] < session.history.loss[0]
        True
    """

    lr: Rates = 1e-2
    alpha: float = 0.99
    eps: float = 1e-8
    weight_decay: Decay = 0.0

    def init(self, g: Builder, weight: Value) -> dict[str, float]:
        return {"square": 0.0}

    def update(
        self, g: Builder, weight: Value, gradient: Value, state: Moments, lr: Value, step: Value
    ) -> Updated:
        gradient = _with_penalty(gradient, weight, self.weight_decay)
        square = _average(state["square"], gradient * gradient, self.alpha)
        return weight - lr * (gradient / (g.Sqrt(square) + self.eps)), {"square": square}

    def _recipe(self) -> Recipe:
        return Recipe(ADAMW, _adam_node(0, self.alpha, self.eps, correct=False), self.weight_decay)


class Adagrad(_BuiltIn, name="Adagrad"):
    """Divides each gradient by the size of all so far, so that weights that have moved much slow down.

        g = g + weight_decay * w
        s = s + g²
        w = w - lr / (1 + (t - 1) * lr_decay) * g / (sqrt(s) + eps)

    Here `w` is a weight, `g` its gradient, and `t` counts its updates. It matches `torch.optim.Adagrad`, but
    has no `maximize`.

    Args:
        lr: The learning rate: a number, a schedule, or a dict of those by glob over weight names.
        lr_decay: How fast the rate falls.
        weight_decay: The L2 penalty. A number, or a dict of numbers by glob.
        initial_accumulator_value: Where `s` starts.
        eps: Keeps the divisor above zero.
        clip_norm: First scale all gradients down to this joint norm, as `clip_grad_norm_` does.

    Example:
        >>> optimizer = ortlab.optim.Adagrad(0.1)
        >>> data = ortlab.toys.points("blobs")
        >>> session = ortlab.Session(ortlab.toys.mlp([2, 2]), optimizer=optimizer)
        >>> session.fit(data, epochs=3).loss[-1] < session.history.loss[0]
        True
    """

    lr: Rates = 1e-2
    lr_decay: float = 0.0
    weight_decay: Decay = 0.0
    initial_accumulator_value: float = 0.0
    eps: float = 1e-10

    def init(self, g: Builder, weight: Value) -> dict[str, float]:
        return {"sum": self.initial_accumulator_value}

    def update(
        self, g: Builder, weight: Value, gradient: Value, state: Moments, lr: Value, step: Value
    ) -> Updated:
        gradient = _with_penalty(gradient, weight, self.weight_decay)
        total, lr = state["sum"] + gradient * gradient, lr / (1 + (step - 1) * self.lr_decay)
        return weight - lr * (gradient / (g.Sqrt(total) + self.eps)), {"sum": total}


class Lion(_BuiltIn, name="Lion"):
    """Moves each weight `w` by the sign of its smoothed gradient `g`. It keeps half as much state as Adam.

        w = w - lr * (sign(β₁ * m + (1 - β₁) * g) + weight_decay * w)
        m = β₂ * m + (1 - β₂) * g

    torch has no such class. Every weight moves by the whole rate, so choose one 3 to 10 times smaller than
    for AdamW.

    Args:
        lr: The learning rate: a number, a schedule, or a dict of those by glob over weight names.
        betas: β₁ and β₂: the share of `m` in the direction, and in the next `m`.
        weight_decay: How fast the weights shrink. A number, or a dict of numbers by glob.
        clip_norm: First scale all gradients down to this joint norm, as `clip_grad_norm_` does.

    Example:
        >>> optimizer = ortlab.optim.Lion(0.01, weight_decay=0.1)
        >>> data = ortlab.toys.points("blobs")
        >>> session = ortlab.Session(ortlab.toys.mlp([2, 2]), optimizer=optimizer)
        >>> session.fit(data, epochs=3).loss[-1] < session.history.loss[0]
        True
    """

    lr: Rates = 1e-4
    betas: tuple[float, float] = (0.9, 0.99)
    weight_decay: Decay = 0.0

    def init(self, g: Builder, weight: Value) -> dict[str, float]:
        return {"mean": 0.0}

    def update(
        self, g: Builder, weight: Value, gradient: Value, state: Moments, lr: Value, step: Value
    ) -> Updated:
        blend, mean = (_average(state["mean"], gradient, beta) for beta in self.betas)
        return _shrunk(weight, lr, self.weight_decay) - lr * g.Sign(blend), {"mean": mean}


class Muon(_BuiltIn, name="Muon"):
    """Moves each matrix `w` by its smoothed gradient `g`, made nearly orthogonal.

        m = momentum * m + (1 - momentum) * g
        d = momentum * m + (1 - momentum) * g      (without nesterov, d = m)
        w = w - lr * (scale * orthogonalized(d) + weight_decay * w)

    `torch.optim.Muon` takes only matrices; here every other weight gets AdamW, at the same rate and decay.
    torch orthogonalizes in bfloat16 and this in float32, so the two differ by that rounding.

    Args:
        lr: The learning rate: a number, a schedule, or a dict of those by glob over weight names.
        weight_decay: How fast the weights shrink. A number, or a dict of numbers by glob.
        momentum: The share of `m` that each update keeps.
        nesterov: Whether the update looks one step ahead.
        ns_coefficients: The three coefficients of the Newton-Schulz iteration, which orthogonalizes.
        eps: The least norm that `d` is divided by.
        ns_steps: How many times that iteration runs.
        adjust_lr_fn: Sets `scale` from the matrix's shape as the file stores it. None and "original" give
            sqrt(max(1, rows / columns)), and "match_rms_adamw" gives 0.2 * sqrt(max(rows, columns)).
        clip_norm: First scale all gradients down to this joint norm, as `clip_grad_norm_` does.

    Example:
        >>> optimizer = ortlab.optim.Muon({"*.bias": 1e-3, "*": 0.02})
        >>> data = ortlab.toys.points("blobs")
        >>> session = ortlab.Session(ortlab.toys.mlp([2, 2]), optimizer=optimizer)
        >>> session.fit(data, epochs=3).loss[-1] < session.history.loss[0]
        True
    """

    weight_decay: Decay = 0.1
    momentum: float = 0.95
    nesterov: bool = True
    ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315)
    eps: float = 1e-7
    ns_steps: int = 5
    adjust_lr_fn: str | None = None

    def init(self, g: Builder, weight: Value) -> dict[str, float]:
        return {"momentum": 0.0} if weight.rank == 2 else AdamW().init(g, weight)

    def update(
        self, g: Builder, weight: Value, gradient: Value, state: Moments, lr: Value, step: Value
    ) -> Updated:
        if weight.rank != 2:
            return AdamW(weight_decay=self.weight_decay).update(g, weight, gradient, state, lr, step)
        rows, columns = (max(int(str(size)), 1) for size in weight.sizes)
        mean = _average(state["momentum"], gradient, self.momentum)
        direction = _average(mean, gradient, self.momentum) if self.nesterov else mean
        if rows > columns:  # The iteration works on the smaller of the two Gram matrices.
            direction = g.Transpose(self._orthogonal(g, g.Transpose(direction)))
        else:
            direction = self._orthogonal(g, direction)
        like_adam = self.adjust_lr_fn == "match_rms_adamw"
        scale = 0.2 * math.sqrt(max(rows, columns)) if like_adam else math.sqrt(max(1, rows / columns))
        return _shrunk(weight, lr, self.weight_decay) - direction * (lr * scale), {"momentum": mean}

    def cannot_overflow(self, rate: float) -> bool:
        return self.ns_coefficients == Muon.ns_coefficients and super().cannot_overflow(rate)

    def _orthogonal(self, g: Builder, x: Value) -> Value:
        a, b, c = self.ns_coefficients
        x = x / g.Max(g.Sqrt(g.ReduceSum(x * x, keepdims=0)), self.eps)
        for _ in range(self.ns_steps):
            gram = g.Gemm(x, x, transB=1)
            x = g.Gemm(g.Gemm(gram, gram, gram, alpha=c, beta=b), x, x, beta=a)
        return x

    def _checked(self, name: str, value: Any) -> Any:
        if name == "ns_steps":
            return whole_number(name, value, least=0, most=99)
        if name == "ns_coefficients":
            if not isinstance(value, tuple | list) or len(value) != 3:
                raise UsageError(f"ns_coefficients must be three numbers, not {value!r:.60}.")
            return tuple(real_number(name, each, least=-1e6) for each in value)
        if name == "adjust_lr_fn" and value not in (None, "original", "match_rms_adamw"):
            raise UsageError(f"adjust_lr_fn must be 'original' or 'match_rms_adamw', not {value!r:.60}.")
        return super()._checked(name, value)


def _adam_node(first: float, second: float, eps: float, correct: bool = True) -> dict[str, float]:
    # The runtime skips the bias correction only in mode 1.
    form = {"correct_bias": int(correct), "adam_mode": int(not correct), "weight_decay": 0.0}
    return {"alpha": float(first), "beta": float(second), "epsilon": eps, **form}
