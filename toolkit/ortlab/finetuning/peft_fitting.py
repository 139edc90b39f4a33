"""Matches the tensors of a PEFT adapter with a model's weights, and checks that they fit."""

import json
import math
import re
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from ortlab.analysis import naming
from ortlab.base.errors import FileError, ModelError, suggestion
from ortlab.finetuning import adapters, torch_modules
from ortlab.finetuning.peft_files import WEIGHTS, AdapterFolder, scale_of
from ortlab.finetuning.torch_modules import Names
from ortlab.graph.signature import Array
from ortlab.model.contents import Contents
from ortlab.model.quantized import QuantizedTensor
from ortlab.model.tensor import Tensor


class Stored(NamedTuple):
    """An adapter from a file. `down` is [rank, inputs, ...] and `up` is [outputs, rank, ...]."""

    base: Tensor
    down: Array
    up: Array
    scale: float
    module: str
    of_table: bool


class Fit:
    """`whole` are the tensors that the file replaces, such as a head, and `learning` those that PEFT trains.

    `note` is what saving needs to write the adapter again as it came.
    """

    def __init__(self, contents: Contents, folder: AdapterFolder) -> None:
        stored, whole = _matched(contents, folder)
        self.adapters = [each for each in stored if not _is_mirror(contents, each, stored)]
        if len({each.base for each in self.adapters}) < len(self.adapters):
            raise ModelError(
                f"Several adapters in '{folder.home}' fit one weight of this model. It was made for another."
            )
        present = {each.base.name: each for each in adapters.found_in(contents)}
        for each in self.adapters:
            _check(contents, each, folder)
            if (own := present.get(each.base.name)) and own.down.size != each.down.size:
                raise ModelError(
                    f"'{each.base.name}' has an adapter of another rank than the file's, {len(each.down)}. "
                    "Load the model again."
                )
        self.whole = {tensor: _oriented(contents, tensor, key, folder) for key, tensor in whole.items()}
        self.learning = frozenset(
            tensor.name
            for key, tensor in whole.items()
            if tensor.kind == "weight" and (key.endswith("bias") or _is_saved_module(key, folder))
        )
        modules = {}
        for each in stored:
            tied = adapters.is_tied(contents, each.base)
            ours = torch_modules.tied_modules(contents, each.base)[not each.of_table] if tied else None
            modules[ours or torch_modules.module_of(each.base)] = each.module
        keys = {tensor.name: key for key, tensor in whole.items()}
        self.note = json.dumps({"config": folder.config, "modules": modules, "whole": keys})

    def values(self, adapted: Contents) -> dict[Tensor, Array]:
        """What to write into a model that has all the adapters."""
        present, values = {each.base.name: each for each in adapters.found_in(adapted)}, dict(self.whole)
        for base, down, up, scale, *_ in self.adapters:
            own = present[base.name]
            if not math.isclose(scale, own.scale, rel_tol=1e-6):
                up = up * (scale / own.scale)
            values |= {own.down: down, own.up: up} if own.outputs_first else {own.down: down.T, own.up: up.T}
        return values


def untied_for(contents: Contents, folder: AdapterFolder) -> Contents:
    """PEFT changes an embedding without the output layer that is tied to it, and the other way round."""
    stored, whole = _matched(contents, folder)
    mirrored = {each.base for each in stored if _is_mirror(contents, each, stored)}
    apart = [each.base for each in stored if each.base not in mirrored]
    apart += [tensor for key, tensor in whole.items() if _is_saved_module(key, folder)]
    for tensor in dict.fromkeys(apart):
        if not adapters.is_tied(contents, tensor):
            continue
        if any(each.base is tensor for each in adapters.found_in(contents)):
            raise ModelError(
                f"The embedding and the output layer share an adapter of '{tensor.name}' here, and not in "
                f"'{folder.home}'. Load the model again."
            )
        shared = (key for key, each in whole.items() if each is tensor and not _is_saved_module(key, folder))
        values = next((_oriented(contents, tensor, key, folder) for key in shared), None)
        contents = torch_modules.untied(contents, tensor, values)
    return contents


