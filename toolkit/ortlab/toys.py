"""Small data sets, and small networks for them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from ortlab.api.loading import load
from ortlab.api.model import Model
from ortlab.base.arrays import numbers
from ortlab.base.errors import InstallationError, UsageError, real_number, suggestion, whole_number
from ortlab.graph.signature import Array

__all__ = ["digits", "mlp", "points"]

CLASS_SETS, VALUE_SETS = ("circle", "xor", "blobs", "moons", "spiral"), ("plane", "bumps")
DATA_SETS = (*CLASS_SETS, *VALUE_SETS)
ACTIVATIONS = {"tanh": "Tanh", "relu": "Relu", "sigmoid": "Sigmoid", "gelu": "Gelu", "linear": "Identity"}
# The operator that makes each feature, and the coordinates that it reads.
FEATURES = {
    "x1": ("Identity", [0]),
    "x2": ("Identity", [1]),
    "x1^2": ("Mul", [0, 0]),
    "x2^2": ("Mul", [1, 1]),
    "x1*x2": ("Mul", [0, 1]),
    "sin(x1)": ("Sin", [0]),
    "sin(x2)": ("Sin", [1]),
}


def points(name: str, count: int = 400, noise: float = 0.0, seed: int = 0) -> tuple[Array, Array]:
    """Make shuffled points in the plane, from about -3 to 3, and a target for each.

    Args:
        name: "circle", "xor", "blobs", "moons" or "spiral", which have two classes; or "plane" or "bumps",
            which have a value to predict.
        count: How many points to make.
        noise: The standard deviation by which each point is moved after it got its target.
        seed: The same seed gives the same points.

    Returns:
        `(x, y)`. `x` is float32, with two columns. `y` holds the classes 0 and 1, or else float32 values
        from -1 to 1.

    Example:
        >>> x, y = ortlab.toys.points("moons", 100, noise=0.1)
        >>> x.shape, y.shape
        ((100, 2), (100,))
    """
    if name not in DATA_SETS:
        raise UsageError(f"There is no data set {name!r}. {suggestion(str(name), DATA_SETS)}")
    random = np.random.default_rng(whole_number("seed", seed, least=0))
    y: Array = random.permutation(whole_number("count", count, most=10**7)) % 2
    side, along, across = 2 * y - 1, random.random(count), random.random(count)
    if name == "circle":
        plane = np.where(y, 1.3 * np.sqrt(across), 2 + 0.8 * across) * np.exp(2j * np.pi * along)
    elif name == "xor":
        plane = (0.2 + 2.6 * along + 1j * side * (0.2 + 2.6 * across)) * random.choice([-1, 1], count)
    elif name == "blobs":
        plane = side * (1.2 + 1.2j) + 0.5 * (
            random.standard_normal(count) + 1j * random.standard_normal(count)
        )
    elif name == "moons":
        plane = side * (1.8 * np.exp(1j * np.pi * along) - 0.9 - 0.45j)
    elif name == "spiral":
        turned = 0.08 + 0.92 * along
        plane = side * 2.8 * turned * np.exp(3.5j * np.pi * turned)
    else:
        plane = 2.9 * (2 * along - 1) + 2.9j * (2 * across - 1)
        values = along + across - 1 if name == "plane" else np.cos(1.5 * plane.real) * np.sin(plane.imag)
        y = values.astype(np.float32)
    x = np.column_stack([plane.real, plane.imag]) + real_number(
        "noise", noise, below=1e6
    ) * random.standard_normal((count, 2))
    return x.astype(np.float32), y


def digits() -> tuple[Array, Array]:
    """Load scikit-learn's 1,797 handwritten digits.

    Returns:
        `(x, y)`: float32 rows of 8 by 8 pixels from 0 to 1, and the digit that each row shows.

    Example:
        >>> ortlab.toys.digits()[0].shape
        (1797, 64)
    """
    try:
        from sklearn.datasets import load_digits
    except ImportError as error:
        raise InstallationError("The digits come with scikit-learn: pip install scikit-learn") from error
    pixels, labels = load_digits(return_X_y=True)
    return (pixels / 16).astype(np.float32), labels


def mlp(
    widths: Sequence[int],
    activation: str = "tanh",
    seed: int = 0,
    *,
    features: Sequence[str] | None = None,
    input_scale: tuple[Sequence[float] | Array | float, Sequence[float] | Array | float] | None = None,
    output_scale: tuple[Sequence[float] | Array | float, Sequence[float] | Array | float] | None = None,
) -> Model:
    """Make a network of fully connected layers, with random weights.

    Args:
        widths: The number of inputs, then each hidden layer's neurons, then the number of outputs.
        activation: What follows each hidden layer: "tanh", "relu", "sigmoid", "gelu" or "linear".
        seed: The same seed gives the same weights.
        features: For points in the plane: what the first layer gets, out of "x1", "x2", "x1^2", "x2^2",
            "x1*x2", "sin(x1)" and "sin(x2)". The model computes them, and `widths[0]` is their number.
        input_scale: `(mean, spread)`, each a number or one for each input. The model begins with
            `(x - mean) / spread`, so that it takes data in real units.
        output_scale: `(mean, spread)`, for regression. The model ends with `result * spread + mean`.

    Returns:
        A model from `x` to `logits`, or to `prediction` if it has an `output_scale`. Its layers are
        `hidden1`, `hidden2` and so on, and `head`.

    Example:
        >>> ortlab.toys.mlp([2, 8, 3]).trainable
        ['hidden1.weight', 'hidden1.bias', 'head.weight', 'head.bias']
    """
    if not isinstance(activation, str) or activation not in ACTIVATIONS:
        raise UsageError(f"There is no activation {activation!r}. {suggestion(str(activation), ACTIVATIONS)}")
    if not isinstance(widths, Sequence) or not 2 <= len(widths) <= 1000:
        raise UsageError(f"widths is a list such as [2, 8, 8, 2], not {widths!r:.60}.")
    widths = [whole_number("A width", width, most=8192) for width in widths]
    random, tensors = np.random.default_rng(whole_number("seed", seed, least=0)), []
    nodes, value, inputs = list[NodeProto](), "x", widths[0] if features is None else 2

    def add(op: str, reads: list[str], result: str, scope: str, **attributes: int) -> str:
        nodes.append(helper.make_node(op, reads, [result], f"/{scope}/{op}", **attributes))  # type: ignore[arg-type]
        return result

    def constant(name: str, array: Array) -> str:
        nodes.append(helper.make_node("Constant", [], [name], value=numpy_helper.from_array(array)))
        return name

    if input_scale is not None:
        mean, spread = _scale("input_scale", input_scale, inputs)
        value = add("Sub", [value, constant("input.mean", mean)], "input.centred", "input")
        value = add("Div", [value, constant("input.spread", spread)], "input.scaled", "input")
    if features is not None:
        if len(features := feature_names(features)) != widths[0]:
            raise UsageError(f"widths must begin with the number of features, {len(features)}.")
        nodes.append(
            helper.make_node("Split", [value], ["x1", "x2"], "/features/Split", axis=1, num_outputs=2)
        )
        for name in features:
            if name not in ("x1", "x2"):
                op, axes = FEATURES[name]
                add(op, [f"x{axis + 1}" for axis in axes], name, f"features/{name}")
        value = add("Concat", list(features), "features", "features", axis=1)
    for number, (before, after) in enumerate(itertools.pairwise(widths), 1):
        name = "head" if number == len(widths) - 1 else f"hidden{number}"
        bound = np.sqrt(6 / (before + after))  # Glorot's.
        drawn = {
            "weight": random.uniform(-bound, bound, (after, before)),
            "bias": random.uniform(-0.5, 0.5, after),
        }
        tensors += [
            numpy_helper.from_array(array.astype(np.float32), f"{name}.{role}")
            for role, array in drawn.items()
        ]
        result = "logits" if name == "head" and output_scale is None else f"{name}.sum"
        value = add("Gemm", [value, f"{name}.weight", f"{name}.bias"], result, name, transB=1)
        if name != "head":
            value = add(ACTIVATIONS[activation], [value], f"{name}.output", name)
    if output_scale is not None:
        mean, spread = _scale("output_scale", output_scale, widths[-1])
        value = add("Mul", [value, constant("output.spread", spread)], "output.scaled", "output")
        value = add("Add", [value, constant("output.mean", mean)], "prediction", "output")
    first, last = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", width])
        for name, width in (("x", inputs), (value, widths[-1]))
    )
    graph = helper.make_graph(nodes, "mlp", [first], [last], tensors)
    return load(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10))


def feature_names(given: object) -> tuple[str, ...]:
    names = [given] if isinstance(given, str) else given
    if not isinstance(names, list | tuple) or not names:
        raise UsageError("features must include at least one, such as x1: the network needs an input.")
    for name in names:
        if not isinstance(name, str) or name not in FEATURES:
            raise UsageError(f"There is no feature {name!r:.60}. There are: {', '.join(FEATURES)}.")
    return tuple(dict.fromkeys(names))


def _scale(name: str, given: object, width: int) -> tuple[Array, Array]:
    if isinstance(given, tuple | list) and len(given) == 2:
        mean, spread = (numbers(each, np.dtype(np.float32), name) for each in given)
        if {mean.shape, spread.shape} <= {(), (1,), (width,)} and (spread > 0).all():
            return mean, spread
    raise UsageError(f"{name} is (mean, spread), each one number or {width}, with the spread above 0.")
