"""Adapters in PEFT's format: `adapter_config.json` and `adapter_model.safetensors`.

What PEFT has no place for goes into the metadata of the second file: the model's record, how its head
was made, and the units that it standardizes.
"""

import dataclasses
import json
import math
import re
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy
from onnx import ModelProto, TensorProto, helper

from ortlab.base import files
from ortlab.base.arrays import numbers
from ortlab.base.errors import FileError, ModelError, UsageError, listing, warn
from ortlab.base.json_files import read_object
from ortlab.data.preprocessor import Preprocessor
from ortlab.finetuning import adapters, scaling, torch_modules
from ortlab.finetuning.scaling import Units
from ortlab.graph import metadata, walking
from ortlab.graph.signature import Array
from ortlab.model.contents import Contents
from ortlab.model.state import ModelState

# Keys in a graph's metadata: the steps that made its head, and how the loaded adapter was laid out.
GRAFTS, LOADED = "ortlab.grafts", "ortlab.loaded_adapter"
_RECORD, _UNITS, _COUNTER = "ortlab.preprocessor", "ortlab.units", "num_batches_tracked"
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PREFIX = "base_model.model."
_FLOATS = {
    "F16": TensorProto.FLOAT16,
    "BF16": TensorProto.BFLOAT16,
    "F32": TensorProto.FLOAT,
    "F64": TensorProto.DOUBLE,
}
# Settings with which PEFT computes something else than `w + scale * b @ a`.
_VARIANTS = (
    "use_dora use_qalora lora_bias layer_replication alora_invocation_tokens arrow_config "
    "trainable_token_indices target_parameters"
).split()
_KEEPING_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal")
# Settings that say which layers are adapted and how. Saving works them out again if those have changed.
_LAYOUT = ("use_rslora", "layers_to_transform", "layers_pattern", "exclude_modules", "ensure_weight_tying")


class AdapterFolder(NamedTuple):
    """`grafts` are the steps that made the model's head. `is_ours` tells that ortlab wrote the folder."""

    home: Path
    config: dict[str, Any]
    arrays: dict[str, Array]
    grafts: list[dict[str, Any]]
    record: Preprocessor
    is_ours: bool
    units: list[dict[str, Units]]  # Of the inputs and of the outputs, or empty.

    def record_over(self, own: Preprocessor) -> Preprocessor:
        """A model's record, with each part that the adapter has in place of the model's."""
        parts = {name: part for name, part in vars(self.record).items() if part}
        return dataclasses.replace(own, **parts)


def grafts_of(skeleton: ModelProto) -> list[dict[str, Any]]:
    return list(_parsed(metadata.read(skeleton, GRAFTS), list, f"The model's metadata '{GRAFTS}'"))


def read(folder: files.PathLike) -> AdapterFolder:
    home = files.as_path(folder)
    config, (arrays, notes) = _config(home / CONFIG), _arrays(home / WEIGHTS)
    what = f"The metadata of '{home / WEIGHTS}'"
    parts = {name: str(text) for name, text in _parsed(notes.get(_RECORD, ""), dict, what).items()}
    grafts = _parsed(notes.get(GRAFTS, ""), list, what)
    units = _units(_parsed(notes.get(_UNITS, ""), list, what), what)
    return AdapterFolder(home, config, arrays, grafts, Preprocessor.parse(parts), _RECORD in notes, units)


def _units(sides: list[Any], what: str) -> list[dict[str, Units]]:
    try:
        return [{name: Units(*np.array(pair, np.float64)) for name, pair in side.items()} for side in sides]
    except (AttributeError, TypeError, ValueError):
        raise FileError(f"{what} is damaged: '{_UNITS}' must hold means and deviations.") from None


