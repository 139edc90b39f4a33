"""Chooses among a repository's ONNX files, by the names that Optimum and onnxruntime-genai give them."""

from pathlib import PurePosixPath
from typing import NamedTuple

from ortlab.base.errors import FileError, listing, warn
from ortlab.pretrained.repository import Repository, inform

# The graph for the prompt, and the one for each later token, in order of preference.
_DECODERS = [
    ("decoder_model_merged", "decoder_model_merged"),
    ("decoder_model", "decoder_with_past_model"),
    ("decoder_model", "decoder_model"),
    ("model", "model"),
]
_STEMS = ("decoder_model_merged", "decoder_with_past_model", "decoder_model", "encoder_model", "model")
_BY_PRECISION = ["", "_fp16", "_quantized", "_int8", "_uint8", "_q4", "_q4f16", "_bnb4"]
_HOMES = (PurePosixPath(), PurePosixPath("onnx"))


class Decoders(NamedTuple):
    first: str
    later: str


def has_usual_name(name: str) -> bool:
    """Whether the file is named as a repository's, so that the settings around it are its own."""
    return name.startswith("onnx/") or _split(name)[0] in _STEMS


def main_graph(repository: Repository, name: str) -> str:
    """The plain float file. `name` is what the user calls the repository."""
    found = repository.listed(".onnx")
    if len(found) == 1:
        return found[0]
    usual = [file for file in found if PurePosixPath(file).parent in _HOMES]
    stems = {_split(file)[0] for file in usual}
    wanted = ("model",) if "encoder_model" in stems else ("model", "decoder_model", "decoder_model_merged")
    choices = [file for file in usual if _split(file)[0] in wanted]
    choices.sort(key=lambda file: (_precision(_split(file)[1]), wanted.index(_split(file)[0])))
    if not choices:  # Such as yolo.onnx beside yolo_int8.onnx.
        choices = [file for file in found if all(each.startswith(file[: -len(".onnx")]) for each in found)]
    if not choices:
        hint = " To write text with them, use ortlab.Generator." if "encoder_model" in stems else ""
        raise FileError(
            f"'{name}' has several graphs, and none is the whole model: {listing(found, 20)}. Name one, as "
            f"in '{repository.name}/{found[0]}'.{hint}"
        )
    others = [file for file in found if file != choices[0]]
    is_plain = _split(choices[0])[1] == ""
    (inform if is_plain else warn)(
        f"Using '{choices[0]}'. '{name}' also has {listing(others, 20)}; for another, add its path."
    )
    return choices[0]


def decoders(repository: Repository, chosen: str | None) -> Decoders:
    """A language model's graphs. `chosen` is the one that the user named, if any."""
    if chosen is not None:
        stem, variant = _split(chosen)
        family = _decoders(repository, PurePosixPath(chosen).parent, variant)
        own = (pair for pair in family if chosen in pair or stem == "encoder_model")
        return next(own, Decoders(chosen, chosen))
    found = repository.listed(".onnx")
    variants = sorted({_split(file)[1] for file in found}, key=_precision)
    choices = [pair for each in variants for home in _HOMES for pair in _decoders(repository, home, each)[:1]]
    if not choices:
        hint = f" Pass the path of one of {listing(found)}." if found else ""
        raise FileError(
            f"'{repository.name}' holds no model.onnx, decoder_model.onnx or decoder_model_merged.onnx, nor "
            f"a variant such as model_q4.onnx.{hint}"
        )
    if len(choices) > 1 and _split(choices[0].first)[1]:
        warn(
            f"'{repository.name}' holds {listing(PurePosixPath(each.first).name for each in choices)}. The "
            "first is used. For another, pass its path."
        )
    return choices[0]


def encoder_beside(repository: Repository, decoder: str) -> str:
    own = str(PurePosixPath(decoder).with_name(f"encoder_model{_split(decoder)[1]}.onnx"))
    return own if repository.has(own) else str(PurePosixPath(decoder).with_name("encoder_model.onnx"))


def _precision(variant: str) -> tuple[int, str]:
    return _BY_PRECISION.index(variant) if variant in _BY_PRECISION else len(_BY_PRECISION), variant


def _split(file: str) -> tuple[str, str]:
    """Such as "model" and "_q4"."""
    whole = PurePosixPath(file).stem
    stem = next((stem for stem in _STEMS if whole.startswith(stem)), whole)
    return stem, whole.removeprefix(stem)


def _decoders(repository: Repository, home: PurePosixPath, variant: str) -> list[Decoders]:
    pairs = (Decoders(*(str(home / f"{name}{variant}.onnx") for name in pair)) for pair in _DECODERS)
    return [pair for pair in pairs if all(map(repository.has, pair))]
