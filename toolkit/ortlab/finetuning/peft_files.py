"""Adapters in PEFT's format: `adapter_config.json` and `adapter_model.safetensors`."""

import json
import math
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy
from onnx import TensorProto, helper

from ortlab.base import files
from ortlab.base.arrays import numbers
from ortlab.base.errors import FileError, ModelError, UsageError, listing, suggestion
from ortlab.base.json_files import read_object
from ortlab.finetuning import adapters
from ortlab.graph.signature import Array
from ortlab.model.quantized import QuantizedTensor, quantized_tensors
from ortlab.model.state import ModelState
from ortlab.model.tensor import Tensor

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


class Stored(NamedTuple):
    """An adapter from a file. `down` is [rank, inputs] and `up` is [outputs, rank]."""

    base: Tensor
    down: Array
    up: Array
    scale: float


def _torch_name(tensor: Tensor) -> str:
    """onnxruntime-genai's builder names a weight after its node, and shortens `self_attn`."""
    name = tensor.name
    if name.endswith(".MatMul.weight"):
        return name.removesuffix(".MatMul.weight").replace(".attn.", ".self_attn.") + ".weight"
    return name


def _module(tensor: Tensor) -> str:
    return _torch_name(tensor).removesuffix(".weight")


def save(model: ModelState, folder: files.PathLike) -> None:
    target, core = files.as_path(folder), model
    with core.lock:
        found = adapters.found_in(core.contents)
        if not found:
            raise UsageError("The model has no adapter to save. Call add_lora first, or use model.save.")
        arrays, ranks, alphas = {}, {}, {}
        for base, down, up, scale, outputs_first, _ in found:
            if adapters.is_table(core.contents, base):
                raise ModelError(
                    f"The adapter of '{base.name}' changes both the embeddings and the output layer that is "
                    "tied to them, which PEFT cannot express. Use model.save or session.save."
                )
            module = _module(base)
            for role, tensor in (("lora_A", down), ("lora_B", up)):
                arrays[f"{module}.{role}.weight"] = (tensor.array if outputs_first else tensor.array.T).copy()
            ranks[module] = len(arrays[f"{module}.lora_A.weight"])
            alphas[module] = float(f"{scale * ranks[module]:.7g}")
        head = [each for each in core.contents.tensors if each.name in core.head]
        arrays |= {each.name: each.array.copy() for each in head}
        left_out = model.in_layer_order(model.trainable - core.head - adapters.thin(core.contents))
    if left_out:
        warnings.warn(
            f"{listing(left_out)} can learn too, but no adapter file holds them. model.save keeps them.",
            stacklevel=4,
        )
    rank, alpha = (Counter(each.values()).most_common(1)[0][0] for each in (ranks, alphas))
    config = {
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "target_modules": list(ranks),
        "rank_pattern": {f"^{re.escape(name)}": own for name, own in ranks.items() if own != rank},
        "alpha_pattern": {f"^{re.escape(name)}": own for name, own in alphas.items() if own != alpha},
        "modules_to_save": sorted({each.name.rpartition(".")[0] for each in head}) or None,
        "inference_mode": True,
    }
    data = safetensors.numpy.save({_PREFIX + name: a for name, a in arrays.items()}, {"format": "pt"})
    files.make_folder(target)
    with files.replacing(target / CONFIG) as settings, files.replacing(target / WEIGHTS) as weights:
        weights.write(data)
        settings.write(json.dumps(config, indent=2).encode())


def read(model: ModelState, folder: files.PathLike) -> tuple[list[Stored], dict[Tensor, Array]]:
    """The adapters, and the whole tensors beside them, such as a head. All are checked against `model`."""
    home = files.as_path(folder)
    config, arrays = _config(home / CONFIG), _arrays(home / WEIGHTS)
    contents = model.contents
    names = _Names([*contents.tensors, *quantized_tensors(contents)], home)
    pairs, whole = defaultdict[str, dict[str, Array]](dict), {}
    for key, array in arrays.items():
        key = key.removeprefix(_PREFIX)
        if parts := re.fullmatch(r"(.+)\.lora_([AB])\.weight", key):
            pairs[parts[1]][parts[2]] = array
        elif ".lora_" in key:
            raise FileError(f"'{home}' holds '{key}', but ortlab reads adapters of linear layers only.")
        else:
            tensor = names.find(key.replace(".base_layer.", "."))
            whole[tensor] = _whole(model, tensor, key, array)
    if not pairs:
        raise FileError(f"'{home / WEIGHTS}' holds no LoRA matrices.")
    stored = []
    for module, pair in pairs.items():
        base = names.find(f"{module}.weight")
        if not adapters.is_adaptable(contents, base) or adapters.is_table(contents, base):
            raise ModelError(
                f"The adapter is for '{base.name}', which is no MatMul or Gemm weight of its own."
            )
        (inputs, outputs), shapes = (
            adapters.features(contents, base),
            [list(pair[k].shape) for k in sorted(pair)],
        )
        rank = shapes[0][0] if shapes[0] else 0
        if not rank or shapes != [[rank, inputs], [outputs, rank]]:
            raise ModelError(
                f"The adapter of '{module}' has the shapes {shapes}, but that layer has {inputs} inputs and "
                f"{outputs} outputs. It was made for another model."
            )
        scale = _alpha(config, module, home) / (math.sqrt(rank) if config.get("use_rslora") else rank)
        stored.append(Stored(base, pair["A"], pair["B"], scale))
    if len({each.base for each in stored}) < len(stored):
        raise ModelError(
            f"Several adapters in '{home}' fit one weight of this model. It was made for another."
        )
    return stored, whole


