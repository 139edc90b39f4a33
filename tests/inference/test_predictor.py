"""Every result is compared three ways: bound, unbound, and with an oracle."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers as hf
from architectures import SMALL
from onnx import TensorProto, helper

import ortlab
from support import export, graph, mlp, mlp_graph, normal, points, run_plain

X = points(6)[0]


def both(source, inputs):
    bound, unbound = (ortlab.Predictor(source, binds)(inputs) for binds in (True, False))
    assert type(bound) is type(unbound)
    if isinstance(bound, torch.Tensor):
        assert torch.equal(bound.double(), unbound.double())
    else:
        np.testing.assert_equal(bound, unbound)
    return bound


@pytest.mark.parametrize(
    "x",
    [
        X,
        X.T.copy().T,
        np.repeat(X, 2, 1)[:, ::2],
        X.astype(">f8"),
        torch.tensor(X.T.copy()).T,
        torch.tensor(np.repeat(X, 2, 0), requires_grad=True)[::2],
    ],
    ids=["plain", "transposed", "sliced", "big-endian", "torch transposed", "torch sliced"],
)
def test_any_layout_gives_the_same_result_of_the_same_kind(x):
    result = both(mlp_graph(), x)
    assert type(result) is type(x)
    np.testing.assert_allclose(result, run_plain(mlp_graph(), x=X)[0], atol=1e-6)


@pytest.mark.parametrize(
    "name",
    "float double float16 bfloat16 float8e4m3fn float8e5m2 bool "
    "int8 int16 int32 int64 uint8 uint16 uint32 uint64".split(),
)
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_every_element_type_with_scalars_and_empty_tensors(name, shape):
    dtype, dims = (
        helper.tensor_dtype_to_np_dtype(getattr(TensorProto, name.upper())),
        "[n, 3]" if shape else "",
    )
    x = np.asarray(np.abs(3 * np.random.default_rng(0).standard_normal(shape))).astype(dtype)
    result = both(graph(f"g ({name}{dims} x) => ({name}{dims} y) {{ y = Identity(x) }}", 21), x)
    assert (result.dtype, result.shape, result.tobytes()) == (x.dtype, x.shape, x.tobytes())
    assert not np.shares_memory(result, x)


def test_bfloat16_from_torch():
    x = torch.randn(2, 3).bfloat16()
    assert torch.equal(both(graph("g (bfloat16[n, 3] x) => (bfloat16[3, n] y) { y = Transpose(x) }"), x), x.T)


def test_strings_sequences_and_maps():
    assert list(both(graph("g (string[n] x) => (string[n] y) { y = StringConcat(x, x) }"), ["é", ""])) == [
        "éé",
        "",
    ]
    parts = both(graph("g (float[n, 4] x) => (seq(float[1, 4]) y) { y = SplitToSequence(x) }"), X)
    np.testing.assert_array_equal(np.concatenate(parts), X)
    source = graph(
        "g (float[n, 4] x) => (seq(map(int64, float)) y) { y = ai.onnx.ml.ZipMap<classlabels_int64s=[5, 6, "
        "7, 8]>(x) }"
    )
    source.opset_import.append(helper.make_opsetid("ai.onnx.ml", 3))
    assert both(source, X)[2] == dict(zip([5, 6, 7, 8], X[2], strict=True))


def test_changing_and_data_dependent_shapes_never_overwrite_an_earlier_result():
    predictor = ortlab.Predictor(graph("g (float[n] x) => (int64[1, k] y, float[n] x) { y = NonZero(x) }"))
    inputs = [np.maximum(normal(size, seed=seed), 0) for seed, size in enumerate([9, 9, 9, 4, 0, 30] * 20)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(predictor, inputs))
    del predictor
    for x, result in zip(inputs, results, strict=True):
        np.testing.assert_equal(result, {"y": np.array(x.nonzero()), "x": x})
        assert not np.shares_memory(result["x"], x)


@pytest.mark.parametrize("binds", [True, False])
@pytest.mark.parametrize("make", [np.zeros, torch.zeros])
def test_buffers(make, binds):
    predictor = ortlab.Predictor(mlp_graph(), binds)
    buffer = make((6, 3), dtype=np.float32 if make is np.zeros else torch.float32)
    assert predictor(X, out=buffer) is buffer
    np.testing.assert_array_equal(buffer, predictor(X))
    for bad in (
        np.zeros((5, 3), np.float32),
        np.zeros((6, 3)),
        np.zeros((3, 6), np.float32).T,
        X.reshape(-1)[:18].reshape(6, 3),
    ):
        with pytest.raises(ortlab.DataError):
            predictor(X, out=bad)


def test_it_follows_a_models_training():
    session = ortlab.Session(model := mlp(dropout=True))
    predictor = ortlab.Predictor(model)
    before = predictor(X)
    session.fit(points())
    np.testing.assert_allclose(predictor(x=X), session.predict(X), atol=1e-6)
    assert np.abs(predictor(X) - before).max() > 1e-3


def test_newer_opsets_and_fixed_batches():
    expected = run_plain(mlp_graph(), x=X)[0]
    fixed = mlp_graph()
    fixed.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 4
    for source in (mlp_graph(25), fixed):
        np.testing.assert_allclose(both(source, X), expected, atol=1e-6)


def test_a_python_op_works_and_fails_cleanly():
    source = graph("g (float[n, 4] x) => (float[n, 4] y) { y = ai.onnx.contrib.Served(x) }")
    ortlab.extensions.define("Served", np.sin)
    try:
        predictor = ortlab.Predictor(source)
        np.testing.assert_array_equal(predictor(X), np.sin(X))
        ortlab.extensions.define("Served", lambda x: 1 / 0)
        with pytest.raises(ortlab.ExtensionError, match="ZeroDivisionError"):
            predictor(X)
    finally:
        ortlab.extensions.remove("onnxruntime_extensions")


@pytest.mark.parametrize(
    "task",
    [
        "Model",
        "ForSequenceClassification",
        "ForTokenClassification",
        "ForQuestionAnswering",
        "ForMultipleChoice",
    ],
)
@pytest.mark.slow
def test_encoder_tasks_take_a_tokenizers_output_as_it_comes(task):
    tokenizer = hf.AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    bert = getattr(hf, f"Bert{task}")(hf.BertConfig(**SMALL)).eval()
    tokens = tokenizer(
        ["a short one", "and a rather longer one"],
        padding=True,
        return_tensors="pt",
        return_offsets_mapping=True,
    )
    if task == "ForMultipleChoice":
        tokens = {name: value[None] for name, value in tokens.items()}
    args = tokens["input_ids"], tokens["attention_mask"]

    class Positional(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.bert = bert

        def forward(self, ids, mask):
            return tuple(self.bert(ids, mask).values())

    source = export(Positional().eval(), args, free=range(args[0].ndim))
    for entry, name in zip(source.graph.input, ("input_ids", "attention_mask"), strict=True):
        source.graph.node.insert(0, helper.make_node("Identity", [name], [entry.name]))
        entry.name = name
    bound, unbound = (
        [*result.values()] if isinstance(result, dict) else [result]
        for result in (ortlab.Predictor(source, binds)(tokens) for binds in (True, False))
    )
    torch.testing.assert_close(bound, unbound, rtol=0, atol=0)
    torch.testing.assert_close(bound, list(bert(*args).values()), rtol=1e-4, atol=1e-5)
    if task == "ForSequenceClassification":
        np.testing.assert_allclose(both(source, tokenizer("a short one")), bound[0][:1], atol=1e-5)


def test_image_classification():
    from architectures import build

    module, inputs, free = build("ResNet")
    x = inputs(3, 3)[0].to(memory_format=torch.channels_last)
    torch.testing.assert_close(
        both(export(module, inputs(2, 2), free=free), x), module(x), rtol=1e-4, atol=1e-5
    )


@pytest.mark.parametrize(
    ("device", "words"),
    [("cuda", "no CUDAExecutionProvider"), ("tensorrt", "InferenceSession of your own"), ("gpu", "'cuda'")],
)
def test_a_missing_provider_is_an_error(device, words):
    with pytest.raises(ortlab.Error, match=words):
        ortlab.Predictor(mlp_graph(), device=device)


def test_bad_inputs_are_named():
    for inputs, words in [(X[:, :3].copy(), "x"), ({"z": X}, "no input 'z'"), (X[0], "batch axis")]:
        with pytest.raises(ortlab.DataError, match=words):
            ortlab.Predictor(mlp_graph())(inputs)


def test_the_timing_helper_measures_and_plots_each_way():
    timing = ortlab.time_binding(mlp_graph(), X, seconds=0.01)
    assert list(timing.milliseconds) == ["unbound", "bound", "bound, reusing buffers"]
    assert timing._repr_png_().startswith(b"\x89PNG")