def save(model: ModelState, folder: files.PathLike) -> None:
    target = files.as_path(folder)
    with model.lock:
        contents = model.contents
        if not (found := adapters.found_in(contents)):
            raise UsageError("The model has no adapter to save. Call add_lora first, or use model.save.")
        what = f"The model's metadata '{LOADED}'"
        loaded = _parsed(metadata.read(contents.without_weights, LOADED), dict, what)
        arrays, layers = _adapter_arrays(contents, found, loaded.get("modules", {}))
        keys = {name: name for name in model.head | _running_statistics(contents)} | loaded.get("whole", {})
        for tensor in contents.tensors:
            if key := keys.get(tensor.name):
                array = tensor.array.T if torch_modules.is_transposed(contents, tensor) else tensor.array
                arrays[key] = array.copy()
                if key.endswith(".running_var"):  # PEFT wants all of a module that it saves.
                    arrays[key.removesuffix("running_var") + _COUNTER] = np.zeros((), np.int64)
        head = {name.rpartition(".")[0] for name in model.head.difference(loaded.get("whole", ()))}
        config = _settings(loaded, layers, head, target)
        config["fan_in_fan_out"] = any(torch_modules.is_conv1d(contents, each.base) for each in found)
        notes = {
            "format": "pt",
            _RECORD: json.dumps(model.preprocessor.as_json()),
            GRAFTS: json.dumps(grafts_of(contents.without_weights)),
        }
        if any(sides := scaling.units_of(contents)):
            lists = [{name: np.array(units).tolist() for name, units in side.items()} for side in sides]
            notes[_UNITS] = json.dumps(lists)
        left_out = model.in_layer_order(model.trainable.difference(keys, adapters.thin(contents)))
    if left_out:
        warn(f"{listing(left_out)} can learn too, but no adapter file holds them. model.save keeps them.")
    if folded := [each.base.name for each in found if torch_modules.is_folded(contents, each.base)]:
        warn(
            f"The file has BatchNorm folded into {listing(folded)}. So this adapter fits this ONNX file, "
            "and not the torch module that it came from."
        )
    data = safetensors.numpy.save({_PREFIX + name: array for name, array in arrays.items()}, notes)
    files.make_folder(target)
    with files.replacing(target / CONFIG) as settings, files.replacing(target / WEIGHTS) as weights:
        weights.write(data)
        settings.write(json.dumps(config, indent=2).encode())


def _adapter_arrays(
    contents: Contents, found: list[adapters.Adapter], renamed: dict[str, str]
) -> tuple[dict[str, Array], dict[str, tuple[int, float]]]:
    """The matrices under PEFT's keys, and each adapted module's rank and scale."""
    arrays, layers = {}, {}
    for adapter in found:
        base, (down, up) = adapter.base, adapter.matrices()
        if adapters.is_tied(contents, base):  # PEFT adapts each of the two modules by itself.
            table, output = torch_modules.tied_modules(contents, base)
            forms = [(table, True, up.T, down.T), (output, False, down, up)]
        else:
            forms = [(torch_modules.module_of(base), adapters.is_table(contents, base), down, up)]
        for module, is_table, first, second in forms:
            module = renamed.get(module, module)
            key = "lora_embedding_{}" if is_table else "lora_{}.weight"
            arrays[f"{module}.{key.format('A')}"] = first.copy()
            arrays[f"{module}.{key.format('B')}"] = second.copy()
            layers[module] = len(first), adapter.scale
    return arrays, layers


def _running_statistics(contents: Contents) -> set[str]:
    """Training changes those of a BatchNorm in training mode, though they do not learn."""
    norms = (node for node in contents.uses.nodes if node.op == "BatchNormalization")
    updated = {
        name
        for node in norms
        if walking.attribute(node.outer, "training_mode", 0)
        for name in node.inputs[3:]
    }
    return {tensor.name for tensor in contents.tensors if tensor.initializer in updated}


