"""Writes a transformers language model as the files that `Generator` reads."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch

from ortlab import files
from ortlab.errors import UsageError
from ortlab.exporter import running
from ortlab.graph import reading, writing
from ortlab.inference.generator import PAST, PRESENT

Tensors = dict[str, torch.Tensor]


class _Step(torch.nn.Module):
    def __init__(
        self, model: torch.nn.Module, function: Callable[[Any, Tensors], Tensors], names: list[str]
    ) -> None:
        super().__init__()
        self.model, self.function, self.names = model, function, names

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self.function(self.model, dict(zip(self.names, tensors, strict=True))).values())


def export_generator(model: Any, folder: files.PathLike) -> None:
    """Export a causal or sequence-to-sequence `transformers` model with its cache, in Optimum's naming."""
    if not getattr(model, "can_generate", bool)():
        raise UsageError(f"Expected a transformers model that can generate, not {type(model).__name__}.")
    model = copy.deepcopy(model).float().eval()
    model.set_attn_implementation("eager")  # The exporter trips over the fused attention's memory layout.
    for layer in model.modules():
        if hasattr(layer, "config"):
            layer.config._attn_implementation = "eager"
    target = files.as_path(folder)
    files.make_folder(target)
    # Every size differs from the others and from 1, or the exporter takes it for fixed.
    with torch.no_grad():
        graphs = _sequence_to_sequence(model) if model.config.is_encoder_decoder else _causal(model)
        exported = {name: _export(model, *graph) for name, graph in graphs.items()}
    for name, opened in exported.items():
        writing.write(*opened, target / f"{name}.onnx")
    for name, config in (("config", model.config), ("generation_config", model.generation_config)):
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


def _export(
    model: Any, function: Callable[[Any, Tensors], Tensors], inputs: Tensors
) -> tuple[Any, dict[str, Any]]:
    free = tuple(
        dict.fromkeys((0, 2) if name.startswith(PAST) else (0, 1), torch.export.Dim.AUTO) for name in inputs
    )
    with running.exporting(type(model).__name__):
        program = torch.export.export(
            _Step(model, function, list(inputs)), tuple(inputs.values()), dynamic_shapes=(free,), strict=False
        )
        exported = running.to_onnx(program)
        exported.optimize()
    running.rename(exported.model.graph, [*inputs, *function(model, inputs)], "")
    for node in exported.model.graph.all_nodes():
        node.metadata_props.clear()  # Source code and local paths.
    return reading.read(exported.model_proto)[:2]
