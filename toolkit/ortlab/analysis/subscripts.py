"""Describes what each operator does to the axes of its inputs, in the manner of an einsum equation."""

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

from ortlab.autodiff.dims import Size
from ortlab.autodiff.values import Node, Unsupported, Value

Keys = Sequence[Hashable]  # One for each axis. None is for an axis that the operator uses up.
Resolve = Callable[[Size], Size]
BATCH, RECURRENT_BATCH, TIME = "batch", "recurrent batch", "time"
_WHOLE = 10**9  # Exporters end a slice here, or later, to mean "to the end".


class Subscripts(NamedTuple):
    """Along axes that share a key, the operator treats each position on its own, unless the key is `mixing`.

    An input or an axis past the end of its list has the key None.
    """

    inputs: Sequence[Keys]
    outputs: Sequence[Keys]
    mixing: Collection[Hashable] = ()
    broadcasts: bool = False


ELEMENTWISE = frozenset(
    "Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast "
    "Ceil Celu Clip Cos Cosh Div Dropout Elu Equal Erf Exp Floor Gelu Greater GreaterOrEqual HardSigmoid "
    "HardSwish Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log Max Mean Min Mish Mod Mul Neg Not Or Pow "
    "PRelu RandomNormalLike RandomUniformLike Bernoulli Reciprocal RegexFullMatch Relu Round Selu Shrink "
    "Sigmoid Sign Sin Sinh Softplus Softsign Sqrt StringConcat Sub Sum Tan Tanh ThresholdedRelu Where Xor "
    "ai.onnx.ml::Binarizer ai.onnx.ml::CategoryMapper ai.onnx.ml::LabelEncoder".split()
)
_BATCH_FIRST = frozenset(
    "AveragePool BatchNormalization Col2Im Conv ConvInteger ConvTranspose DepthToSpace GlobalAveragePool "
    "GlobalLpPool GlobalMaxPool InstanceNormalization LpPool LRN MaxPool QLinearConv SpaceToDepth "
    "STFT".split()
)
_BY_ROW = frozenset(
    f"ai.onnx.ml::{op}"
    for op in "Imputer LinearClassifier LinearRegressor Normalizer Scaler SVMClassifier SVMRegressor "
    "TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor ZipMap".split()
) | {"TfIdfVectorizer"}
# Operators that work along one axis and keep the others, with that axis' default.
_ALONG = {"Softmax": -1, "LogSoftmax": -1, "Hardmax": -1, "LpNormalization": -1, "TopK": -1, "Split": 0}

_Rule = Callable[[Node, Resolve], Subscripts]
_RULES: dict[str, _Rule] = {}


def subscripts(node: Node, resolve: Resolve) -> Subscripts:
    """Raises `Unsupported` where the operator, a rank or an axis is not known."""
    if node.op not in _RULES:
        raise Unsupported("nothing is known of its axes")
    return _RULES[node.op](node, resolve)


def entries(vector: Value | None) -> list[Any]:
    """A vector's numbers or symbols, with None for each that is not known."""
    if vector is not None and vector.known is not None:
        return list(vector.known.reshape(-1).tolist())
    if vector is None or not vector.shape or not isinstance(length := vector.shape[0], int) or length > 64:
        raise Unsupported("the length of a shape is not known")
    return [None] * length


def _describes(*ops: str) -> Callable[[_Rule], _Rule]:
    def enter(rule: _Rule) -> _Rule:
        _RULES.update(dict.fromkeys(ops, rule))
        return rule

    return enter


def _input(node: Node, slot: int) -> Value | None:
    return node.inputs[slot] if slot < len(node.inputs) else None


def _axes(node: Node, slot: int, rank: int) -> list[int]:
    given = _input(node, slot)
    return [] if given is None else [axis % rank for axis in given.ints("axes")]


def _from_right(value: Value | None, less: int = 0) -> list[Hashable]:
    return [] if value is None else list(range(less - value.rank, 0))


def _changing(node: Node, axes: Collection[int]) -> Subscripts:
    keys = range(node.reads[0].rank)
    return Subscripts([keys], [keys] * len(node.outputs), {axis % len(keys) for axis in axes})


@_describes(*ELEMENTWISE)
def _elementwise(node: Node, resolve: Resolve) -> Subscripts:
    if sum(value.shape != () for value in node.operands) == 1:  # The rank may be unknown.
        inputs: list[Keys] = [range(32) if value and value.shape != () else () for value in node.inputs]
        return Subscripts(inputs, [range(32)] * len(node.outputs))
    inputs = [_from_right(value) for value in node.inputs]
    return Subscripts(inputs, [max(inputs, key=len)] * len(node.outputs), broadcasts=True)


