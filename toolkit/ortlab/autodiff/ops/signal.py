"""Fourier transforms. The last axis holds the real part, and the imaginary part if there is one."""

from typing import Any

from ortlab.autodiff.builder import Builder
from ortlab.autodiff.rules import differentiates, lowers
from ortlab.autodiff.shapes import Type
from ortlab.autodiff.tensors import (
    along,
    arange,
    floats,
    narrow,
)
from ortlab.autodiff.values import FLOAT, Value


@lowers("DFT", always=True, note="The axis must be a constant.")  # The runtime has no one-sided inverse.
def dft(
    g: Builder,
    x: Value,
    length: Value | None = None,
    axis: Value | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Any:
    if not (inverse and onesided) and not g.follows(x):
        return NotImplemented
    at = (axis.ints("axis")[0] if axis else -2) % x.rank
    given, to_real = g.dim(x, at), inverse and onesided
    size = g.Reshape(g.as_int(length), []) if length else 2 * (given - 1) if to_real else given
    x = g.Pad(x, [0, 0, size - given, 2 - g.dim(x, -1)], None, [at, x.rank - 1])
    if to_real:  # The upper half of the spectrum is the conjugate of the lower, mirrored.
        place = arange(g, size)
        signs = 1 - along(g, g.as_float(place > size - place), at, x.rank) * floats(g, 0, 2)
        x = g.Gather(x, g.Min(place, size - place), axis=at) * signs
    (y,) = g.emit("DFT", [x, None, at], {"inverse": inverse}, types=[Type(FLOAT, x.shape)])
    if to_real:
        return narrow(g, y, -1, 0, 1)
    return narrow(g, y, at, 0, size / 2 + 1) if onesided else y


@differentiates("DFT")
def dft_gradient(
    g: Builder, dy: Value, y: Value, x: Value, length: None, axis: Value, *, inverse: int
) -> Value:
    (back,) = g.emit("DFT", [dy, None, axis], {"inverse": int(not inverse)}, types=[Type(FLOAT, x.shape)])
    size = g.as_float(g.dim(x, axis.ints("axis")[0]))
    return back / size if inverse else back * size


@lowers("STFT")
def stft(
    g: Builder,
    signal: Value,
    step: Value,
    window: Value | None = None,
    length: Value | None = None,
    *,
    onesided: int = 1,
) -> Value:
    if signal.rank == 2:
        signal = g.Unsqueeze(signal, [2])
    size = g.dim(window, 0) if window else g.Reshape(g.as_int(length), []) if length else g.dim(signal, 1)
    starts = g.Range(0, g.dim(signal, 1) - size + 1, g.Reshape(g.as_int(step), []))
    frames = g.Gather(signal, g.Unsqueeze(starts, [1]) + arange(g, size), axis=1)
    return g.DFT(frames * g.Unsqueeze(window, [1]) if window else frames, None, 2, onesided=onesided)
