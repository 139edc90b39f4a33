"""Folders in the Hub's layout: `load` reads what the publisher says, and `save_pretrained` writes it."""

import json
import pickle
import shutil

import numpy as np
import onnx
import pytest

import ortlab
from support import graph, mlp_graph, normal, run_plain
from text_models import encoder_folder, language_folder, write

TEXTS = ["the cat sat on a mat", "dogs ran"]
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def folder(tmp_path):
    return encoder_folder(tmp_path / "base")


def as_sentence_transformer(folder, pooling, *more):
    names = ["Transformer", "Pooling", *more]
    write(
        folder,
        modules=[{"type": f"st.models.{name}", "path": f"{at}_{name}"} for at, name in enumerate(names)],
    )
    write(folder / "1_Pooling", config=pooling)


@pytest.mark.parametrize(
    ("pooling", "more", "expected"),
    [
        ({"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False}, [], lambda x: x.mean(0)),
        ({"pooling_mode": "cls"}, ["Normalize"], lambda x: x[0] / np.linalg.norm(x[0])),
    ],
)
def test_a_sentence_transformer_brings_its_pooling(folder, pooling, more, expected):
    as_sentence_transformer(folder, pooling, *more)
    alone = [expected(ortlab.Predictor(folder / "onnx/model.onnx")([text])[0]) for text in TEXTS]
    model = ortlab.load(folder)
    assert list(model.outputs) == ["sentence_embedding"]
    np.testing.assert_allclose(ortlab.Session(model).predict(TEXTS), alone, atol=1e-6)
    np.testing.assert_allclose(ortlab.Predictor(folder)(TEXTS), alone, atol=1e-6)
    model.replace_head(["a", "b"]).save_pretrained(folder)
    assert list(ortlab.load(folder).outputs) == ["logits"]


def test_a_pooling_that_cannot_be_added_is_named(folder):
    as_sentence_transformer(folder, {"pooling_mode": "max"}, "Dense")
    with pytest.warns(UserWarning, match="'max pooling', 'Dense'"):
        assert list(ortlab.load(folder).outputs) == ["last_hidden_state"]


def test_settings_name_no_file_outside_the_folder(folder, tmp_path):
    write(tmp_path / "outside", config={"pooling_mode": "mean"})
    write(folder, modules=[{"type": "Pooling", "path": "../outside"}])
    with pytest.warns(UserWarning, match="does not add"):
        assert list(ortlab.load(folder).outputs) == ["last_hidden_state"]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ({"2": "c", "0": "a", "1": "b"}, ["a", "b", "c"]),
        ({"0": "LABEL_0", "1": "LABEL_1", "2": "LABEL_2"}, None),
        ({"0": "a", "1": "b"}, None),
    ],
)
def test_classes_are_named_in_the_order_of_their_numbers(tmp_path, names, expected):
    onnx.save(mlp_graph(), write(tmp_path, config={"id2label": names}) / "model.onnx")
    assert ortlab.load(tmp_path).classes == expected


def test_a_file_takes_the_settings_beside_it_only_if_they_are_its_own(tmp_path):
    write(tmp_path, config={"id2label": dict(enumerate("abc"))})
    onnx.save(mlp_graph(), tmp_path / "mine.onnx")
    ortlab.load(mlp_graph()).replace_head(["x", "y", "z"]).save(tmp_path / "model.onnx")
    assert ortlab.load(tmp_path / "mine.onnx").classes is None
    assert ortlab.load(tmp_path / "model.onnx").classes == ["x", "y", "z"]


def test_a_folder_without_one_whole_graph(tmp_path):
    with pytest.raises(ortlab.FileError, match="holds no ONNX file"):
        ortlab.load(tmp_path)
    (tmp_path / "pytorch_model.bin").write_bytes(pickle.dumps({}))
    with pytest.raises(ortlab.FileError, match="'pytorch_model.bin' is a pickle"):
        ortlab.load(tmp_path)
    for name in ("text_model", "vision_model"):
        onnx.save(mlp_graph(), tmp_path / f"{name}.onnx")
    with pytest.raises(ortlab.FileError, match="several graphs.*text_model.onnx.*vision_model.onnx"):
        ortlab.load(tmp_path)


