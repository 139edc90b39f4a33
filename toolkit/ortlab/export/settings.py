"""Losses, optimizers and schedules as JSON data. Python code is never stored; it is asked for by name."""

from collections.abc import Mapping
from typing import Any

from onnx import ModelProto

from ortlab.base import config
from ortlab.graph import reading
from ortlab.losses.base import Loss
from ortlab.optim import foreign
from ortlab.optim.base import Optimizer
from ortlab.torch_export.running import import_torch


def encode(value: Any, argument: str) -> Any:
    """`argument` is the keyword under which `Session.load` asks for what cannot be stored."""
    if isinstance(value, Mapping):
        return {"kind": "patterns", "pairs": [[key, encode(each, argument)] for key, each in value.items()]}
    if isinstance(value, ModelProto):
        return {"kind": "graph", "bytes": value.SerializeToString()}
    code = value
    if isinstance(value, config.Configurable):
        settings = value.get_config()
        code = next((settings[name] for name in ("function", "cls", "block") if name in settings), value)
        # A rate may be code, and is then asked for by itself.
        if (head := _head(value, settings)) and _is_plain([v for k, v in settings.items() if k != "lr"]):
            return head | {"fields": {name: encode(each, "schedule") for name, each in settings.items()}}
    elif not callable(value):
        return value
    return {"kind": "code", "argument": argument, "name": getattr(code, "__name__", type(code).__name__)}


def _head(value: config.Configurable, settings: dict[str, Any]) -> dict[str, str] | None:
    """How a file names the class. A torch optimizer's class leaves `settings`."""
    if name := config.stored_name(value):
        return {"kind": name}
    if isinstance(value, foreign.Torch):
        known = value.cls in vars(import_torch().optim).values()
        return {"kind": "torch", "class": settings.pop("cls").__name__} if known else None
    if type(value).__name__ in config.DEFINED and isinstance(value, Loss | Optimizer):
        return {"kind": "formula" if isinstance(value, Loss) else "rule", "class": type(value).__name__}
    return None


def missing_code(data: Any, code: Mapping[str, Any] = {}) -> dict[str, str]:
    """The name of each piece of code that `data` lacks, by argument."""
    kind = data.get("kind") if isinstance(data, dict) else None
    if kind == "code":
        return {data["argument"]: data["name"]}
    if kind in ("rule", "formula") and _own_class(data, code) is None:
        return {"optimizer" if kind == "rule" else "loss": data["class"]}
    items = data.values() if isinstance(data, dict) else data if isinstance(data, list) else ()
    return {argument: name for item in items for argument, name in missing_code(item, code).items()}


def decode(data: Any, code: Mapping[str, Any]) -> Any:
    if isinstance(data, list):
        return tuple(decode(item, code) for item in data)
    if not isinstance(data, dict):
        return data
    if data["kind"] == "code":
        return code[data["argument"]]
    if data["kind"] == "patterns":  # Where several rates are code, `schedule` is a dict by pattern.
        given = code.get("schedule")
        return {
            key: decode(each, {"schedule": given.get(key)} if isinstance(given, Mapping) else code)
            for key, each in data["pairs"]
        }
    if data["kind"] == "graph":
        return reading.parse(data["bytes"], "The stored loss graph")
    fields = {name: decode(item, code) for name, item in data["fields"].items()}
    if data["kind"] == "torch":
        return foreign.Torch(getattr(import_torch().optim, data["class"]), **fields)
    if data["kind"] in ("rule", "formula"):
        return _own_class(data, code)(**fields)
    return config.BUILT_IN[data["kind"]](**fields)


def _own_class(data: Mapping[str, Any], code: Mapping[str, Any]) -> Any:
    """Only one that the user has defined, or passes."""
    if data["kind"] == "formula":
        return config.defined(Loss).get(data["class"])
    return code.get("rule") or config.defined(Optimizer).get(data["class"])


def _is_plain(value: Any) -> bool:
    if isinstance(value, Mapping):
        return _is_plain(list(value.items()))
    return (
        all(map(_is_plain, value))
        if isinstance(value, tuple | list)
        else isinstance(value, str | int | float | bytes | ModelProto | None)
    )
