"""ONNX Runtime's fused transformer operators, taken apart.

Inside, queries, keys and values are [batch, heads, length, width].
"""

import sys
from collections.abc import Sequence

from onnx import TensorProto

from ortlab.autodiff.builder import Builder
from ortlab.autodiff.rules import lowers
from ortlab.autodiff.tensors import arange, chunks, narrow, reshape_like, stack, zeros_like
from ortlab.autodiff.values import Unsupported, Value

_HIDDEN = -1e30  # Twice this is still finite.


def _width(x: Value) -> int:
    if not isinstance(size := x.sizes[-1], int):
        raise Unsupported("the width of its input is known only at run time")
    return size


def _split(g: Builder, x: Value, sizes: Sequence[int], axis: int = -1) -> list[Value]:
    return g.op("Split", [x, list(sizes)], {"axis": axis}, len(sizes))


def _by_head(g: Builder, x: Value, heads: int) -> Value:
    rows, length, width = g.dims(x)
    return g.Transpose(g.Reshape(x, [rows, length, heads, width / heads], allowzero=1), perm=[0, 2, 1, 3])


def _joined(g: Builder, x: Value) -> Value:
    rows, heads, length, width = g.dims(x)
    return g.Reshape(g.Transpose(x, perm=[0, 2, 1, 3]), [rows, length, heads * width], allowzero=1)


def _shaped(x: Value, like: Value) -> Value:
    """The operators promise shapes that broadcasting alone does not prove."""
    x.shape = like.shape
    return x


def _attend(
    g: Builder,
    q: Value,
    k: Value,
    v: Value,
    biases: Sequence[Value | None],
    scale: float,
    softcap: float = 0.0,
    sinks: Value | None = None,
) -> Value:
    """`sinks` are one more score for each head, whose share goes to no value."""
    (rows, heads, length, width), shared = g.dims(q), g.dim(k, 1)
    factor = g.tensor(scale) if scale else g.Reciprocal(g.Sqrt(g.as_float(width)))

    def product(a: Value, b: Value) -> Value:
        """Heads that share their keys are stacked, so that the keys need not be repeated."""
        stacked = g.Reshape(a, [rows, shared, heads / shared * length, g.dim(a, 3)], allowzero=1)
        b.shape = (*stacked.sizes[:2], *b.sizes[2:])
        return g.Reshape(stacked @ b, [rows, heads, length, g.dim(b, 3)], allowzero=1)

    scores = product(q * factor, g.Transpose(k, perm=[0, 1, 3, 2]))
    if softcap:
        scores = g.Tanh(scores / softcap) * softcap
    for bias in filter(None, biases):
        scores = _shaped(scores + bias, scores)
    if sinks is None:
        weights = g.Softmax(scores, axis=-1)
    else:
        extra = g.Expand(g.Reshape(sinks, [-1, 1, 1]), [rows, heads, length, 1])
        weights = _shaped(narrow(g, g.Softmax(g.Concat(scores, extra, axis=-1), axis=-1), -1, 0, -1), scores)
    return _joined(
        g, product(weights, g.Reshape(v, [rows, shared, g.dim(scores, 3), g.dim(v, 3)], allowzero=1))
    )


def _padding(g: Builder, mask: Value | None, k: Value, filler: float) -> Value | None:
    """A mask is a length for each sample, perhaps followed by a start for each; or else ones and zeros."""
    if mask is None:
        return None
    if mask.rank == 1:
        rows, place = g.dim(k, 0), arange(g, g.dim(k, 2))
        both = g.Unsqueeze(g.Pad(g.as_int(mask), [0, rows]), [1, 2, 3])
        seen = (place < narrow(g, both, 0, 0, rows)) & (place >= narrow(g, both, 0, rows, rows * 2))
    elif mask.rank == 2:  # One column is for broadcasting, and the kernel then ignores the mask.
        seen = g.Or(g.Unsqueeze(mask > 0, [1, 2]), g.dim(mask, 1).equals(1))
    elif mask.rank == 3:
        seen = g.Unsqueeze(mask > 0, [1])
    else:
        raise Unsupported("its mask has four axes")
    return g.Where(seen, 0.0, filler)


def _causal(g: Builder, q: Value, k: Value, cached: Value) -> Value:
    """Query `i` sees the `cached` keys and the first `i + 1` new ones. The kernel never masks the last query,
    which matters where there are more new keys than queries."""
    length = g.dim(q, 2)
    query = g.Unsqueeze(arange(g, length), [1])
    return g.Where(g.Or(arange(g, g.dim(k, 2)) <= query + cached, query.equals(length - 1)), 0.0, _HIDDEN)


