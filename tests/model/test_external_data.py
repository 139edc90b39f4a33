import os

import numpy as np
import onnx
import pytest

import ortlab
from ortlab.graph import reading, writing
from support import graph, mlp_graph, normal, run_plain

TEXT = """g (int64[n] i) => (float[n, 200] y) {
    e = Gather(table, i)  q = Cast<to=1>(codes)  h = MatMul(e, q)  t = Tanh(h)  y = MatMul(t, out) }"""
IDS = np.arange(6)


@pytest.fixture(params=[True, False], ids=["one file", "a file each"])
def path(request, tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "READ_AT_ONCE", 0)
    table = normal(200, 100) / 10
    source = graph(TEXT, table=table, out=table.T, codes=normal(100, 100).astype(np.int8))
    onnx.save(source, tmp_path / "m.onnx", save_as_external_data=True, all_tensors_to_one_file=request.param)
    return tmp_path / "m.onnx"


def test_inspection_reads_no_weight(path):
    model = ortlab.load(path)
    view = ortlab.widgets.GraphView(model)
    view.select("e")
    (
        repr(model),
        model._repr_mimebundle_(),
        model.diagnose(),
        model.copy(),
        ortlab.widgets.ParameterTable(model),
    )
    assert list(model.parameters) == ["table"] and model.parameters["out"].shape == (200, 100)
    assert (
        all(tensor.unread for tensor in model.core.contents.tensors)
        and model.core.contents._without_floats is None
    )


def test_it_trains_and_saves_after_its_files_are_gone(path, tmp_path_factory):
    expected, model, predictor = run_plain(path, i=IDS)[0], ortlab.load(path), ortlab.Predictor(path)
    for file in path.parent.iterdir():
        file.unlink()
    session = ortlab.Session(model)
    for output in (session.predict(IDS), predictor(IDS)):
        np.testing.assert_allclose(output, expected, atol=1e-5)
    model.replace_head(3)
    session.step(IDS, IDS % 3)
    model.save(path)
    np.testing.assert_allclose(run_plain(path, i=IDS)[0], session.predict(IDS), atol=1e-5)


@pytest.mark.parametrize("size", [10, None])
def test_data_that_was_overwritten_is_refused(path, size):
    model = ortlab.load(path)
    for file in path.parent.iterdir():
        file.write_bytes(bytes(size or file.stat().st_size))
        os.utime(file, (1, 1))
    with pytest.raises(ortlab.FileError, match="overwritten"):
        model.parameters["table"].value  # noqa: B018


def test_too_many_integer_weights_can_be_inspected_only(path, monkeypatch):
    monkeypatch.setattr(writing, "EXTERNAL_ABOVE", 5000)
    model = ortlab.load(path)
    assert model.summary().parameters == 20000
    with pytest.raises(ortlab.ModelError, match="inspected, but not trained"):
        ortlab.Session(model)


@pytest.mark.parametrize(("store", "opens"), [("blobs/ab", True), ("elsewhere/ab", False)])
def test_data_in_the_shared_blobs_of_the_hugging_face_cache(tmp_path, store, opens):
    repository = tmp_path / "models--org--name"
    snapshot, shared = repository / "snapshots" / "main", tmp_path / store
    for folder in (snapshot, shared, repository / "blobs"):
        folder.mkdir(parents=True)
    onnx.save(mlp_graph(), snapshot / "m.onnx", save_as_external_data=True, location="data", size_threshold=0)
    (repository / "blobs" / "etag").symlink_to((snapshot / "data").rename(shared / "hash"))
    (snapshot / "data").symlink_to("../../blobs/etag")
    if opens:
        np.testing.assert_array_equal(
            ortlab.load(snapshot / "m.onnx").parameters["w1"].value, normal(8, 4) / 2
        )
    else:
        with pytest.raises(ortlab.FileError, match="outside the model's folder"):
            ortlab.load(snapshot / "m.onnx")
