import json

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import torch

import ortlab
from ortlab import extensions
from support import assert_same, graph, normal, points, weights

TEXTS = ["a cab", "", "zz top", "ab ba", "żółć 文字", "x"]
LABELS = np.array([0, 1, 1, 0, 1, 1])


def cubing(op="ortlab.test.Cube"):
    text = (
        "g (float[n, 4] x) => (float[n, 3] y) "
        f"{{ h = MatMul(x, before)  [cube] c = {op}(h)  t = Tanh(c)  y = MatMul(t, after) }}"
    )
    return graph(text, before=normal(4, 5) / 2, after=normal(5, 3))


def reading(middle="Identity"):
    """Strings in, through onnxruntime-extensions' tokenizer with one token for each byte."""
    source = graph(
        f"""g (string[n] text) => (float[n, 2] y) {{
            ids, mask = ai.onnx.contrib.GPT2Tokenizer<padding_length=8>(text)
            e = Gather(table, ids)  m = Cast<to=1>(mask)  u = Unsqueeze(m, last)  k = Mul(e, u)
            s = ReduceSum<keepdims=0>(k, time)  h = {middle}(s)  y = MatMul(h, head)
        }}""",
        table=normal(293, 4) / 4,
        head=normal(4, 2),
        last=np.array([2]),
        time=np.array([1]),
    )
    vocabulary = {token: at for at, token in enumerate(["<|endoftext|>", "ab", *map(chr, range(33, 324))])}
    for name, value in {"vocab": json.dumps(vocabulary), "merges": "#version: 0.2\na b\n"}.items():
        source.graph.node[0].attribute.append(onnx.helper.make_attribute(name, value))
    return source


def test_a_compiled_op_blocks_until_it_is_given_a_gradient(build_library):
    with pytest.warns(UserWarning, match="'before'"):
        model = ortlab.load(cubing())
    session, (x, y) = ortlab.Session(model), points(6)
    assert "<svg" in ortlab.widgets.GraphView(model).svg
    with pytest.raises(
        ortlab.ModelError, match="Nothing provides the operator 'Cube' of the domain 'ortlab.test'"
    ):
        session.step(x, y)

    library = extensions.register(build_library("cube"))
    assert extensions.register(str(build_library("cube"))) is library and extensions.registered() == [library]
    assert library.operators == {"ortlab.test": ("Cube",)} and model.trainable == ["after"]
    np.testing.assert_allclose(
        session.predict(x), np.tanh((x @ normal(4, 5) / 2) ** 3) @ normal(5, 3), atol=1e-5
    )
    assert "define_gradient" in repr(model.diagnose())

    extensions.define_gradient("Cube", lambda grad, x: 3 * x**2 * grad, domain="ortlab.test")
    report = session.check_gradients(x, y)
    assert report.ok and report.tensors["before"].measurable
    extensions.define_gradient("Cube", lambda grad, x: 2 * x**2 * grad, domain="ortlab.test")
    assert not session.check_gradients(x, y).ok

    extensions.remove("libcube.so")
    with pytest.raises(ortlab.ModelError, match="Nothing provides"):
        session.predict(x)


def test_two_libraries_at_once(build_library):
    extensions.register("onnxruntime-extensions"), extensions.register(build_library("cube"))
    extensions.define_gradient("Cube", lambda grad, x: 3 * x**2 * grad, domain="ortlab.test")
    session = ortlab.Session(ortlab.load(reading("ortlab.test.Cube")), optimizer=ortlab.optim.Adam(0.03))
    assert session.model.trainable == ["table", "head"] and session.check_gradients(TEXTS, LABELS).ok
    session.start((TEXTS, LABELS), (TEXTS, LABELS), epochs=40)
    assert session.wait().epochs[-1]["val_loss"] < 0.2


def test_each_bad_library_is_named_and_earlier_ones_stay(build_library, tmp_path):
    good = extensions.register(build_library("cube"))
    (tmp_path / "notes.so").write_text("not a library")
    for library, words in [
        (tmp_path / "gone.so", "no file"),
        ("json", "gives no op library"),
        (tmp_path / "notes.so", "not a shared library"),
        (build_library("plain", "ENTRY=other"), "no RegisterCustomOps"),
        (build_library("newer", "API=999"), "newer runtime"),
        (build_library("newer_op", "OP_API=999", 'DOMAIN="other"'), "newer runtime"),
        (build_library("crashing", "CRASH"), "crashed"),
        (build_library("twin"), "'libtwin.so' and 'libcube.so' both define the domain 'ortlab.test'"),
    ]:
        with pytest.raises(ortlab.ExtensionError, match=words):
            extensions.register(library)
    assert extensions.registered() == [good]
    with pytest.warns(UserWarning):
        assert ortlab.Session(ortlab.load(cubing())).predict(points(2)[0]).shape == (2, 3)


