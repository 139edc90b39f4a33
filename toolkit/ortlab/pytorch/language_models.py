"""Writes a transformers language model as the files that `Generator` reads."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from ortlab.base import files
from ortlab.base.errors import ModelError, UsageError
from ortlab.base.files import PathLike
from ortlab.data.language import PAST, PRESENT
from ortlab.graph import reading, writing
from ortlab.inference.model_folder import EMBEDDED
from ortlab.torch_export import running

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Tensors = dict[str, torch.Tensor]


class _Step(torch.nn.Module):
    def __init__(
        self, model: torch.nn.Module, function: Callable[[Any, Tensors], Tensors], names: list[str]
    ) -> None:
        super().__init__()
        self.model, self.function, self.names = model, function, names

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self.function(self.model, dict(zip(self.names, tensors, strict=True))).values())


def export_generator(model: PreTrainedModel, folder: PathLike) -> None:
    """Export a `transformers` language model with its attention cache, as the folder that `Generator` reads.

    The files have Optimum's names, and `ortlab.load` opens them for training. Weights keep the module's
    names. A Linear's is stored transposed, where quantizers look for it.

    Args:
        model: A causal or sequence-to-sequence model that reads text. It is left as it is.
        folder: Gets the graphs, `config.json` and `generation_config.json`. It is made if need be.

    Example:
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> tiny = GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
        >>> ortlab.export_generator(GPT2LMHeadModel(tiny), "lm")
        >>> ortlab.Generator("lm").generate([[1, 2]], min_new_tokens=3, max_new_tokens=3).shape
        (1, 5)
    """
    if not getattr(model, "can_generate", bool)():
        raise UsageError(f"Expected a transformers model that can generate, not {type(model).__name__}.")
    name, target = type(model).__name__, files.as_path(folder)
    if model.main_input_name != "input_ids":
        raise ModelError(
            f"export_generator exports models that read text, and {name} reads '{model.main_input_name}'. "
            "For its parts, use ortlab.from_torch."
        )
    twin: Any = copy.deepcopy(model)
    for part in twin.float().eval().modules():  # The exporter trips over the fused attention's memory layout.
        if hasattr(part, "set_attn_implementation"):
            part.set_attn_implementation("eager")
    # Every size differs from the others and from 1, or the exporter takes it for fixed.
    with torch.no_grad(), running.exporting(name):
        graphs = _sequence_to_sequence(twin) if model.config.is_encoder_decoder else _causal(twin)
        exported = {name: _export(twin, *graph) for name, graph in graphs.items()}
    files.make_folder(target)
    for name, opened in exported.items():
        opened[0].metadata_props.add(key=EMBEDDED, value=twin.generation_config.to_json_string())
        writing.write(*opened, target / f"{name}.onnx")
    for name, config in (("config", twin.config), ("generation_config", twin.generation_config)):
        with files.replacing(target / f"{name}.json") as file:
            file.write(config.to_json_string().encode())


def _ones(length: int) -> torch.Tensor:
    return torch.ones(2, length, dtype=torch.int64)


def _causal(model: Any) -> dict[str, Any]:
    def step(model: Any, given: Tensors) -> Tensors:
        cache = _cache(given, "")
        tokens = {name: given[name] for name in ("input_ids", "attention_mask", "position_ids")}
        result = model(**tokens, **_cache_argument(model, cache), use_cache=True)
        return {"logits": result.logits, **_named(cache, "")}

    past = _as_past(
        step(model, {"input_ids": _ones(5), "attention_mask": _ones(5), "position_ids": _ones(5)})
    )
    if not past:
        raise ModelError(f"{type(model).__name__} keeps no cache of keys and values, which generate needs.")
    return {
        "model": (step, {"input_ids": _ones(3), "attention_mask": _ones(8), "position_ids": _ones(3), **past})
    }


def _sequence_to_sequence(model: Any) -> dict[str, Any]:
    from transformers import EncoderDecoderCache

    def encode(model: Any, given: Tensors) -> Tensors:
        return {"last_hidden_state": model.get_encoder()(**given)[0]}

    def decode(model: Any, given: Tensors) -> Tensors:
        own, cross = _cache(given, "decoder."), _cache(given, "encoder.")
        first = not any(name.startswith(PAST) for name in given)
        result = model(
            decoder_input_ids=given["input_ids"],
            attention_mask=given["encoder_attention_mask"],
            encoder_outputs=(given["encoder_hidden_states"],),
            use_cache=True,
            **_cache_argument(model, EncoderDecoderCache(own, cross)),
        )
        return {
            "logits": result.logits,
            **_named(own, "decoder."),
            **(_named(cross, "encoder.") if first else {}),
        }

    source = {"input_ids": _ones(7), "attention_mask": _ones(7)}
    context = {
        "encoder_attention_mask": _ones(7),
        "encoder_hidden_states": encode(model, source)["last_hidden_state"],
    }
    start = {"input_ids": _ones(5), **context}
    return {
        "encoder_model": (encode, source),
        "decoder_model": (decode, start),
        "decoder_with_past_model": (
            decode,
            {"input_ids": _ones(3), **context, **_as_past(decode(model, start))},
        ),
    }


def _cache_argument(model: Any, cache: Any) -> dict[str, Any]:
    """transformers is renaming this argument, model by model."""
    return {"cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values": cache}


def _cache(given: Tensors, side: str) -> Any:
    from transformers import DynamicCache

    # Comparing the free sizes makes them one symbol for the exporter, which traces far faster then.
    parts = [each for name, each in given.items() if name.startswith(PAST) and side in name]
    rows = given["input_ids"].shape[0]
    if any(each.shape[0] != rows or each.shape[2] != parts[0].shape[2] for each in parts):
        raise ModelError("The model's layers keep caches of different lengths.")
    cache, layer = DynamicCache(), 0
    while f"{PAST}{layer}.{side}key" in given:
        cache.update(given[f"{PAST}{layer}.{side}key"], given[f"{PAST}{layer}.{side}value"], layer)
        layer += 1
    return cache


def _named(cache: Any, side: str) -> Tensors:
    return {
        f"{PRESENT}{at}.{side}{role}": tensor
        for at, layer in enumerate(cache.layers)
        for role, tensor in (("key", layer.keys), ("value", layer.values))
    }


def _as_past(outputs: Tensors) -> Tensors:
    return {
        PAST + name.removeprefix(PRESENT): x.contiguous() for name, x in outputs.items() if name != "logits"
    }


def _named_weights(graph: Any, model: Any) -> list[Any]:
    """The module's parameters in an onnx-ir graph. Tied ones become one, under the first of their names."""
    first: dict[int, str] = {}
    found: dict[str, Any] = {}
    for name, parameter in model.named_parameters(prefix="model", remove_duplicate=False):
        own, value = first.setdefault(id(parameter), name), graph.initializers.get(name)
        if value is not None and found.setdefault(own, value) is not value:
            value.replace_all_uses_with(found[own])
            graph.initializers.pop(name)
    for name, value in found.items():
        value.name = name
    return list(found.values())


