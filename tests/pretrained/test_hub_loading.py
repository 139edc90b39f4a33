"""`load` of `hf://`, with the real huggingface_hub talking to a stand-in for the Hub's server."""

import hashlib
import re
import shutil

import httpx2
import huggingface_hub
import numpy as np
import onnx
import pytest
from huggingface_hub import constants
from huggingface_hub.utils._http import default_client_factory

import ortlab
from ortlab.model import origin
from ortlab.pretrained import repository
from text_models import encoder_folder, encoder_graph, language_folder

COMMIT = "c" * 40


class Hub:
    """Serves each folder in `root` as a repository of the owner `org`."""

    def __init__(self, root):
        self.root, self.sent, self.reachable = root, [], True

    def __call__(self, request):
        if not self.reachable:
            raise httpx2.ConnectError("Name or service not known")
        name, action, revision, file = re.fullmatch(
            r"(?:/api/models)?/org/([^/]+)(?:/(revision|resolve)/([^/]+)/?(.*))?", request.url.path
        ).groups("main")
        folder = self.root / name
        if not folder.is_dir() or revision not in ("main", "v1"):
            code = "RevisionNotFound" if folder.is_dir() else "RepoNotFound"
            return httpx2.Response(404, headers={"X-Error-Code": code})
        if action != "resolve":
            names = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
            return httpx2.Response(200, json={"id": name, "siblings": [{"rfilename": n} for n in names]})
        content = (folder / file).read_bytes()
        tag = hashlib.sha256(content).hexdigest()
        headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{tag}"', "Content-Length": str(len(content))}
        if request.method == "GET":
            self.sent.append(file)
        return httpx2.Response(200, headers=headers, content=content)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = Hub(tmp_path / "hub")
    encoder_folder(server.root / "tiny")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    huggingface_hub.set_client_factory(lambda: httpx2.Client(transport=httpx2.MockTransport(server)))
    yield server
    huggingface_hub.set_client_factory(default_client_factory)


def test_the_float_file_is_taken_and_the_others_are_named(hub, capsys):
    for name in ("model_int8.onnx", "model_fp16.onnx"):
        (hub.root / "tiny/onnx" / name).write_bytes(b"not to be fetched")
    (hub.root / "tiny/modeling.py").write_text("raise SystemExit")
    model = ortlab.load("hf://org/tiny")
    assert re.match("Using 'onnx/model.onnx'.*model_fp16.onnx.*model_int8.onnx", capsys.readouterr().out)
    assert sorted(hub.sent) == ["config.json", "onnx/model.onnx", "tokenizer.json", "tokenizer_config.json"]
    assert ortlab.Session(model).predict(["the cat"]).shape == (1, 4, 8)
    assert origin.origin_of(model.core).source == "hf://org/tiny"


def test_a_named_file_of_a_revision_comes_with_its_data_and_tokenizer(hub):
    onnx.save(
        encoder_graph(),
        hub.root / "tiny/onnx/large.onnx",
        save_as_external_data=True,
        location="weights.bin",
        size_threshold=64,
    )
    apart = ortlab.Predictor("hf://org/tiny@v1/onnx/large.onnx")(["a dog"])
    assert "onnx/weights.bin" in hub.sent and "onnx/model.onnx" not in hub.sent
    np.testing.assert_array_equal(apart, ortlab.Predictor(hub.root / "tiny/onnx/model.onnx")(["a dog"]))


def test_the_cache_serves_without_a_network(hub):
    online = ortlab.Predictor("hf://org/tiny")(["a dog"])
    hub.sent.clear()
    ortlab.load("hf://org/tiny")
    assert not hub.sent
    hub.reachable = False
    np.testing.assert_array_equal(ortlab.Predictor("hf://org/tiny")(["a dog"]), online)
    with pytest.raises(ortlab.FileError, match="has not been downloaded.*cannot be reached"):
        ortlab.load("hf://org/tiny/onnx/model_int8.onnx")


def test_each_failure_has_its_own_error(hub, monkeypatch):
    with pytest.raises(ortlab.FileError, match="There is no repository 'hf://org/tinny'"):
        ortlab.load("hf://org/tinny")
    with pytest.raises(ortlab.FileError, match="has no file 'model.onnx'. Did you mean 'onnx/model.onnx'"):
        ortlab.load("hf://org/tiny/model.onnx")
    with pytest.raises(ortlab.FileError, match="no branch, tag or commit 'v2'"):
        ortlab.load("hf://org/tiny@v2")
    with pytest.raises(ortlab.UsageError, match="no name of a repository"):
        ortlab.load("hf://org/two words")
    with pytest.raises(ortlab.FileError, match="write 'hf://org/tiny'"):
        ortlab.load("org/tiny")
    shutil.copytree(hub.root / "tiny", hub.root / "other")
    hub.reachable = False
    with pytest.raises(ortlab.FileError, match="cannot be reached .Name or service"):
        ortlab.load("hf://org/other")
    huggingface_hub.set_client_factory(default_client_factory)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ortlab.FileError, match="HF_HUB_OFFLINE is set"):
        ortlab.load("hf://org/other")


def test_a_listener_hears_of_every_byte(hub):
    heard = {}
    with repository.reporting_to(lambda activity, done, total: heard.update({activity: (done, total)})):
        ortlab.load("hf://org/tiny")
    size = (hub.root / "tiny/onnx/model.onnx").stat().st_size
    assert heard["Downloading onnx/model.onnx"] == (size, size)


def test_a_generator_on_the_hub(hub):
    language_folder(hub.root / "talker")
    assert ortlab.Generator("hf://org/talker").generate("the cat") == "the cat sat on a mat ."
