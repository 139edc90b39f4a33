"""Small data sets, and small networks for them."""

import itertools
from collections.abc import Sequence

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from ortlab.errors import InstallationError, UsageError, real_number, suggestion, whole_number
from ortlab.graph.signature import Array
from ortlab.model.loading import load
from ortlab.model.model import Model

DATA_SETS = ("circle", "xor", "blobs", "moons", "spiral")
ACTIVATIONS = {"tanh": "Tanh", "relu": "Relu", "sigmoid": "Sigmoid", "gelu": "Gelu", "linear": "Identity"}


def points(name: str, count: int = 400, noise: float = 0.0, seed: int = 0) -> tuple[Array, Array]:
    """Shuffled points from about -3 to 3, and their classes, 0 and 1. `noise` is a standard deviation."""
    if name not in DATA_SETS:
        raise UsageError(f"There is no data set {name!r}. {suggestion(str(name), DATA_SETS)}")
    random = np.random.default_rng(whole_number("seed", seed, least=0))
    labels = random.permutation(whole_number("count", count, most=10**7)) % 2
    side, along, across = 2 * labels - 1, random.random(count), random.random(count)
    if name == "circle":
        plane = np.where(labels, 1.3 * np.sqrt(across), 2 + 0.8 * across) * np.exp(2j * np.pi * along)
    elif name == "xor":
        plane = (0.2 + 2.6 * along + 1j * side * (0.2 + 2.6 * across)) * random.choice([-1, 1], count)
    elif name == "blobs":
        plane = side * (1.2 + 1.2j) + 0.5 * (
            random.standard_normal(count) + 1j * random.standard_normal(count)
        )
    elif name == "moons":
        plane = side * (1.8 * np.exp(1j * np.pi * along) - 0.9 - 0.45j)
    else:
        turned = 0.08 + 0.92 * along
        plane = side * 2.8 * turned * np.exp(3.5j * np.pi * turned)
    x = np.column_stack([plane.real, plane.imag]) + real_number(
        "noise", noise, below=1e6
    ) * random.standard_normal((count, 2))
    return x.astype(np.float32), labels


def digits() -> tuple[Array, Array]:
    """scikit-learn's 1,797 handwritten digits, as rows of 64 pixels from 0 to 1, and their labels.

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


def mlp(widths: Sequence[int], activation: str = "tanh", seed: int = 0) -> Model:
    """A network from `x` to `logits`. `widths` starts with the inputs and ends with the classes.

    Its layers are `hidden1`, `hidden2` and so on, and `head`.
    """
    if not isinstance(activation, str) or activation not in ACTIVATIONS:
        raise UsageError(f"There is no activation {activation!r}. {suggestion(str(activation), ACTIVATIONS)}")
    if not isinstance(widths, Sequence) or not 2 <= len(widths) <= 1000:
        raise UsageError(f"widths is a list such as [2, 8, 8, 2], not {widths!r:.60}.")
    widths = [whole_number("A width", width, most=8192) for width in widths]
    random, nodes, tensors, value = np.random.default_rng(whole_number("seed", seed, least=0)), [], [], "x"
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
        result = "logits" if name == "head" else f"{name}.sum"
        nodes.append(
            helper.make_node(
                "Gemm", [value, f"{name}.weight", f"{name}.bias"], [result], f"/{name}/Gemm", transB=1
            )
        )
        if name != "head":
            op, value = ACTIVATIONS[activation], f"{name}.output"
            nodes.append(helper.make_node(op, [result], [value], f"/{name}/{op}"))
    first, last = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", width])
        for name, width in (("x", widths[0]), ("logits", widths[-1]))
    )
    graph = helper.make_graph(nodes, "mlp", [first], [last], tensors)
    return load(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10))