def _matched(contents: Contents, folder: AdapterFolder) -> tuple[list[Stored], dict[str, Tensor]]:
    """The file's adapters, and the weight for the key of each other tensor."""
    names = Names(contents)

    def find(name: str) -> Tensor:
        if (tensor := names.find(name)) is None:
            hint = "If it is a head, call replace_head first. " if name.count(".") == 1 else ""
            raise ModelError(
                f"The adapter in '{folder.home}' is for '{name}', which names no single weight of this "
                f"model. {hint}{suggestion(name, names.exact)}"
            )
        return tensor

    pairs, whole = defaultdict[tuple[str, bool], dict[str, Array]](dict), {}
    for key, array in folder.arrays.items():
        if parts := re.fullmatch(r"(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))", key):
            pairs[parts[1], bool(parts[3])][parts[2] or parts[3]] = array
        elif ".lora_" in key:
            raise FileError(f"'{folder.home}' holds '{key}', but ortlab reads only plain LoRA.")
        else:
            whole[key] = find(key.replace(".base_layer.", "."))
    if not pairs:
        raise FileError(f"'{folder.home / WEIGHTS}' holds no LoRA matrices.")
    stored = []
    for (module, of_table), pair in pairs.items():
        if len(pair) < 2 or not pair["A"].shape or not len(pair["A"]):
            raise FileError(f"The adapter of '{module}' in '{folder.home}' lacks one of its two matrices.")
        scale = scale_of(folder.config, module, len(pair["A"]), folder.home)
        stored.append(Stored(find(f"{module}.weight"), pair["A"], pair["B"], scale, module, of_table))
    return stored, whole


def _is_mirror(contents: Contents, table: Stored, stored: list[Stored]) -> bool:
    """Whether an embedding's adapter is just that of the output layer that is tied to it."""
    return (
        table.of_table
        and adapters.is_tied(contents, table.base)
        and any(
            (other.base, other.scale, other.of_table) == (table.base, table.scale, False)
            and np.array_equal(other.down, table.up.T)
            and np.array_equal(other.up, table.down.T)
            for other in stored
        )
    )


def _is_saved_module(key: str, folder: AdapterFolder) -> bool:
    """Whether a tensor belongs to one of the `modules_to_save`. PEFT compares the ends of their names."""
    return any(f"{module}." in key for module in folder.config.get("modules_to_save") or ())


def _check(contents: Contents, adapter: Stored, folder: AdapterFolder) -> None:
    base, module = adapter.base, adapter.module
    is_table = adapters.is_table(contents, base) and not adapters.is_tied(contents, base)
    if not adapters.is_adaptable(contents, base) or is_table != adapter.of_table:
        advice = " Load the model with dequantize=True." if isinstance(base, QuantizedTensor) else ""
        raise ModelError(f"The adapter is for '{base.name}', which cannot take one of that kind.{advice}")
    found, wanted = (adapter.down.shape, adapter.up.shape), adapters.shapes(contents, base, len(adapter.down))
    if found != wanted:
        raise ModelError(
            f"The adapter of '{module}' has the shapes {list(map(list, found))}, but that layer needs "
            f"{list(map(list, wanted))}. It was made for another model."
        )
    if not folder.is_ours and torch_modules.is_folded(contents, base):
        raise ModelError(
            f"The adapter of '{module}' was trained before a BatchNorm, which this file has folded into the "
            "convolution. Make the model with ortlab.from_torch, which keeps the two apart."
        )
    lookups = filter(adapters.looks_up, adapters.uses_of(contents, base)) if is_table else ()
    # A module that is called again gets a numbered path: embed, embed_1.
    readers = {re.sub(r"_\d+\b", "", naming.module_path(use.node.outer)) for use in lookups}
    if not folder.is_ours and len(readers) > 1:
        raise ModelError(f"The adapter is for '{module}' alone, but several modules share that table here.")


def _oriented(contents: Contents, tensor: Tensor, key: str, folder: AdapterFolder) -> Array:
    if isinstance(tensor, QuantizedTensor):
        raise ModelError(f"The adapter replaces '{key}', which is quantized here. Load with dequantize=True.")
    array = folder.arrays[key].T if torch_modules.is_transposed(contents, tensor) else folder.arrays[key]
    if array.shape != tensor.shape:
        raise ModelError(
            f"The adapter's '{key}' has shape {list(array.shape)}, but the model's has {list(tensor.shape)}. "
            "If it is a head, call replace_head first."
        )
    return array