@_describes(*_BATCH_FIRST)
def _batch_first(node: Node, resolve: Resolve) -> Subscripts:
    return Subscripts([[BATCH]], [[BATCH]] * len(node.outputs))


@_describes("GridSample", "DeformConv")
def _sampling(node: Node, resolve: Resolve) -> Subscripts:
    slots = (0, 1) if node.op == "GridSample" else (0, 2, 4)
    return Subscripts([[BATCH] if slot in slots else [] for slot in range(5)], [[BATCH]])


@_describes(*_BY_ROW)
def _by_row(node: Node, resolve: Resolve) -> Subscripts:
    if node.reads[0].shape is not None and node.reads[0].rank < 2:
        raise Unsupported("its input is one sample")
    return _batch_first(node, resolve)


@_describes("ai.onnx.ml::FeatureVectorizer")
def _joined_rows(node: Node, resolve: Resolve) -> Subscripts:
    return Subscripts([[BATCH]] * len(node.inputs), [[BATCH]])


@_describes("RNN", "GRU", "LSTM", "com.microsoft::DynamicQuantizeLSTM")
def _recurrent(node: Node, resolve: Resolve) -> Subscripts:
    state = [None, RECURRENT_BATCH]
    return Subscripts(
        [[TIME, RECURRENT_BATCH], [], [], [], [RECURRENT_BATCH], state, state],
        [[TIME, None, RECURRENT_BATCH], state, state],
        {TIME, RECURRENT_BATCH} if "::" in node.op else {TIME},  # One range quantizes the whole batch.
    )


@_describes(*_ALONG)
def _along(node: Node, resolve: Resolve) -> Subscripts:
    return _changing(node, [node.attributes.get("axis", _ALONG[node.op])])


@_describes("CumSum")
def _running(node: Node, resolve: Resolve) -> Subscripts:
    return _changing(node, node.reads[1].ints("axis"))


@_describes("DFT")
def _fourier(node: Node, resolve: Resolve) -> Subscripts:
    return _changing(node, [*(_axes(node, 2, node.reads[0].rank) or [-2]), -1])


@_describes("Trilu")
def _triangle(node: Node, resolve: Resolve) -> Subscripts:
    return _changing(node, [-2, -1])


@_describes("QuantizeLinear", "DequantizeLinear")
def _quantizing(node: Node, resolve: Resolve) -> Subscripts:
    if node.attributes.get("block_size"):
        raise Unsupported("it has a scale for each block")
    one_scale = all(size == 1 for size in node.reads[1].sizes)
    return _changing(node, [] if one_scale else [node.attributes.get("axis", 1)])


@_describes("DynamicQuantizeLinear")
def _quantizing_by_range(node: Node, resolve: Resolve) -> Subscripts:
    keys = range(node.reads[0].rank)
    return Subscripts([keys], [keys], keys)


@_describes("Concat")
def _concat(node: Node, resolve: Resolve) -> Subscripts:
    keys = range(next((value for value in node.reads if value.shape is not None), node.reads[0]).rank)
    return Subscripts([keys] * len(node.inputs), [keys], {node.attributes["axis"] % len(keys)})


@_describes("Transpose")
def _transpose(node: Node, resolve: Resolve) -> Subscripts:
    order = node.attributes.get("perm") or range(node.reads[0].rank)[::-1]
    return Subscripts([range(len(order))], [order])


@_describes("Squeeze")
def _squeeze(node: Node, resolve: Resolve) -> Subscripts:
    sizes = [resolve(size) for size in node.reads[0].sizes]
    if not (gone := _axes(node, 1, len(sizes))):
        if not all(isinstance(size, int) for size in sizes):
            raise Unsupported("its axes depend on the sizes")
        gone = [axis for axis, size in enumerate(sizes) if size == 1]
    return Subscripts([range(len(sizes))], [[axis for axis in range(len(sizes)) if axis not in gone]])


@_describes("Unsqueeze")
def _unsqueeze(node: Node, resolve: Resolve) -> Subscripts:
    rank = node.reads[0].rank
    keys: list[Hashable] = list(range(rank))
    for axis in sorted(_axes(node, 1, rank + len(entries(node.reads[1])))):
        keys.insert(axis, None)
    return Subscripts([range(rank)], [keys])


