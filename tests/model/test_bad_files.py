import contextlib
import io
import os

import onnx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ortlab
from support import graph, mlp, mlp_graph

WHOLE = mlp_graph().SerializeToString()


def torch_checkpoint():
    torch.save({"weight": torch.zeros(2)}, file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "is empty"),
        (WHOLE[: len(WHOLE) // 2], "cut short"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html></html>", "HTML"),
        (torch_checkpoint(), "torch checkpoint"),
        (b"\x14\0\0\0ORTM" + bytes(20), "ORT format"),
        (graph("g (float[1] x) => (float[1] y) { a = Add(x, y)  y = Relu(a) }").SerializeToString(), "cycle"),
        (graph("g (float[1] x) => (float[1] y) { y = Add(x, lost) }").SerializeToString(), "reads 'lost'"),
        (
            graph(
                "g (float[1, 1, 4] x) => (float y) { y = MaxPool<kernel_shape=[2], strides=[0]>(x) }"
            ).SerializeToString(),
            "must be positive",
        ),
        (mlp_graph(6).SerializeToString(), "opset 6"),
        (
            graph(
                'g (float[1] x) => (float[1] y) { y = local.F(x) } <domain: "local", opset_import: '
                '["local": 1]> F (a) => (b) { b = local.F(a) }'
            ).SerializeToString(),
            "levels deep",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_cause_is_named(content, words, tmp_path):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(ortlab.Error, match=words):
        ortlab.load(tmp_path / "m.onnx")


def test_paths_that_are_no_file(tmp_path):
    for source, words in [
        (tmp_path / "none.onnx", "No such file"),
        (tmp_path, "folder"),
        (torch.nn.ReLU(), "from_torch"),
    ]:
        with pytest.raises(ortlab.Error, match=words):
            ortlab.load(source)
    with pytest.raises(ortlab.FileError, match="Cannot write"):
        mlp().save(tmp_path / "missing" / "m.onnx")


@pytest.mark.parametrize(
    ("location", "words"),
    [("gone.data", "missing"), ("../m.data", "outside"), ("link", "outside"), ("short", "cut short")],
)
def test_bad_external_data(location, words, tmp_path):
    onnx.save(
        model := mlp_graph(),
        tmp_path / "m.onnx",
        save_as_external_data=True,
        location="m.data",
        size_threshold=0,
    )
    (folder := tmp_path / "inner").mkdir()
    os.symlink(tmp_path / "m.data", folder / "link")
    (folder / "short").write_bytes(bytes(9))
    model.graph.initializer[0].external_data[0].value = location
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(ortlab.FileError, match=words):
        ortlab.load(folder / "m.onnx")


@settings(max_examples=500)
@given(st.integers(0, len(WHOLE) - 1), st.integers(0, 255))
@pytest.mark.filterwarnings("ignore")
def test_any_altered_byte_gives_a_model_or_a_clear_error(place, byte):
    with contextlib.suppress(ortlab.Error):
        assert isinstance(ortlab.load(WHOLE[:place] + bytes([byte]) + WHOLE[place + 1 :]), ortlab.Model)
