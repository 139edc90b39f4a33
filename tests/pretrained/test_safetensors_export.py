"""A folder with only safetensors is exported once, and gives transformers' numbers."""

import json
import shutil
import sys

import numpy as np
import pytest
import torch
import transformers as hf
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

import ortlab
from ortlab.pretrained import conversion
from text_models import VOCABULARY, encoder_folder, language_folder

pytestmark = pytest.mark.slow
SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 12}
TEXTS = ["the cat sat on a mat", "dogs ran", "a"]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", tmp_path / "assets")
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", tmp_path / "assets")


def bert(folder, kind=hf.BertForSequenceClassification, **saving):
    torch.manual_seed(0)
    names = {"id2label": {0: "no", 1: "yes"}, "initializer_range": 0.5}
    module = kind(hf.BertConfig(vocab_size=len(VOCABULARY), **SIZES, **names)).eval()
    shutil.rmtree(encoder_folder(folder) / "onnx")
    module.save_pretrained(folder, **saving)
    return module


def edit_config(folder, **changes):
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | changes)
    )


def test_a_classifier_in_shards_is_exported_once_and_runs_none_of_its_code(tmp_path, monkeypatch):
    module = bert(folder := tmp_path / "bert", max_shard_size=4000)
    (folder / "own.py").write_text("raise SystemExit")
    edit_config(folder, auto_map={"AutoConfig": "own.Config"}, _attn_implementation="someone/kernel")
    model = ortlab.load(folder)
    assert model.classes == ["no", "yes"] and set(model.trainable) == dict(module.named_parameters()).keys()
    expected = module(
        **hf.AutoTokenizer.from_pretrained(encoder_folder(tmp_path / "t"))(
            TEXTS, padding=True, return_tensors="pt"
        )
    )
    np.testing.assert_allclose(ortlab.Session(model).predict(TEXTS), expected.logits.detach(), atol=1e-5)
    exports = []
    monkeypatch.setattr(conversion, "_export", lambda *given: exports.append(given[-1].mkdir()))
    ortlab.Predictor(folder)
    assert not exports
    module.save_pretrained(folder, max_shard_size=4000)  # As after more training.
    conversion.with_graphs(conversion.Repository(folder))
    assert exports


def test_a_masked_language_model_comes_as_its_encoder(tmp_path):
    module, ids = bert(tmp_path / "bert", hf.BertForMaskedLM), torch.tensor([[2, 7, 9, 3]])
    found = ortlab.Predictor(tmp_path / "bert")(["cat sat"])
    np.testing.assert_allclose(found, module.bert(ids).last_hidden_state.detach(), atol=1e-5)


def test_a_language_model_generates_what_transformers_does(tmp_path):
    torch.manual_seed(0)
    config = hf.LlamaConfig(vocab_size=len(VOCABULARY), **SIZES, initializer_range=0.5, eos_token_id=3)
    (language_folder(tmp_path / "lm") / "model.onnx").unlink()
    module = hf.LlamaForCausalLM(config).eval()
    module.save_pretrained(tmp_path / "lm")
    expected = module.generate(torch.tensor([[5, 7]]), max_new_tokens=6)[0]
    for source in (tmp_path / "lm", ortlab.load(tmp_path / "lm")):
        found = ortlab.Generator(source).generate("the cat", max_new_tokens=6)
        assert found.split() == [VOCABULARY[token] for token in expected if token > 4]
    source.quantize().save_pretrained(tmp_path / "int8")
    assert (
        ortlab.Generator(tmp_path / "int8").generate("the cat", max_new_tokens=2).split() == found.split()[:4]
    )


def test_what_cannot_be_exported_is_refused(tmp_path, monkeypatch):
    bert(folder := tmp_path / "bert")
    tensors = load_file(folder / "model.safetensors")
    save_file(
        {name: each.clone() for name, each in tensors.items() if "classifier" not in name},
        folder / "model.safetensors",
    )
    with pytest.raises(ortlab.ModelError, match="lacks the weights 'classifier.bias'"):
        ortlab.load(folder)
    (folder / "model.safetensors").write_bytes(b"cut")
    with pytest.raises(ortlab.FileError, match="damaged"):
        ortlab.load(folder)
    edit_config(folder, model_type="my-own")
    with pytest.raises(ortlab.ModelError, match="never runs a repository's own code"):
        ortlab.load(folder)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ortlab.InstallationError, match=r"\[transformers\]"):
        ortlab.load(folder)