def _settings(
    loaded: dict[str, Any], layers: dict[str, tuple[int, float]], head: set[str], home: Path
) -> dict[str, Any]:
    """A loaded adapter's own settings stay, as far as they still hold."""
    config = dict(loaded.get("config", {}))
    config["modules_to_save"] = sorted(head.union(config.get("modules_to_save") or ())) or None
    if layers.keys() == set(loaded.get("modules", {}).values()) and all(
        math.isclose(scale_of(config, module, rank, home), scale, rel_tol=1e-6)
        for module, (rank, scale) in layers.items()
    ):
        return config
    ranks = {module: rank for module, (rank, _) in layers.items()}
    alphas = {module: float(f"{scale * rank:.7g}") for module, (rank, scale) in layers.items()}
    rank, alpha = (Counter(each.values()).most_common(1)[0][0] for each in (ranks, alphas))
    return {name: value for name, value in config.items() if name not in _LAYOUT} | {
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "target_modules": list(ranks),
        "rank_pattern": {f"^{re.escape(name)}": own for name, own in ranks.items() if own != rank},
        "alpha_pattern": {f"^{re.escape(name)}": own for name, own in alphas.items() if own != alpha},
        "inference_mode": True,
    }


def _parsed(text: str, kind: type, what: str) -> Any:
    try:
        value = json.loads(text) if text else kind()
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, kind):
        raise ModelError(f"{what} is damaged: it must be JSON, as ortlab wrote it.")
    return value


def _config(path: Path) -> dict[str, Any]:
    config = read_object(path)
    if config.get("peft_type") != "LORA":
        raise FileError(
            f"'{path}' is for the method {config.get('peft_type')!r}, and ortlab reads only 'LORA'."
        )
    if variants := [name for name in _VARIANTS if config.get(name)]:
        raise FileError(f"'{path}' sets {listing(variants)}, and ortlab reads only plain LoRA.")
    saved = config.get("modules_to_save") or []
    if not isinstance(saved, list) or not all(isinstance(name, str) for name in saved):
        raise FileError(f"The modules_to_save in '{path}' must be a list of names.")
    if config.get("init_lora_weights") not in _KEEPING_THE_BASE:
        raise FileError(
            f"'{path}' sets init_lora_weights={config['init_lora_weights']!r}, which changes the base "
            "weights too. Convert it to plain LoRA with PEFT."
        )
    return config


def scale_of(config: dict[str, Any], module: str, rank: int, home: Path) -> float:
    patterns = config.get("alpha_pattern") or {}
    try:
        # PEFT reads each key as a regular expression. One with nested repeats could match for hours.
        if any(len(re.findall(r"[*+?{]", key)) > 3 or re.search(r"\)[*+{]", key) for key in patterns):
            raise re.error("a key has too many repeats")
        matches = (own for key, own in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", module))
        alpha = next(matches, config.get("lora_alpha", 8))
    except (re.error, AttributeError, TypeError) as error:
        raise FileError(f"The alpha_pattern in '{home / CONFIG}' is not valid: {error}") from error
    if isinstance(alpha, bool) or not isinstance(alpha, int | float) or not 0 < alpha < 1e30:
        raise FileError(f"The lora_alpha in '{home / CONFIG}' must be a positive number, not {alpha!r:.40}.")
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _arrays(path: Path) -> tuple[dict[str, Array], dict[str, str]]:
    """The tensors by their names in the base model, and the file's metadata."""
    if not path.exists() and path.with_suffix(".bin").exists():
        raise FileError(f"'{path.with_suffix('.bin')}' is a pickle. Save it again with PEFT, as safetensors.")
    with files.reading(path) as file:
        try:
            entries = safetensors.deserialize(data := file.read())  # type: ignore[no-untyped-call]
        except safetensors.SafetensorError as error:
            raise FileError(f"'{path}' is not a safetensors file, or was cut short: {error}") from error
    arrays = {}
    for name, entry in sorted(entries, key=lambda pair: pair[0]):
        what = f"The tensor '{name}' in '{path}'"
        if name.endswith(_COUNTER):
            continue
        if entry["dtype"] not in _FLOATS:
            raise FileError(f"{what} has the type {entry['dtype']}, not a float type.")
        array = np.frombuffer(entry["data"], helper.tensor_dtype_to_np_dtype(_FLOATS[entry["dtype"]]))
        array = array.astype(np.float32).reshape(entry["shape"])
        arrays[name.removeprefix(_PREFIX)] = numbers(array, np.dtype(np.float32), what)
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    return arrays, header.get("__metadata__") or {}
