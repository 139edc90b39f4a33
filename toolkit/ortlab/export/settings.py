"""Losses, optimizers and schedules as JSON data. Python code is never stored; it is asked for by name."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from onnx import ModelProto

from ortlab import schedules
from ortlab.graph import reading
from ortlab.losses import graphs
from ortlab.losses.base import Loss
from ortlab.losses.penalty import Penalty
from ortlab.optim import foreign, rules
from ortlab.optim.base import DEFINED, Optimizer
from ortlab.step.objective import NAMED
from ortlab.torch_export.running import import_torch

_KINDS: dict[str, Any] = {
    **rules.BUILT_IN,
    **NAMED,
    **{
        kind.__name__: kind
        for kind in (schedules.Linear, schedules.Cosine, schedules.Step, schedules.OneCycle, schedules.Warmup)
    },
    "StockAdamW": rules.StockAdamW,
    "optimizer_block": foreign.Block,
    "in_graph": graphs.InGraph,
    "penalty": Penalty,
    "loss_block": graphs.Block,
}
_NAMES = {kind: name for name, kind in _KINDS.items()}


def encode(value: Any, argument: str) -> Any:
    """`argument` is the keyword under which `Session.load` asks for what cannot be stored."""
    if (
        isinstance(value, foreign.Torch)
        and value.cls in vars(import_torch().optim).values()
        and _is_plain(value.arguments)
    ):
        fields = {"lr": encode(value.lr, "schedule"), "clip_norm": value.clip_norm}
        fields |= {name: encode(each, argument) for name, each in value.arguments}
        return {"kind": "torch", "class": vars(value)["cls"].__name__, "fields": fields}
    if isinstance(value, graphs.Block):
        value = value.as_graph()
    if type(value) in _NAMES and not (
        isinstance(value, graphs.Block) and not isinstance(value.block, ModelProto)
    ):
        inner = "loss" if isinstance(value, Loss) else "schedule"
        return {
            "kind": _NAMES[type(value)],
            "fields": {
                f.name: encode(getattr(value, f.name), inner) for f in dataclasses.fields(value) if f.init
            },
        }
    if isinstance(value, Mapping):
        return {"kind": "patterns", "pairs": [[key, encode(each, argument)] for key, each in value.items()]}
    if type(value).__name__ in DEFINED and isinstance(value, Optimizer):
        own = {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.init}
        if _is_plain([each for name, each in own.items() if name != "lr"]):
            fields = {name: encode(each, "schedule") for name, each in own.items()}
            return {"kind": "rule", "class": type(value).__name__, "fields": fields}
    if isinstance(value, ModelProto):
        return {"kind": "graph", "bytes": value.SerializeToString()}
    if callable(value) or isinstance(value, Loss | Optimizer):
        code = (
            getattr(value, "function", None) or getattr(value, "cls", None) or getattr(value, "block", value)
        )
        return {"kind": "code", "argument": argument, "name": getattr(code, "__name__", type(code).__name__)}
    return value


def missing_code(data: Any, code: Mapping[str, Any] = {}) -> dict[str, str]:
    """The name of each piece of code that `data` lacks, by argument."""
    if isinstance(data, dict) and data.get("kind") == "code":
        return {data["argument"]: data["name"]}
    if (
        isinstance(data, dict)
        and data.get("kind") == "rule"
        and data["class"] not in DEFINED
        and "rule" not in code
    ):
        return {"optimizer": data["class"]}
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
    if data["kind"] == "rule":  # Only a class that the user has defined, or passes.
        return (code.get("rule") or DEFINED[data["class"]])(**fields)
    return _KINDS[data["kind"]](**fields)


def _is_plain(value: Any) -> bool:
    if isinstance(value, Mapping):
        return _is_plain(list(value.items()))
    return (
        all(map(_is_plain, value))
        if isinstance(value, tuple | list)
        else isinstance(value, str | int | float | None)
    )