def _fold_transposes(weight: Any) -> None:
    import onnx_ir as ir

    readers = weight.consumers()
    if readers and all(
        node.op_type == "Transpose" and list(node.attributes.get_ints("perm", ())) == [1, 0]
        for node in readers
    ):
        weight.const_value = ir.tensor(weight.const_value.numpy().T, name=weight.name)
        weight.shape = weight.const_value.shape
        for node in readers:
            node.outputs[0].replace_all_uses_with(weight)
            node.graph.remove(node, safe=True)


def _export(
    model: Any, function: Callable[[Any, Tensors], Tensors], inputs: Tensors
) -> tuple[Any, dict[str, Any]]:
    free = tuple(
        dict.fromkeys((0, 2) if name.startswith(PAST) else (0, 1), torch.export.Dim.AUTO) for name in inputs
    )
    program = torch.export.export(
        _Step(model, function, list(inputs)), tuple(inputs.values()), dynamic_shapes=(free,), strict=False
    )
    exported = running.to_onnx(program)
    graph, weights = exported.model.graph, _named_weights(exported.model.graph, model)
    # The optimizer folds, merges and drops stored tensors, and their names with them. So it gets inputs.
    values = {weight: graph.initializers.pop(weight.name).const_value for weight in weights}
    for weight in weights:
        weight.const_value = None
        graph.inputs.append(weight)
    exported.optimize()
    for weight, value in values.items():
        graph.inputs.remove(weight)
        if weight.uses():
            weight.const_value = value
            graph.register_initializer(weight)
            _fold_transposes(weight)
    running.rename(graph, [*inputs, *function(model, inputs)], "model.")
    for node in exported.model.graph.all_nodes():
        node.metadata_props.clear()  # Source code and local paths.
    return reading.read(exported.model_proto)[:2]