@_describes(
    *(f"Reduce{kind}" for kind in "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare".split()),
    "ArgMax",
    "ArgMin",
)
def _reduce(node: Node, resolve: Resolve) -> Subscripts:
    keys, form = range(node.reads[0].rank), node.attributes
    if node.op.startswith("Arg"):
        gone: Sequence[int] = [keys[form.get("axis", 0)]]
    else:
        gone = _axes(node, 1, len(keys)) or ([] if form.get("noop_with_empty_axes") else keys)
    kept = [None if axis in gone else axis for axis in keys if form.get("keepdims", 1) or axis not in gone]
    return Subscripts([keys], [kept])


@_describes("Slice")
def _slice(node: Node, resolve: Resolve) -> Subscripts:
    x, starts, ends = node.reads[0], entries(node.inputs[1]), entries(node.inputs[2])
    axes = _axes(node, 3, x.rank) or range(len(starts))
    steps = entries(node.inputs[4]) if _input(node, 4) else [1] * len(starts)

    def reaches_end(end: Any, size: Size) -> bool:
        if isinstance(end, int):
            return end >= (size if isinstance(size, int) else _WHOLE)
        return end is not None and resolve(end) is size

    return _changing(
        node,
        [
            axis
            for axis, start, end, step in zip(axes, starts, ends, steps, strict=True)
            if start != 0 or step != 1 or not reaches_end(end, resolve(x.sizes[axis]))
        ],
    )


@_describes("Pad")
def _pad(node: Node, resolve: Resolve) -> Subscripts:
    rank, pads = node.reads[0].rank, entries(node.inputs[1])
    axes = _axes(node, 3, rank) or range(rank)
    return _changing(node, [axis for at, axis in enumerate(axes) if pads[at :: len(axes)] != [0, 0]])


@_describes("Resize")
def _resize(node: Node, resolve: Resolve) -> Subscripts:
    x, form = node.reads[0], node.attributes
    if form.get("keep_aspect_ratio_policy", "stretch") != "stretch" or "crop" in form.get(
        "coordinate_transformation_mode", ""
    ):
        raise Unsupported("it may resample any axis")
    axes = form.get("axes") or range(x.rank)
    if sizes := _input(node, 3):
        same = [
            size is not None and resolve(size) == resolve(x.sizes[axis])
            for axis, size in zip(axes, entries(sizes), strict=True)
        ]
    else:
        same = [scale == 1 for scale in entries(_input(node, 2))]
    return _changing(node, [axis for axis, kept in zip(axes, same, strict=True) if not kept])


@_describes("Tile")
def _tile(node: Node, resolve: Resolve) -> Subscripts:
    return _changing(node, [axis for axis, count in enumerate(entries(node.inputs[1])) if count != 1])


@_describes("Expand")
def _expand(node: Node, resolve: Resolve) -> Subscripts:
    return Subscripts([_from_right(node.reads[0])], [_from_right(node.outputs[0])], broadcasts=True)


@_describes("Gather")
def _gather(node: Node, resolve: Resolve) -> Subscripts:
    keys, picks = list(range(node.reads[0].rank)), _from_right(node.reads[1])
    axis = keys[node.attributes.get("axis", 0)]
    return Subscripts([keys, picks], [[*keys[:axis], *picks, *keys[axis + 1 :]]])


@_describes("GatherElements", "ScatterElements")
def _elements(node: Node, resolve: Resolve) -> Subscripts:
    keys = range(node.reads[0].rank)
    axis = keys[node.attributes.get("axis", 0)]
    others = [None if key == axis else key for key in keys]
    if node.op == "GatherElements":
        return Subscripts([others, keys], [keys])
    return Subscripts([keys, others, others], [keys], {axis})


@_describes("GatherND")
def _gather_nd(node: Node, resolve: Resolve) -> Subscripts:
    (x, indices), shared = node.reads, node.attributes.get("batch_dims", 0)
    if not isinstance(depth := indices.sizes[-1], int):
        raise Unsupported("the number of indexed axes is not known")
    rest, picks = _from_right(x, shared + depth), range(indices.rank - 1)
    return Subscripts([[*range(shared), *[None] * depth, *rest], picks], [[*picks, *rest]])


@_describes("OneHot", "ai.onnx.ml::OneHotEncoder")
def _one_hot(node: Node, resolve: Resolve) -> Subscripts:
    keys = range(node.reads[0].rank)
    axis = node.attributes.get("axis", -1) % (len(keys) + 1)
    return Subscripts([keys], [[*keys[:axis], None, *keys[axis:]]])


