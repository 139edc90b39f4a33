"""Exports a repository that has only safetensors with transformers, once, and keeps the result.

transformers is given the settings and the tensors, and never the folder. So it can neither run a
repository's code nor unpickle one of its files.
"""

import hashlib
import inspect
import json
import os
import tempfile
from pathlib import Path
from typing import Any

from ortlab.base.errors import FileError, InstallationError, ModelError, listing
from ortlab.graph import writing
from ortlab.pretrained import repository
from ortlab.pretrained.repository import Repository
from ortlab.torch_export import running

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_FORMAT = 1  # Raise it when a change here makes the cached graphs obsolete.
# Their last layers serve only to pretrain the encoder, which is what a user wants of them.
_PRETRAINING = ("ForMaskedLM", "ForPreTraining", "ForMaskedImageModeling")
_MORE_RESULTS = ("output_attentions", "output_hidden_states", "return_dict", "torchscript")


def with_graphs(source: Repository) -> Repository:
    """`source` if it has ONNX files, and otherwise a folder in the cache with those of its weights."""
    from huggingface_hub import cached_assets_path

    if source.listed(".onnx"):
        return source
    names, config = _weight_files(source), source.settings("config.json")
    if not config:
        raise FileError(f"'{source.name}' has weights, but no config.json to say what model they belong to.")
    paths = list(map(source.path, names))
    stamps = [(os.path.realpath(path), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    key = hashlib.sha256(json.dumps([_FORMAT, config, stamps]).encode()).hexdigest()[:24]
    try:
        folder = cached_assets_path("ortlab", "exported", "onnx") / key
        if not folder.is_dir():
            repository.announce("Exporting to ONNX")
            with tempfile.TemporaryDirectory(dir=folder.parent) as temporary:
                _export(source, config, paths, Path(temporary, key))
                if not folder.is_dir():  # Another process may have been first.
                    os.rename(Path(temporary, key), folder)
    except OSError as error:
        raise FileError(f"Cannot keep the exported graph: {error}. Set HF_HOME to another folder.") from error
    return Repository(folder)


def _weight_files(source: Repository) -> list[str]:
    if source.has(_WEIGHTS):
        return [_WEIGHTS]
    shards = source.settings(_INDEX).get("weight_map")
    if isinstance(shards, dict) and shards:
        names = sorted(set(map(str, shards.values())))
        if unknown := set(names) - set(source.listed(".safetensors")):
            raise FileError(f"'{source.name}' lacks the safetensors files {listing(sorted(unknown))}.")
        return names
    if source.has("adapter_config.json"):
        advice = " It is an adapter: load its base model, and call model.load_adapter with the folder."
    elif pickles := [name for end in (".bin", ".pt", ".pth", ".ckpt") for name in source.listed(end)]:
        advice = (
            f" {listing(pickles[:1])} is a pickle, which could run code, so ortlab does not open it. If you "
            "trust it, load it yourself and use ortlab.from_torch."
        )
    else:
        advice = ""
    kind = "repository" if repository.is_on_hub(source.name) else "folder"
    raise FileError(f"The {kind} '{source.name}' holds no ONNX file and no {_WEIGHTS}.{advice}")


def _export(source: Repository, config: dict[str, Any], weights: list[Path], folder: Path) -> None:
    try:
        import torch
        import transformers
    except ImportError as error:
        raise InstallationError(
            f"'{source.name}' has no ONNX file, and exporting its weights needs torch and transformers "
            f"({error}). Run: pip install 'ortlab-core[transformers]'"
        ) from error
    from ortlab.pretrained import language_models, torch_graphs

    with torch.random.fork_rng(devices=[]):
        model = _build(transformers, source.name, config, weights)
    if model.main_input_name == "input_ids" and model.can_generate():
        language_models.write_graphs(model, folder)
        return
    inputs, free_axes = _example(torch, source, model)

    def call(model: Any, given: dict[str, Any]) -> dict[str, Any]:
        outputs = {name: each for name, each in model(**given).items() if isinstance(each, torch.Tensor)}
        states = {name: outputs.pop(name) for name in list(outputs) if name.endswith("hidden_state")}
        outputs.pop("pooler_output", None)
        return outputs or states

    with torch.no_grad(), running.exporting(type(model).__name__):
        skeleton, tensors = torch_graphs.export(model, call, inputs, free_axes)
    folder.mkdir()
    writing.write(skeleton, tensors, folder / "model.onnx")


def _build(transformers: Any, name: str, config: dict[str, Any], weights: list[Path]) -> Any:
    import safetensors.torch

    if "pretrained_cfg" in config:
        config = config | {
            "model_type": "timm_wrapper",
            "architectures": ["TimmWrapperForImageClassification"],
        }
    kind, architecture = str(config.get("model_type")), str((config.get("architectures") or ["Model"])[0])
    if kind not in transformers.CONFIG_MAPPING:
        raise ModelError(
            f"transformers {transformers.__version__} does not know the model type {kind!r:.60} of '{name}', "
            "and ortlab never runs a repository's own code. Look for an ONNX version of the model."
        )
    if config.get("quantization_config"):
        raise ModelError(f"The weights of '{name}' are quantized for torch. Load its float or ONNX version.")
    try:
        tensors = {key: each for path in weights for key, each in safetensors.torch.load_file(path).items()}
    except safetensors.SafetensorError as error:
        raise FileError(f"The weights of '{name}' are damaged: {error}") from error
    verbosity, bars = transformers.logging.get_verbosity(), transformers.logging.is_progress_bar_enabled()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        settings = transformers.CONFIG_MAPPING[kind].from_dict(_without_kernels(config))
        maker: Any = getattr(transformers, architecture, None)
        if architecture.endswith(_PRETRAINING) or (maker is None and architecture.endswith("Model")):
            maker = transformers.MODEL_MAPPING[type(settings)]
        if transformers.PreTrainedModel not in getattr(maker, "__mro__", ()):
            raise ValueError(f"it has no architecture {architecture!r:.60}")
        model, found = maker.from_pretrained(
            None,
            config=settings,
            state_dict=tensors,
            dtype="float32",
            attn_implementation="eager",
            output_loading_info=True,
        )
    except ImportError as error:
        raise InstallationError(f"transformers cannot build '{name}': {str(error).strip()}") from error
    except MemoryError:
        raise
    except Exception as error:  # Each model checks its settings in its own way.
        raise ModelError(f"transformers cannot build '{name}': {error}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)
        if bars:
            transformers.logging.enable_progress_bar()
    if missing := sorted(key for key in found["missing_keys"] if not key.startswith("pooler.")):
        raise ModelError(f"'{name}' lacks the weights {listing(missing)}, which would be random.")
    return model.eval()


def _without_kernels(config: dict[str, Any]) -> dict[str, Any]:
    """A setting such as `attn_implementation` can name code on the Hub."""
    return {
        key: _without_kernels(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if "_implementation" not in key and key not in ("auto_map", *_MORE_RESULTS)
    }


def _example(torch: Any, source: Repository, model: Any) -> tuple[dict[str, Any], dict[str, dict[int, str]]]:
    """Inputs to export the model with, and their free axes."""
    taken, config = inspect.signature(model.forward).parameters, model.config
    if "pixel_values" in taken and "input_ids" not in taken:
        shape = _image_shape(source.settings("preprocessor_config.json"), config)
        return {"pixel_values": torch.zeros(2, *shape)}, {"pixel_values": {0: "batch"}}
    if model.main_input_name != "input_ids" or "pixel_values" in taken or config.is_encoder_decoder:
        raise ModelError(
            f"'{source.name}' has no ONNX file, and ortlab exports only language models, and encoders of "
            f"text or of pictures, not a {type(model).__name__}. Use ortlab.from_torch, or an ONNX version."
        )
    ones = torch.ones(2, 7, dtype=torch.int64)
    inputs = {"input_ids": ones * 3, "attention_mask": ones}
    if "token_type_ids" in taken and getattr(config, "type_vocab_size", 0) > 1:
        inputs["token_type_ids"] = ones * 0
    return inputs, {name: {0: "batch", 1: "length"} for name in inputs}


def _image_shape(settings: dict[str, Any], config: Any) -> tuple[int, ...]:
    if timm := getattr(config, "pretrained_cfg", None):
        return tuple(timm["input_size"])
    cropped = settings.get("do_center_crop") and settings.get("crop_size")
    size = cropped or settings.get("size") or getattr(config, "image_size", 224)
    if isinstance(size, dict):
        size = (size["height"], size["width"]) if "height" in size else size.get("shortest_edge", 224)
    return getattr(config, "num_channels", 3), *((size, size) if isinstance(size, int) else size)
