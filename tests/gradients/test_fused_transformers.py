"""The runtime's kernels are the oracle for the forward pass, and their differences for the gradient."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import TensorProto, helper

import ortlab
from differences import disagreement, gradients, in_runtime
from ortlab.autodiff import rules
from ortlab.model import kernel_check
from ortlab.model.runnable import has_faulty_kernel
from support import normal

B, S, H, D = 2, 5, 2, 16
W = H * D
ANGLES = np.arange(12)[:, None] * np.geomspace(1, 0.01, D // 2)
COS, SIN = np.float32(np.cos(ANGLES)), np.float32(np.sin(ANGLES))
MASK = np.int32([[1, 1, 1, 0, 0], [1, 1, 1, 1, 1]])


def r(*shape, seed=0):
    return normal(*shape, seed=[seed, *shape]) / 2


def attention(*rest, **form):
    return "Attention", [r(B, S, 6), r(6, 3 * W), r(3 * W), *rest], {"num_heads": H, **form}


def multi_head(*rest, keys=S, **form):
    inputs = [r(B, S, W), r(B, keys, W, seed=1), r(B, keys, W, seed=2), *rest]
    return "MultiHeadAttention", inputs, {"num_heads": H, **form}


def grouped(*rest, length=S, past=0, last=None, packed=False, **form):
    total = past + length
    new = [r(B, length, 4 * D), r(B, length, 2 * D, seed=1), r(B, length, 2 * D, seed=2)]
    inputs = [np.concatenate(new, -1), None, None] if packed else new
    caches = [r(B, 2, past, D, seed=seed) for seed in (3, 4)]
    lengths = [np.int32(last or [total - 1] * B), np.int32([total])]
    return (
        "GroupQueryAttention",
        [*inputs, *caches, *lengths, *rest],
        {"num_heads": 4, "kv_num_heads": 2, **form},
    )


def embedding(*rest):
    ids = np.int32([[1, 4, 2, 0, 0], [3, 3, 6, 5, 1]])
    return (
        "EmbedLayerNormalization",
        [ids, 1 - MASK, r(7, 8), r(6, 8), r(2, 8), r(8), r(8, seed=1), *rest],
        {},
    )


PLACES = np.array([[0, 0, 1, 2, 3], [4, 5, 6, 7, 8]])
# Each form, and the number of its outputs.
FORMS = {
    "attention": (attention(), 1),
    "attention, lengths": (attention(np.int32([3, 5]), scale=0.1), 1),
    "attention, ends and starts": (attention(np.int32([4, 5, 1, 2])), 1),
    "attention, mask and bias": (attention(MASK, None, r(B, H, S, S), mask_filter_value=-3.0), 1),
    "attention, mask for each query": (attention(np.int32(r(B, S, S) > -0.4)), 1),
    "attention, causal with a cache": (attention(None, r(2, B, H, 3, D), unidirectional=1), 2),
    "attention, narrower values": (
        ("Attention", [r(B, S, 6), r(6, 20), r(20)], {"num_heads": H, "qkv_hidden_sizes": [8, 8, 4]}),
        1,
    ),
    "multi-head, cross": (multi_head(r(3 * W), keys=3), 1),
    "newer: multi-head, cross with a mask": (multi_head(r(3 * W), MASK[:, 1:4], keys=3), 1),
    "newer: multi-head, lengths and one bias": (multi_head(None, np.int32([2, 4]), r(1, H, S, S)), 1),
    "multi-head, mask and bias": (multi_head(None, MASK, r(B, H, S, S), scale=0.3), 1),
    "multi-head, causal with a cache": (
        multi_head(r(3 * W), None, None, r(B, H, 2, D), r(B, H, 2, D, seed=1), unidirectional=1),
        3,
    ),
    "newer: multi-head, causal with more keys": (multi_head(keys=8, unidirectional=1), 1),
    "newer: multi-head, causal with fewer keys": (multi_head(keys=3, unidirectional=1), 1),
    "newer: multi-head, causal with a cache and more keys": (
        multi_head(None, None, None, r(B, H, 2, D), r(B, H, 2, D, seed=1), keys=7, unidirectional=1),
        3,
    ),
    "multi-head, cached cross": (
        ("MultiHeadAttention", [r(B, S, W), r(B, H, 3, D), r(B, H, 3, D, seed=1)], {"num_heads": H}),
        1,
    ),
    "grouped": (grouped(), 3),
    "grouped, packed and rotary": (grouped(COS, SIN, packed=True, do_rotary=1, scale=0.2), 3),
    "grouped, interleaved": (grouped(COS, SIN, do_rotary=1, rotary_interleaved=1), 3),
    "grouped, window": (grouped(local_window_size=2), 3),
    "grouped, next token": (grouped(COS, SIN, length=1, past=4, last=[4, 2], do_rotary=1), 3),
    "rotary": (("RotaryEmbedding", [r(B, S, W), PLACES, COS, SIN], {}), 1),
    "rotary, offset": (("RotaryEmbedding", [r(B, H, S, D), np.array([3]), COS, SIN], {"interleaved": 1}), 1),
    "rotary, partial": (
        (
            "RotaryEmbedding",
            [r(B, S, W), PLACES, COS[:, :4].copy(), SIN[:, :4].copy()],
            {"num_heads": H, "rotary_embedding_dim": 8},
        ),
        1,
    ),
    "embedding": (embedding(MASK), 3),
    "embedding, positions": (embedding(MASK, np.int32([[4, 3, 2, 1, 0]])), 2),
    "newer: softcap and sinks": (grouped(None, None, None, None, r(4), softcap=0.5), 3),
    "newer: smooth": (grouped(smooth_softmax=1), 3),
    "newer: positions in a prompt": (grouped(COS, SIN, PLACES[::-1] % 3, do_rotary=1), 3),
    "newer: positions after a prompt": (
        grouped(COS, SIN, np.array([[7], [1]]), length=1, past=4, do_rotary=1),
        3,
    ),
    "newer: positions and bias": (
        grouped(COS, SIN, PLACES[1:].repeat(2, 0) - 4, r(1, 4, S, S), do_rotary=1),
        3,
    ),
}


def one_node(name):
    import onnxruntime

    if name.startswith("newer") and onnxruntime.__version__.startswith("1.19"):
        pytest.skip("This runtime's kernel lacks the form, or gets it wrong.")
    (op, inputs, form), count = FORMS[name]
    feeds = {f"in{at}": array for at, array in enumerate(inputs) if array is not None}
    slots = [f"in{at}" if array is not None else "" for at, array in enumerate(inputs)]
    outputs = [f"out{at}" for at in range(count)]
    types = dict.fromkeys(outputs, TensorProto.FLOAT) | (
        {"out1": TensorProto.INT32} if "Embed" in op[:5] else {}
    )
    ports = [
        helper.make_tensor_value_info(key, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
        for key, a in feeds.items()
    ]
    graph = helper.make_graph(
        [helper.make_node(op, slots, outputs, domain="com.microsoft", **form)],
        "g",
        ports,
        [helper.make_tensor_value_info(out, kind, None) for out, kind in types.items()],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=9), feeds, types


@pytest.mark.parametrize("name", FORMS)
def test_forward_is_the_kernels_and_the_gradient_its_slope(name):
    model, feeds, types = one_node(name)
    run = in_runtime(model)
    expected = run(feeds)
    cotangents = {out: normal(*expected[out].shape) for out in types if types[out] == TensorProto.FLOAT}
    learning = [
        key for key, a in feeds.items() if a.dtype == np.float32 and a.size and a is not COS and a is not SIN
    ]
    total, _, found = gradients(model, feeds, learning, cotangents)
    assert total == pytest.approx(sum((expected[out] * c).sum() for out, c in cotangents.items()), abs=3e-4)
    for key in learning:
        assert disagreement(run, feeds, key, found[key], cotangents, [1e-2, 3e-3], 3e-3, directions=2) is None


def check_kernels(model, feeds):
    kernel_check.check(ortlab.load(model).core, feeds, threads=1)


@pytest.mark.parametrize("name", FORMS)
def test_the_guard_passes_each_form_and_refuses_it_when_it_is_off_by_a_hundredth(name, monkeypatch):
    model, feeds, _ = one_node(name)
    check_kernels(model, feeds)
    if has_faulty_kernel(node := model.graph.node[0]):
        return
    rule = rules.LOWERINGS[op := f"com.microsoft::{node.op_type}"]

    def wrong(*inputs, **attributes):
        right = rule.function(*inputs, **attributes)
        return [right[0] * 1.01, *right[1:]] if isinstance(right, list) else right * 1.01

    monkeypatch.setitem(rules.LOWERINGS, op, dataclasses.replace(rule, function=wrong))
    with pytest.raises(ortlab.ModelError, match=f"'out0' .{node.op_type}.*differs by 1.0%"):
        check_kernels(model, feeds)


def test_the_guard_ignores_what_a_kernel_gives_for_padding():
    model, feeds, _ = one_node("grouped")
    check_kernels(model, feeds | {"in5": np.int32([1, 4])})


def test_threads_that_share_a_predictor_each_get_their_own_result(monkeypatch):
    angles = np.float32(np.arange(300)[:, None] * np.geomspace(1, 0.01, D // 2))
    monkeypatch.setitem(FORMS, "long", (grouped(np.cos(angles), np.sin(angles), length=300, do_rotary=1), 3))
    model, feeds, _ = one_node("long")
    predictor, alone = ortlab.Predictor(model, threads=1), in_runtime(model)

    def wrong_calls(factor):
        own = feeds | {name: feeds[name] * factor for name in ("in0", "in1")}
        expected = alone(own)["out0"]
        return sum(not np.allclose(predictor(own)["out0"], expected, atol=1e-5) for _ in range(100))

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(wrong_calls, [1, -1, 2, -2])) == [0] * 4