def _whole(model: ModelState, tensor: Tensor, key: str, array: Array) -> Array:
    if isinstance(tensor, QuantizedTensor):
        raise ModelError(f"The adapter replaces '{key}', which is quantized here. Load with dequantize=True.")
    contents = model.contents
    if adapters.is_adaptable(contents, tensor) and not adapters.outputs_first(contents, tensor):
        array = array.T
    if array.shape != tensor.shape:
        raise ModelError(
            f"The adapter's '{key}' has shape {list(array.shape)}, but the model's has {list(tensor.shape)}. "
            "If it is a head, call replace_head first."
        )
    return array


class _Names:
    """torch's name and the file's may differ by a prefix, such as `bert.`."""

    def __init__(self, tensors: Iterable[Tensor], home: Path) -> None:
        self._home, self._exact = (
            home,
            {_torch_name(each): each for each in tensors if each.kind != "constant"},
        )
        self._exact |= {
            f"{name}.weight": each for name, each in self._exact.items() if not name.endswith(".weight")
        }
        self._endings = defaultdict[str, set[Tensor]](set)
        for name, tensor in self._exact.items():
            for ending in _endings(name):
                self._endings[ending].add(tensor)

    def find(self, name: str) -> Tensor:
        if name in self._exact:
            return self._exact[name]
        near = self._endings.get(name) or {
            self._exact[end] for end in _endings(name)[:2] if end in self._exact
        }
        if len(near) != 1:
            hint = "If it is a head, call replace_head first. " * (name.count(".") == 1)
            raise ModelError(
                f"The adapter in '{self._home}' is for '{name}', which names no single weight of this model. "
                f"{hint}{suggestion(name, map(_torch_name, dict.fromkeys(self._exact.values())))}"
            )
        return next(iter(near))


def _endings(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[at:]) for at in range(1, len(parts) - 1)]


def _config(path: Path) -> dict[str, Any]:
    config = read_object(path)
    if config.get("peft_type") != "LORA":
        raise FileError(
            f"'{path}' is for the method {config.get('peft_type')!r}, and ortlab reads only 'LORA'."
        )
    if variants := [name for name in _VARIANTS if config.get(name)]:
        raise FileError(f"'{path}' sets {listing(variants)}, and ortlab reads only plain LoRA.")
    if config.get("init_lora_weights") not in _KEEPING_THE_BASE:
        raise FileError(
            f"'{path}' sets init_lora_weights={config['init_lora_weights']!r}, which changes the base "
            "weights too. Convert it to plain LoRA with PEFT."
        )
    return config


def _alpha(config: dict[str, Any], module: str, home: Path) -> float:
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
    return alpha


def _arrays(path: Path) -> dict[str, Array]:
    if not path.exists() and path.with_suffix(".bin").exists():
        raise FileError(f"'{path.with_suffix('.bin')}' is a pickle. Save it again with PEFT, as safetensors.")
    with files.reading(path) as file:
        try:
            entries = safetensors.deserialize(file.read())  # type: ignore[no-untyped-call]
        except safetensors.SafetensorError as error:
            raise FileError(f"'{path}' is not a safetensors file, or was cut short: {error}") from error
    arrays = {}
    for name, entry in sorted(entries, key=lambda pair: pair[0]):
        what = f"The tensor '{name}' in '{path}'"
        if entry["dtype"] not in _FLOATS:
            raise FileError(f"{what} has the type {entry['dtype']}, not a float type.")
        array = np.frombuffer(entry["data"], helper.tensor_dtype_to_np_dtype(_FLOATS[entry["dtype"]]))
        arrays[name] = numbers(array.astype(np.float32).reshape(entry["shape"]), np.dtype(np.float32), what)
    return arrays