@pytest.mark.parametrize("name", ["config", "tokenizer", "tokenizer_config", "modules"])
@pytest.mark.parametrize("content", ["{", "[1]"])
def test_a_damaged_settings_file_is_an_error(folder, name, content):
    (folder / f"{name}.json").write_text(content)
    with pytest.raises(ortlab.Error, match=r"\.json|tokenizer"):
        ortlab.load(folder)


def test_the_record_goes_wherever_the_weights_go(folder, tmp_path):
    model = ortlab.load(folder).replace_head(["no", "yes"])
    shutil.rmtree(folder)
    expected = ortlab.Predictor(model).classify(TEXTS)
    model.save(tmp_path / "one.onnx")
    ortlab.Session(model).save(tmp_path / "run.ortlab")
    twins = [model.copy(), pickle.loads(pickle.dumps(model)), ortlab.load(tmp_path / "one.onnx")]
    for at, twin in enumerate([*twins, ortlab.Session.load(tmp_path / "run.ortlab").model]):
        assert ortlab.Predictor(twin).classify(TEXTS) == expected
        twin.save_pretrained(tmp_path / str(at))
        config = json.loads((tmp_path / str(at) / "config.json").read_text())
        assert (config["model_type"], config["architectures"]) == ("bert", ["BertForSequenceClassification"])
        assert config["id2label"] == {"0": "no", "1": "yes"}


def test_the_saved_files_say_all_that_the_graphs_metadata_says(folder, tmp_path):
    """Other programs read only those."""
    model, saved = ortlab.load(folder).replace_head(["no", "yes"]), tmp_path / "saved"
    model.save_pretrained(saved)
    bare = onnx.load(saved / "onnx/model.onnx")
    del bare.metadata_props[:]
    onnx.save(bare, saved / "onnx/model.onnx")
    again = ortlab.load(saved)
    assert repr(again.preprocessor) == repr(model.preprocessor)
    assert ortlab.Predictor(again).classify(TEXTS) == ortlab.Predictor(model).classify(TEXTS)
    assert json.loads((saved / "tokenizer.json").read_text())["padding"] is None


def test_a_saved_language_model_still_knows_where_to_end(tmp_path):
    ortlab.load(language_folder(tmp_path / "base")).save_pretrained(tmp_path / "saved")
    assert ortlab.Generator(tmp_path / "saved").generate("on") == "on a mat ."
    assert json.loads((tmp_path / "saved/generation_config.json").read_text())["eos_token_id"] == 3


def test_a_fixed_batch_is_freed_only_where_samples_do_not_meet(tmp_path):
    text = "g (float[1, 2, 2] x) => (float[1, 3] y) {{ flat = Reshape(x, shape)  {}  y = MatMul(h, w) }}"
    x, w = normal(5, 2, 2), normal(4, 3)
    for step, size in (("h = Relu(flat)", "batch"), ("h = Softmax<axis=0>(flat)", 1)):
        ortlab.load(graph(text.format(step), w=w, shape=np.array([1, 4]))).save_pretrained(
            tmp_path / str(size)
        )
        again = ortlab.load(tmp_path / str(size))
        assert (again.inputs["x"][0], again.outputs["y"][0]) == (size, size)
    (y,) = run_plain(tmp_path / "batch/onnx/model.onnx", x=x)
    np.testing.assert_allclose(y, np.maximum(x.reshape(5, 4), 0) @ w, atol=1e-6)


def test_the_card_keeps_names_as_text_and_a_persons_words_whole(tmp_path):
    model, card = ortlab.load(mlp_graph()), tmp_path / "README.md"
    model.replace_head(["<script>", "a\n```\n# b"]).save_pretrained(tmp_path)
    assert all(line.startswith("    ") for line in card.read_text().splitlines() if "<script>" in line)
    assert "\n# b" not in card.read_text()
    model.replace_head(["elm", "oak"]).save_pretrained(tmp_path)
    assert "oak" in card.read_text()
    card.write_text(edited := card.read_text().replace("An ONNX model", "Trees"))
    model.replace_head(["ash", "fir"]).save_pretrained(tmp_path)
    assert card.read_text() == edited