def test_the_diagnosis_suggests_the_package_and_near_matches():
    source = reading()
    assert "register('onnxruntime_extensions')" in repr(ortlab.load(source).diagnose())
    extensions.register("onnxruntime_extensions")
    source.graph.node[0].op_type = "GPT2Tokeniser"
    (missing,) = ortlab.load(source).diagnose().missing
    assert (missing.domain, missing.op) == (
        "ai.onnx.contrib",
        "GPT2Tokeniser",
    ) and "'GPT2Tokenizer'" in missing.advice


def test_strings_in_any_container_give_the_same_result():
    extensions.register("onnxruntime_extensions")

    def trained(texts):
        session = ortlab.Session(ortlab.load(reading()))
        session.step(texts, LABELS), session.fit((texts, LABELS), batch_size=4)
        return weights(session.model) | {
            "output": session.predict(texts),
            "loss": session.evaluate((texts, LABELS))["loss"],
        }

    expected = trained(TEXTS)
    assert np.abs(expected["output"][0] - expected["output"][2]).max() > 0.01
    for texts in (
        np.array(TEXTS),
        np.array(TEXTS, object),
        np.array(TEXTS, "T"),
        pd.Series(TEXTS),
        [text.encode() for text in TEXTS],
    ):
        assert_same(trained(texts), expected)
    session = ortlab.Session(ortlab.load(reading()))
    for bad, words in [
        (["a", None], "missing value in row 1"),
        (pd.Series(["a", np.nan]), "missing value in row 1"),
        (["a", 3], "int 3 in row 1"),
        ([b"\xff", "a"], "UTF-8 in row 0"),
    ]:
        with pytest.raises(ortlab.DataError, match=words):
            session.step(bad, [0, 1])


@pytest.mark.training_wheel
@pytest.mark.parametrize("suffix", ["onnx", "ort"])
def test_saved_and_exported_files_run_on_strings_in_the_stock_runtime(suffix, in_empty_folder):
    from onnxruntime.training import api

    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(extensions.register("onnxruntime_extensions").path)
    session = ortlab.Session(ortlab.load(reading()))
    session.step(TEXTS, LABELS)
    session.model.save("m.onnx"), session.export_artifacts(".", ort_format=True)
    (scores,) = onnxruntime.InferenceSession("m.onnx", options).run(None, {"text": TEXTS})
    np.testing.assert_allclose(scores, session.predict(TEXTS), atol=1e-6)
    module = api.Module(
        f"training_model.{suffix}", api.CheckpointState.load_checkpoint("checkpoint"), session_options=options
    )
    assert float(module(np.array(TEXTS, object), LABELS)) == pytest.approx(session.step(TEXTS, LABELS))


def test_a_saved_session_names_its_library_and_does_not_load_it(build_library, tmp_path):
    extensions.register(build_library("cube"))
    with pytest.warns(UserWarning):
        ortlab.Session(ortlab.load(cubing())).save(tmp_path / "run")
    extensions.remove(build_library("cube"))
    with pytest.raises(ortlab.ExtensionError, match="libcube.so"):
        ortlab.Session.load(tmp_path / "run")
    assert extensions.registered() == []
    extensions.register(build_library("cube"))
    assert ortlab.Session.load(tmp_path / "run").step(*points()) > 0


def test_a_registration_holds_for_predictor_and_ortmodule(build_library):
    class Cubes(torch.nn.Linear):
        def forward(self, x):
            h = super().forward(x)
            return torch.onnx.ops.symbolic("ortlab.test::Cube", (h,), dtype=h.dtype, shape=h.shape, version=1)

    extensions.register(build_library("cube"))
    extensions.define_gradient("Cube", lambda grad, x: 3 * x**2 * grad, domain="ortlab.test")
    x = points(3)[0]
    np.testing.assert_allclose(
        ortlab.Predictor(cubing())(x), np.tanh((x @ normal(4, 5) / 2) ** 3) @ normal(5, 3), atol=1e-5
    )
    module, x = Cubes(4, 2), torch.tensor(x)
    outputs = ortlab.ORTModule(module)(x), torch.nn.Linear.forward(module, x) ** 3
    ours, theirs = ([y, *torch.autograd.grad(y.sum(), module.weight)] for y in outputs)
    torch.testing.assert_close(ours, theirs)