@lowers("com.microsoft::Attention", always=True)
def attention(
    g: Builder,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    extra: Value | None = None,
    past_length: Value | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Value]:
    if do_rotary or past_present_share_buffer:
        raise Unsupported("it rotates its keys, or writes into its cache")
    packed = x @ weight if bias is None else x @ weight + bias
    sizes = qkv_hidden_sizes or [_width(weight) // 3] * 3
    q, k, v = (_by_head(g, part, num_heads) for part in _split(g, packed, sizes))
    if past is not None:
        k, v = (g.Concat(g.Gather(past, at), new, axis=2) for at, new in enumerate((k, v)))
    causal = _causal(g, q, k, g.dim(k, 2) - g.dim(q, 2)) if unidirectional else None
    biases = [extra, _padding(g, mask, k, mask_filter_value), causal]
    y = _attend(g, q, k, v, biases, scale)
    return [y, stack(g, [k, v])] if sizes[1] == sizes[2] else [y]


@lowers("com.microsoft::MultiHeadAttention", always=True)
def multi_head_attention(
    g: Builder,
    q: Value,
    k: Value | None = None,
    v: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    extra: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    *in_place: Value | None,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Value]:
    if in_place:
        raise Unsupported("it writes into its cache")

    def unpacked(x: Value, count: int) -> list[Value]:
        """From [batch, length, heads, count, width]."""
        return [g.Reshape(part, [*g.dims(x)[:2], -1]) for part in chunks(g, x, count, 3)]

    if k is None:
        q, k, v = unpacked(q, 3)
    elif v is None:
        k, v = unpacked(k, 2)
    assert v is not None
    if bias is not None:
        parts = _split(g, bias, [_width(q), _width(q), _width(bias) - 2 * _width(q)])
        # Keys and values that are split by head come from a cache, and have their bias already.
        q, k, v = (x + part if x.rank == 3 else x for x, part in zip((q, k, v), parts, strict=True))
    q, k, v = (_by_head(g, x, num_heads) if x.rank == 3 else x for x in (q, k, v))
    cached = g.tensor(0)
    if past_key is not None and past_value is not None:
        k, v, cached = g.Concat(past_key, k, axis=2), g.Concat(past_value, v, axis=2), g.dim(past_key, 2)
    causal = _causal(g, q, k, cached) if unidirectional else None
    biases = [extra, _padding(g, mask, k, mask_filter_value), causal]
    return [_attend(g, q, k, v, biases, scale), k, v]


def _rotated(
    g: Builder, x: Value, places: Value, cos: Value, sin: Value, interleaved: int, span: int
) -> Value:
    """Turns the first `span` features of each head in pairs. `places` is [batch or 1, length]."""
    if span < _width(x):
        turned, kept = _split(g, x, [span, _width(x) - span])
        return g.Concat(_rotated(g, turned, places, cos, sin, interleaved, span), kept, axis=-1)
    cos, sin = (
        g.Unsqueeze(narrow(g, g.Gather(table, places), -1, 0, span // 2), [1]) for table in (cos, sin)
    )
    if interleaved:
        a, b = chunks(g, g.Reshape(x, [*g.dims(x)[:3], span // 2, 2], allowzero=1), 2)
        cos, sin = g.Unsqueeze(cos, [-1]), g.Unsqueeze(sin, [-1])
    else:
        a, b = chunks(g, x, 2)
    ac, bs, bc, as_ = (
        _shaped(part * angle, part) for part, angle in ((a, cos), (b, sin), (b, cos), (a, sin))
    )
    return reshape_like(g, g.Concat(ac - bs, bc + as_, axis=-1), x)


@lowers("com.microsoft::RotaryEmbedding", always=True)
def rotary_embedding(
    g: Builder,
    x: Value,
    places: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: int = 0,
) -> Value:
    if scale != 1 or is_packed_batching:
        raise Unsupported("it has a scale, or a packed batch")
    if cos.shape is None or not isinstance(half := cos.shape[-1], int):
        raise Unsupported("the width of its tables is known only at run time")
    heads = x
    if x.rank == 3:
        heads = _by_head(g, x, num_heads if rotary_embedding_dim else _width(x) // (2 * half))
    if places.rank < 2:  # The first position, for all samples.
        places = g.Unsqueeze(arange(g, g.dim(heads, 2)) + places, [0])
    y = _rotated(g, heads, places, cos, sin, interleaved, rotary_embedding_dim or 2 * half)
    return _joined(g, y) if x.rank == 3 else y


@lowers("com.microsoft::GroupQueryAttention", always=True, note="It takes padding on the right only.")
def group_query_attention(
    g: Builder,
    q: Value,
    k: Value | None,
    v: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    last: Value,
    total: Value,
    cos: Value | None = None,
    sin: Value | None = None,
    position_ids: Value | None = None,
    extra: Value | None = None,
    sinks: Value | None = None,
    key_scale: Value | None = None,
    value_scale: Value | None = None,
    q_norm: Value | None = None,
    k_norm: Value | None = None,
    *newer: Value | None,
    num_heads: int,
    kv_num_heads: int,
    do_rotary: int = 0,
    local_window_size: int = -1,
    qk_norm_epsilon: float = 1e-6,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
) -> list[Value]:
    if key_scale or value_scale or newer:
        raise Unsupported("its cache is quantized, or its queries have lengths of their own")
    if k is None or v is None:
        counts = [num_heads, kv_num_heads, kv_num_heads]
        q, k, v = _split(g, _by_head(g, q, sum(counts)), counts, axis=1)
    else:
        q, k, v = _by_head(g, q, num_heads), _by_head(g, k, kv_num_heads), _by_head(g, v, kv_num_heads)
    if q_norm is not None and k_norm is not None:
        q, k = (
            g.RMSNormalization(x, gain, epsilon=qk_norm_epsilon) for x, gain in ((q, q_norm), (k, k_norm))
        )
    length, total = g.dim(q, 2), g.Reshape(g.as_int(total), [])
    ends = g.Reshape(g.as_int(last), [-1, 1]) + 1
    # Each sample's new tokens follow its own last one. A prompt starts at 0, however it is padded.
    start = (ends - length) * g.as_int(~total.equals(length))
    places = start + arange(g, length)
    if do_rotary:
        if cos is None or sin is None:
            raise Unsupported("it has no rotary tables")
        turns = places
        if position_ids is not None:  # In a prompt, the kernel counts on from the batch's very first id.
            counted = g.Gather(g.Reshape(position_ids, [-1]), 0) + arange(g, length)
            turns = g.Where(total.equals(length), counted, position_ids)
        q, k = (_rotated(g, x, turns, cos, sin, rotary_interleaved, 2 * _width(cos)) for x in (q, k))
    kept, key_places = g.tensor(0), places
    if past_key is not None and past_value is not None:
        kept = g.dim(past_key, 2)
        cached = g.Where(arange(g, kept) < start, arange(g, kept), total + length)  # Unused slots lie ahead.
        k, v = g.Concat(past_key, k, axis=2), g.Concat(past_value, v, axis=2)
        key_places = g.Concat(cached, places, axis=1)
    behind = g.Unsqueeze(places, [1, 3]) - g.Unsqueeze(key_places, [1, 2])
    seen = (behind >= 0) & g.Unsqueeze(key_places < ends, [1, 2])
    if local_window_size > 0:
        seen = seen & (behind < _window(local_window_size))
    if extra is not None:  # Its columns are places too.
        full = [g.dim(q, 0), g.dim(extra, 1), length]
        columns = g.Unsqueeze(g.Min(key_places, g.dim(extra, 3) - 1), [1, 2])
        extra = g.GatherElements(g.Expand(extra, [*full, 1]), g.Expand(columns, [*full, 1]), axis=3)
    if sinks is None and smooth_softmax == 1:
        sinks = g.tensor(0.0)
    y = _attend(g, q, k, v, [extra, g.Where(seen, 0.0, _HIDDEN)], scale, softcap, sinks)
    slots = arange(g, g.Max(total, kept))
    return [y, *(_cache(g, x, slots, start, kept, length) for x in (k, v))]


def _window(size: int) -> int:
    """How many tokens a query sees. Older kernels do not count the query itself, and `predict` runs them."""
    version = getattr(sys.modules.get("onnxruntime"), "__version__", "1.23")
    return size + (tuple(map(int, version.split(".")[:2])) < (1, 23))


def _cache(g: Builder, x: Value, slots: Value, start: Value, kept: Value, length: Value) -> Value:
    """`x` is `kept` old entries and `length` new ones. The new ones move to each sample's `start`."""
    source = g.Where(slots < start, slots, g.Min(slots - start, length - 1) + kept)
    rows, heads, _, width = g.dims(x)
    index = g.Expand(g.Unsqueeze(source, [1, 3]), [rows, heads, 1, width])
    return g.GatherElements(x, index, axis=2) * g.as_float(g.Unsqueeze(slots < start + length, [1, 3]))


@lowers("com.microsoft::EmbedLayerNormalization", always=True)
def embed_layer_norm(
    g: Builder,
    ids: Value,
    segments: Value | None,
    word_table: Value,
    position_table: Value,
    segment_table: Value | None,
    scale: Value,
    shift: Value,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Value]:
    total = g.Gather(word_table, ids)
    places = position_ids or arange(g, g.dim(ids, 1))
    total = _shaped(total + g.Gather(position_table, places), total)
    if segments is not None and segment_table is not None:
        total = _shaped(total + g.Gather(segment_table, segments), total)
    ones = zeros_like(g, ids) if mask is None else mask.equals(1)
    lengths = g.ReduceSum(g.Cast(ones, to=TensorProto.INT32), [1], keepdims=0)
    return [g.LayerNormalization(total, scale, shift, epsilon=epsilon), lengths, total]
