"""The operators of ai.onnx.ml that have a gradient: scikit-learn's linear models and preprocessing."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import TensorProto, numpy_helper

from ortlab.autodiff.builder import Builder
from ortlab.autodiff.rules import lowers
from ortlab.autodiff.shapes import Type
from ortlab.autodiff.tensors import floats, narrow, nonzero
from ortlab.autodiff.values import FLOAT, Unsupported, Value

Floats = Sequence[float]


def _rows(g: Builder, x: Value) -> Value:
    """A vector is one sample."""
    return g.as_float(g.Unsqueeze(x, [0]) if x.shape is not None and x.rank == 1 else x)


def _affine(
    g: Builder, x: Value, matrix: Value | None, bias: Value | None, rows: int, stored: tuple[Floats, Floats]
) -> Value:
    """`matrix` and `bias` are given for a node whose attributes were made weights."""
    if matrix is None:
        matrix = g.constant(np.array(stored[0], np.float32).reshape(rows, -1))
        bias = floats(g, *stored[1]) if stored[1] else None
        if x.shape and isinstance(x.shape[-1], int) and x.shape[-1] != matrix.sizes[1]:
            raise Unsupported("its coefficients do not fit its input")
    return g.Gemm(_rows(g, x), matrix, bias, transB=1)


@lowers("ai.onnx.ml::LinearRegressor", always=True, note="No `post_transform`.")
def linear_regressor(
    g: Builder,
    x: Value,
    matrix: Value | None = None,
    bias: Value | None = None,
    *,
    coefficients: Floats = (),
    intercepts: Floats = (),
    post_transform: str = "NONE",
    targets: int = 1,
) -> Value:
    if post_transform != "NONE":
        raise Unsupported(f"its post_transform is {post_transform}")
    return _affine(g, x, matrix, bias, targets, (coefficients, intercepts))


@lowers(
    "ai.onnx.ml::LinearClassifier", always=True, note="One score for each class. No PROBIT or SOFTMAX_ZERO."
)
def linear_classifier(
    g: Builder,
    x: Value,
    matrix: Value | None = None,
    bias: Value | None = None,
    *,
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    coefficients: Floats = (),
    intercepts: Floats = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> list[Value]:
    classes = len(classlabels_strings or classlabels_ints)
    if post_transform not in ("NONE", "LOGISTIC", "SOFTMAX"):
        raise Unsupported(f"its post_transform is {post_transform}")
    if matrix is None and (len(intercepts) != classes or classes < 2):
        raise Unsupported("it has not one score for each class")
    scores = result = _affine(g, x, matrix, bias, classes, (coefficients, intercepts))
    if mirrored := matrix is not None and matrix.sizes[0] == 1:
        scores = g.Concat(-scores, scores, axis=1)
    if post_transform == "LOGISTIC" and mirrored:
        result = g.Concat(g.Sigmoid(-result), g.Sigmoid(result), axis=1)
    else:
        result = {"NONE": g.Identity, "LOGISTIC": g.Sigmoid, "SOFTMAX": g.Softmax}[post_transform](scores)
    if classlabels_strings:
        texts = numpy_helper.from_array(np.array(classlabels_strings, object))
        (labels,) = g.emit("Constant", [], {"value": texts}, types=[Type(TensorProto.STRING, (classes,))])
    else:
        labels = g.tensor(list(classlabels_ints))
    return [g.Gather(labels, g.ArgMax(scores, axis=1, keepdims=0)), result]


@lowers("ai.onnx.ml::Scaler", always=True)
def scaler(g: Builder, x: Value, *, offset: Floats = (0.0,), scale: Floats = (1.0,)) -> Value:
    return (g.as_float(x) - _by_feature(g, x, offset)) * _by_feature(g, x, scale)


def _by_feature(g: Builder, x: Value, numbers: Floats) -> Value:
    if len(numbers) > 1 and x.shape is not None and x.rank > 2:
        raise Unsupported("its input has over two axes")
    return floats(g, *numbers)


@lowers("ai.onnx.ml::Normalizer", always=True)
def normalizer(g: Builder, x: Value, *, norm: str = "MAX") -> Value:
    x = g.as_float(x)
    if norm == "MAX":
        return x / nonzero(g, g.ReduceMax(x, [-1]))
    return g.LpNormalization(x, axis=-1, p={"L1": 1, "L2": 2}[norm])


@lowers("ai.onnx.ml::Imputer", always=True, note="A replaced entry has a zero gradient.")
def imputer(
    g: Builder,
    x: Value,
    *,
    imputed_value_floats: Floats = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Value:
    if x.dtype != FLOAT and imputed_value_int64s:
        fill = g.Cast(list(imputed_value_int64s), to=x.dtype)
        return g.Where(x.equals(replaced_value_int64), fill, x)
    missing = g.IsNaN(x) if math.isnan(replaced_value_float) else x.equals(replaced_value_float)
    return g.Where(missing, _by_feature(g, x, imputed_value_floats), x)


@lowers("ai.onnx.ml::ArrayFeatureExtractor", always=True)
def feature_extractor(g: Builder, x: Value, indices: Value) -> Value:
    picked = g.Gather(x, g.Reshape(indices, [-1]), axis=-1)
    return g.Unsqueeze(picked, [0]) if x.rank == 1 else picked


@lowers("ai.onnx.ml::FeatureVectorizer", always=True)
def feature_vectorizer(g: Builder, *parts: Value, inputdimensions: Sequence[int]) -> Any:
    """Each part is cut, or filled with zeros, to its stated width."""
    columns = []
    for part, width in zip(parts, inputdimensions, strict=True):
        rows = g.Flatten(_rows(g, part))
        if rows.sizes[1] != width:
            rows = narrow(g, g.Pad(rows, [0, 0, 0, width]), 1, 0, width)
        columns.append(rows)
    return g.Concat(*columns, axis=1)
