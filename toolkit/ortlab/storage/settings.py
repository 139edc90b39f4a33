"""Losses, optimizers and schedules as JSON data. Python code is never stored; it is asked for by name."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from onnx import ModelProto

from ortlab.exporter.running import import_torch
from ortlab.graph import reading
from ortlab.step import optimizers, schedules
from ortlab.step.losses import graphs
from ortlab.step.losses.base import Loss
from ortlab.step.objective import NAMED

_KINDS: dict[str, Any] = {
    **optimizers.BUILT_IN,
    **NAMED,
    **{
        kind.__name__: kind
        for kind in (schedules.Linear, schedules.Cosine, schedules.Step, schedules.OneCycle, schedules.Warmup)
    },
    "StockAdamW": optimizers.StockAdamW,
    "optimizer_block": optimizers.Block,
    "in_graph": graphs.InGraph,
    "loss_block": graphs.Block,
}
_NAMES = {kind: name for name, kind in _KINDS.items()}


def encode(value: Any, argument: str) -> Any:
    """`argument` is the keyword under which `Session.load` asks for what cannot be stored."""
    if (
        isinstance(value, optimizers.Torch)
        and value.cls in vars(import_torch().optim).values()
        and _is_plain(value.arguments)
    ):
        fields = {"lr": encode(value.lr, "schedule"), "clip_norm": value.clip_norm, **dict(value.arguments)}
        return {"kind": "torch", "class": vars(value)["cls"].__name__, "fields": fields}
    if (
        isinstance(value, graphs.Block)
        and not isinstance(value.block, ModelProto)
        and len(value._graphs) == 1
    ):
        value = dataclasses.replace(value, block=next(iter(value._graphs.values())))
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
    if isinstance(value, ModelProto):
        return {"kind": "graph", "bytes": value.SerializeToString()}
    if callable(value) or isinstance(value, Loss | optimizers.Optimizer):
        code = (
            getattr(value, "function", None) or getattr(value, "cls", None) or getattr(value, "block", value)
        )
        return {"kind": "code", "argument": argument, "name": getattr(code, "__name__", type(code).__name__)}
    return value


def missing_code(data: Any) -> dict[str, str]:
    """The name of each piece of code that `data` lacks, by argument."""
    if isinstance(data, dict) and data.get("kind") == "code":
        return {data["argument"]: data["name"]}
    items = data.values() if isinstance(data, dict) else data if isinstance(data, list) else ()
    return {argument: name for item in items for argument, name in missing_code(item).items()}


def decode(data: Any, code: Mapping[str, Any]) -> Any:
    if isinstance(data, list):
        return tuple(decode(item, code) for item in data)
    if not isinstance(data, dict):
        return data
    if data["kind"] == "code":
        return code[data["argument"]]
    if data["kind"] == "graph":
        return reading.parse(data["bytes"], "The stored loss graph")
    fields = {name: decode(item, code) for name, item in data["fields"].items()}
    if data["kind"] == "torch":
        return optimizers.Torch(getattr(import_torch().optim, data["class"]), **fields)
    return _KINDS[data["kind"]](**fields)


def _is_plain(value: Any) -> bool:
    return (
        all(map(_is_plain, value))
        if isinstance(value, tuple | list)
        else isinstance(value, str | int | float | None)
    )
