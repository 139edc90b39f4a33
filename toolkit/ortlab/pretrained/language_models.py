"""Writes a transformers language model as the files that `Generator` reads."""

import inspect
from pathlib import Path
from typing import Any

import torch

from ortlab.base import files
from ortlab.base.errors import ModelError
from ortlab.data.language import PAST, PRESENT
from ortlab.graph import metadata, writing
from ortlab.pretrained import torch_graphs
from ortlab.pretrained.configs import GENERATION_KEY
from ortlab.pretrained.torch_graphs import FreeAxes, Tensors
from ortlab.torch_export import running


def write_graphs(model: Any, folder: Path) -> None:
    """Leaves `model` in float32 and in eval mode."""
    # The exporter trips over the fused attention's memory layout.
    for part in model.float().eval().modules():
        if hasattr(part, "set_attn_implementation"):
            part.set_attn_implementation("eager")
    # Every size differs from the others and from 1, or the exporter takes it for fixed.
    with torch.no_grad(), running.exporting(type(model).__name__):
        graphs = _sequence_to_sequence(model) if model.config.is_encoder_decoder else _causal(model)
        exported = {
            name: torch_graphs.export(model, function, inputs, _free_axes(inputs))
            for name, (function, inputs) in graphs.items()
        }
    files.make_folder(folder)
    for name, (skeleton, tensors) in exported.items():
        metadata.write(skeleton, GENERATION_KEY, model.generation_config.to_json_string())
        writing.write(skeleton, tensors, folder / f"{name}.onnx")


def _free_axes(inputs: Tensors) -> FreeAxes:
    def of(name: str) -> dict[int, str]:
        if "encoder" in name:
            return {0: "batch", 2 if name.startswith(PAST) else 1: "encoder_length"}
        if name.startswith(PAST):
            return {0: "batch", 2: "past_length"}
        longer = inputs[name].shape != inputs["input_ids"].shape
        return {0: "batch", 1: "total_length" if longer else "length"}

    return {name: of(name) for name in inputs}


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