@_describes("MatMul", "MatMulInteger", "QLinearMatMul")
def _matmul(node: Node, resolve: Resolve) -> Subscripts:
    slot = 3 if node.op == "QLinearMatMul" else 1
    a, b = node.reads[0], node.reads[slot]
    rows, columns = ["row"] if a.rank > 1 else [], ["column"] if b.rank > 1 else []
    stacks = [_from_right(value, 2) for value in (a, b)]
    return Subscripts(
        [[*stacks[0], *rows, None], *[[]] * (slot - 1), [*stacks[1], None, *columns]],
        [[*max(stacks, key=len), *rows, *columns]],
        broadcasts=True,
    )


@_describes("Gemm")
def _gemm(node: Node, resolve: Resolve) -> Subscripts:
    a = [None, -2] if node.attributes.get("transA") else [-2, None]
    b = [-1, None] if node.attributes.get("transB") else [None, -1]
    return Subscripts([a, b, _from_right(_input(node, 2))], [[-2, -1]], broadcasts=True)


@_describes("Einsum")
def _einsum(node: Node, resolve: Resolve) -> Subscripts:
    left, arrow, right = node.attributes["equation"].replace(" ", "").replace("...", ".").partition("->")
    if not arrow:
        right = "." + "".join(sorted(key for key in left if key.isalpha() and left.count(key) == 1))

    def spelled(term: str, rank: int) -> list[Hashable]:
        before, dots, after = term.partition(".")
        return [*before, *(range(len(term) - 1 - rank, 0) if dots else ()), *after]

    inputs = [spelled(term, value.rank) for term, value in zip(left.split(","), node.reads, strict=True)]
    extra = max(sum(isinstance(key, int) for key in keys) for keys in inputs)
    diagonals = {key for keys in inputs for key in keys if keys.count(key) > 1}
    return Subscripts(inputs, [spelled(right, len(right) - 1 + extra)], diagonals, broadcasts=True)


def picks_own_rows(node: Node, count: Size, resolve: Resolve) -> bool:
    """Whether a gather takes row `i` of its result from sample `i` alone, out of `count`.

    transformers writes `mask[arange(batch)[:, None], arange(length)]`, which exporters turn into a GatherND,
    or into a Gather from the flattened mask at `sample * length + place`.
    """
    x, picks = node.reads
    if (
        (index := picks.node) is None
        or not x.shape
        or not picks.shape
        or resolve(picks.shape[0]) is not count
    ):
        return False
    if node.op == "GatherND":
        whole = resolve(x.shape[0]) is count and not node.attributes.get("batch_dims")
        return whole and joins_own_rows(index, count, resolve)
    if index.op != "Add" or node.attributes.get("axis", 0) or not x.node or x.node.op != "Flatten":
        return False
    for places, starts in (index.reads, index.reads[::-1]):
        if starts.node and starts.node.op == "Mul" and (length := _counted_to(places, resolve)):
            rows, stride = starts.node.reads
            table = [resolve(size) for size in x.node.reads[0].sizes]
            strides = [size and resolve(size) for size in entries(stride)]
            flat = table == [count, length] and resolve(x.shape[1]) == 1
            return flat and strides == [length] and _numbers_rows(rows, count, resolve)
    return False


def joins_own_rows(node: Node, count: Size, resolve: Resolve) -> bool:
    """Whether a node makes indices for GatherND, the first of which is the number of their own row."""
    if node.op != "Concat" or (first := node.reads[0]).shape is None or first.shape[1:][-1:] != (1,):
        return False
    return node.attributes["axis"] % first.rank == first.rank - 1 and _numbers_rows(first, count, resolve)


def _numbers_rows(value: Value, count: Size, resolve: Resolve) -> bool:
    """Whether `value[i]` is `i` throughout, for each of `count` rows."""
    while (node := value.node) and value.shape and resolve(value.shape[0]) is count:
        if node.op != "Unsqueeze" and not (node.op == "Expand" and node.reads[0].rank == value.rank):
            return node.op == "Range" and _counted_to(value, resolve) is count
        value = node.reads[0]
    return False


def _counted_to(value: Value, resolve: Resolve) -> Size | None:
    """The `n` of a value that is `arange(n)`, with any further axes of size 1."""
    while value.node and value.node.op == "Unsqueeze":
        value = value.node.reads[0]
    if value.constant is not None and value.constant.ravel().tolist() == list(range(value.constant.size)):
        return value.constant.size
    if not value.node or value.node.op != "Range":
        return None
    start, end, step = (None if each.known is None else each.known.item() for each in value.node.reads)
    return resolve(end) if end is not None and (start, step) == (0, 1) else None
