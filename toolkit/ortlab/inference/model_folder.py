"""Finds a language model's graphs and settings, as Optimum and onnxruntime-genai lay them out."""

import json
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from onnx import ModelProto

from ortlab.base.errors import FileError, ModelError, listing
from ortlab.base.json_files import read_object
from ortlab.inference.decoding import SETTINGS

# The metadata key under which `export_generator` repeats the settings, so that they go with the graph.
EMBEDDED = "ortlab.generation_config"
# The graph for the prompt, and the one for each later token, in order of preference.
_DECODERS = [
    ("decoder_model_merged", "decoder_model_merged"),
    ("decoder_model", "decoder_with_past_model"),
    ("decoder_model", "decoder_model"),
    ("model", "model"),
]
_STEMS = ("decoder_model_merged", "decoder_with_past_model", "decoder_model", "encoder_model", "model")
_BY_PRECISION = ["", "_fp16", "_quantized", "_int8", "_uint8", "_q4", "_q4f16", "_bnb4"]


class Graphs(NamedTuple):
    first: Path
    later: Path


class Settings(NamedTuple):
    """`positions` is the longest text that the model was made for."""

    generation: dict[str, Any]
    positions: int | None


def graphs_at(path: Path) -> Graphs:
    """`path` is a folder or one of its graphs."""
    if path.is_file():
        stem, variant = _split(path)
        family = _decoders(path.parent, variant)
        own = (pair for pair in family if path in pair or stem == "encoder_model")
        return next(own, Graphs(path, path))
    homes = (path, path / "onnx")
    found = sorted(file for home in homes for file in home.glob("*.onnx"))
    variants = {_split(file)[1] for file in found}
    ordered = [*(each for each in _BY_PRECISION if each in variants), *sorted(variants - {*_BY_PRECISION})]
    choices = [pair for variant in ordered for home in homes for pair in _decoders(home, variant)[:1]]
    if not choices:
        hint = f" Pass the path of one of {listing(file.name for file in found)}." if found else ""
        raise FileError(
            f"'{path}' holds no model.onnx, decoder_model.onnx or decoder_model_merged.onnx, nor a variant "
            f"such as model_q4.onnx.{hint}"
        )
    if len(choices) > 1 and _split(choices[0].first)[1]:
        warnings.warn(
            f"'{path}' holds {listing(each.first.name for each in choices)}. The first is used. For another, "
            "pass its path.",
            stacklevel=4,
        )
    return choices[0]


def encoder_beside(decoder: Path) -> Path:
    own = decoder.with_name(f"encoder_model{_split(decoder)[1]}.onnx")
    return own if own.is_file() else decoder.with_name("encoder_model.onnx")


def settings_for(graph: ModelProto, file: Path | None) -> Settings:
    """As in transformers, `config.json` speaks only where there is no `generation_config.json`."""
    homes = [] if file is None else [file.parent.parent] * (file.parent.name == "onnx") + [file.parent]

    def read(name: str) -> dict[str, Any] | None:
        return next((read_object(home / name) for home in homes if (home / name).exists()), None)

    config = read("config.json") or _part(read("genai_config.json") or {}, "model")
    config = _part(config, "text_config") | {key: each for key, each in config.items() if each is not None}
    generation = read("generation_config.json")
    if generation is None:
        generation = _embedded(graph) or {key: each for key, each in config.items() if key in SETTINGS}
    positions = config.get("max_position_embeddings", config.get("n_positions"))
    return Settings(generation, positions if isinstance(positions, int) else None)


def _part(config: dict[str, Any], key: str) -> dict[str, Any]:
    return config[key] if isinstance(config.get(key), dict) else {}


def _embedded(graph: ModelProto) -> dict[str, Any]:
    text = next((entry.value for entry in graph.metadata_props if entry.key == EMBEDDED), "{}")
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError, RecursionError) as error:
        raise ModelError(f"The model's metadata '{EMBEDDED}' is no JSON object.") from error


def _split(file: Path) -> tuple[str, str]:
    """Such as "model" and "_q4"."""
    stem = next((stem for stem in _STEMS if file.stem.startswith(stem)), file.stem)
    return stem, file.stem.removeprefix(stem)


def _decoders(home: Path, variant: str) -> list[Graphs]:
    pairs = (Graphs(*(home / f"{name}{variant}.onnx" for name in pair)) for pair in _DECODERS)
    return [pair for pair in pairs if all(file.is_file() for file in pair)]
