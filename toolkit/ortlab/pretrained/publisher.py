"""Reads what a model's publisher says about it: how its inputs are prepared, and what its outputs mean."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from onnx import ModelProto, TensorProto

from ortlab.base import files
from ortlab.base.errors import FileError, listing, warn
from ortlab.base.json_files import read_value
from ortlab.data import image
from ortlab.data.language import PAST
from ortlab.data.preprocessor import Preparation, Preprocessor, TargetInfo
from ortlab.finetuning import graft
from ortlab.graph import metadata
from ortlab.graph.signature import FLOATS, Port, inputs_of
from ortlab.model.contents import Contents
from ortlab.pretrained import configs, conversion, graph_files, tokenizer_files
from ortlab.pretrained.repository import Repository, is_on_hub, is_repository, locate

# The record has the classes, and the others describe the folder that the model was once in.
_NOT_KEPT = ("id2label", "label2id", "label_names", "_name_or_path", "auto_map", "transformers.js_config")
_POOLINGS = {"mean": "mean", "mean_tokens": "mean", "cls": "first", "cls_token": "first"}


class Pooling(NamedTuple):
    mode: str
    normalize: bool


class Found(NamedTuple):
    """An ONNX file on this machine, and the repository whose settings are its own, if there is one.

    `source` finds it again, from any working folder.
    """

    path: Path
    source: str
    repository: Repository | None = None
    pooling: Pooling | None = None


def find(source: files.PathLike) -> Found:
    """Downloads and converts what is needed."""
    repository, name = locate(source)
    absolute = str(source if is_on_hub(source) else files.as_path(source).absolute())
    if name is not None and not is_repository(source):  # The graph's outputs stay as the file has them.
        return Found(
            files.as_path(source), absolute, repository if graph_files.has_usual_name(name) else None
        )
    pooling = _pooling(repository)
    graphs = repository if name else conversion.with_graphs(repository)
    path = graphs.graph_path(name or graph_files.main_graph(graphs, repository.name))
    return Found(path, absolute, repository, pooling)


def describe(skeleton: ModelProto, repository: Repository) -> None:
    """Writes the settings into the graph's metadata. A graph that ortlab saved keeps its own."""
    record, own = Preprocessor.of(skeleton), metadata.read(skeleton, configs.CONFIG_KEY)
    if metadata.read(skeleton, "ortlab.preparation"):
        return
    config = configs.model_config(repository)
    inputs = {port.name: port for port in map(Port.of, inputs_of(skeleton.graph))}
    architecture = str(config.get("architectures"))
    if not own:
        _name_outputs(record, config, list(map(Port.of, skeleton.graph.output)))
    causal = False
    if "input_ids" in inputs and "pixel_values" not in inputs and "encoder_hidden_states" not in inputs:
        causal = any(name.startswith(PAST) for name in inputs) or any(
            each in architecture for each in ("ForCausalLM", "LMHeadModel")
        )
        tags = "ForTokenClassification" in architecture
        record.preparation = tokenizer_files.read(repository, config, inputs, causal, tags)
    elif len(inputs) == 1:
        record.preparation = _image_preparation(repository, config, *inputs.values()) or record.preparation
    record.write_into(skeleton)
    if config and not own:
        kept = {key: value for key, value in config.items() if key not in _NOT_KEPT}
        metadata.write(skeleton, configs.CONFIG_KEY, json.dumps(kept))
    if causal and not own and (settings := configs.generation(skeleton, repository).settings):
        metadata.write(skeleton, configs.GENERATION_KEY, json.dumps(settings))


def lacks_pooling(skeleton: ModelProto) -> bool:
    return {output.name for output in skeleton.graph.output}.isdisjoint(("sentence_embedding", "logits"))


def pooled(contents: Contents, pooling: Pooling | None) -> Contents:
    if pooling is None or not lacks_pooling(contents.without_weights):
        return contents
    return graft.with_pooling(contents, *pooling).commit()


def _name_outputs(record: Preprocessor, config: dict[str, Any], outputs: list[Port]) -> None:
    if not record.classes and (names := configs.class_names(config)):
        record.classes = {port.name: names for port in outputs if _has_classes(port, len(names), outputs)}
    kinds = {problem: kind for kind, problem in configs.PROBLEM_TYPES.items()}
    if record.target is None and (kind := kinds.get(str(config.get("problem_type")))):
        record.target = TargetInfo(kind)


def _has_classes(port: Port, count: int, outputs: list[Port]) -> bool:
    if port.dtype not in FLOATS or (port.name != "logits" and len(outputs) > 1):
        return False
    sizes = (port.shape or ())[1:]
    is_open = port.shape is None or not any(isinstance(size, int) for size in sizes)
    return count in sizes or (port.name == "logits" and is_open)


def _image_preparation(repository: Repository, config: dict[str, Any], port: Port) -> Preparation | None:
    if port.dtype not in (*FLOATS, TensorProto.UINT8) or len(port.shape or "NCHW") != 4:
        return None  # Models of sound have such a file too.
    settings = repository.settings("preprocessor_config.json") or config.get("pretrained_cfg")
    return image.from_published(settings, port) if isinstance(settings, dict) else None


def _pooling(repository: Repository) -> Pooling | None:
    """That of a sentence-transformer."""
    if not repository.has("modules.json"):
        return None
    try:
        modules = {
            str(module["type"]).rpartition(".")[2]: str(module["path"])
            for module in read_value(repository.path("modules.json"))
        }
    except (TypeError, KeyError) as error:
        raise FileError(f"The modules.json of '{repository.name}' is no list of modules.") from error
    if "Pooling" not in modules:
        return None
    settings = repository.settings(f"{modules['Pooling']}/config.json")
    modes = settings.get("pooling_mode") or [
        key.removeprefix("pooling_mode_") for key, on in settings.items() if "pooling_mode_" in key and on
    ]
    mode = "+".join(map(str, modes)) if isinstance(modes, list) else str(modes)
    lacking = [name for name in modules if name not in ("Transformer", "Pooling", "Normalize")]
    if mode not in _POOLINGS:
        lacking.insert(0, f"{mode} pooling")
    if lacking:
        warn(
            f"'{repository.name}' makes its embeddings with {listing(lacking)}, which ortlab does not add. "
            "Unless the graph has an output 'sentence_embedding', it gives only the states of the tokens."
        )
        return None
    return Pooling(_POOLINGS[mode], "Normalize" in modules)
