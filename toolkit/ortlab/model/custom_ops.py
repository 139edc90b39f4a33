"""Registering libraries and Python ops, and the rules that bring the latter into graphs."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import json
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from onnx import ModelProto, TensorProto, defs, helper

from ortlab.autodiff import rules
from ortlab.autodiff.builder import Builder
from ortlab.autodiff.shapes import Type
from ortlab.autodiff.tensors import Gradients
from ortlab.autodiff.values import FLOAT, INT, Node, Unsupported, Value
from ortlab.base import files
from ortlab.base.errors import ExtensionError, UsageError, suggestion
from ortlab.base.events import Events
from ortlab.base.files import PathLike
from ortlab.base.typing import ArrayLike, Backward
from ortlab.graph import walking
from ortlab.runtime import api, libraries, op_support, python_ops
from ortlab.runtime.libraries import REGISTERED, Library
from ortlab.runtime.python_ops import BACKWARDS, DOMAIN, FORWARDS, PACKAGE

EVENTS = Events()
_EDITING = threading.RLock()
_EVER_DEFINED: set[tuple[str, str]] = set()  # Operators that have, or had, a gradient in Python.


def register(library: PathLike) -> Library:
    """Make a library's custom operators available to every model in this process.

    A library is native code, and runs with your rights. Registering it again is harmless.

    Args:
        library: A shared library's path, or the name of an installed package that has `get_library_path`.

    Returns:
        The `Library`, with its operators.

    Example:
        >>> library = ortlab.extensions.register("onnxruntime_extensions")
        >>> "GPT2Tokenizer" in library.operators["ai.onnx.contrib"]
        True
    """
    name, path = _locate(library)
    with _EDITING:
        if str(path) in REGISTERED:
            return REGISTERED[str(path)]
        found = libraries.examine(name, path, api.ort.__version__)
        if path.parent.name == PACKAGE and importlib.util.find_spec(PACKAGE):
            python_ops.declare_dispatchers()
        REGISTERED[found.path] = found
    EVENTS.emit("extensions")
    return found


def registered() -> list[Library]:
    """List the op libraries that are registered.

    Returns:
        A `Library` for each, in the order of registration.

    Example:
        >>> library = ortlab.extensions.register("onnxruntime_extensions")
        >>> library in ortlab.extensions.registered()
        True
    """
    return list(REGISTERED.values())


def remove(name: PathLike | Library) -> None:
    """Take away an op library, a Python op, or a gradient from `define_gradient`.

    Args:
        name: A library, its name or its path; or the name of the operator.

    Example:
        >>> library = ortlab.extensions.register("onnxruntime_extensions")
        >>> ortlab.extensions.remove("onnxruntime_extensions")
        >>> library in ortlab.extensions.registered()
        False
    """
    wanted = name.path if isinstance(name, Library) else os.fspath(name)
    with _EDITING:
        paths = [
            each.path
            for each in registered()
            if each.name in (wanted, wanted.replace("-", "_")) or each.path == os.path.realpath(wanted)
        ]
        keys = [key for key in {*FORWARDS, *BACKWARDS} if wanted in (key[1], "::".join(key))]
        if not paths and not keys:
            known = [*(each.name for each in registered()), *(op for _, op in (*FORWARDS, *BACKWARDS))]
            raise UsageError(f"'{wanted}' is not registered. {suggestion(wanted, known)}")
        for path in paths:
            if Path(path).parent.name == PACKAGE:  # Python ops run through it.
                keys += [*FORWARDS, *BACKWARDS]
            del REGISTERED[path]
        for key in keys:
            FORWARDS.pop(key, None), BACKWARDS.pop(key, None)
            rules.LOWERINGS.pop(_rule_name(*key), None), rules.GRADIENTS.pop(_rule_name(*key), None)
    EVENTS.emit("extensions")


def define(name: str, forward: Callable[..., ArrayLike], backward: Backward | None = None) -> None:
    """Make or replace an operator that is written in Python. It needs onnxruntime-extensions.

    Both functions get NumPy arrays, and the node's attributes as keywords.

    Args:
        name: The operator's name. Graphs find it in the domain `ai.onnx.contrib`.
        forward: `forward(*inputs)` takes 1 to 8 numeric arrays and returns one, which becomes float32.
        backward: `backward(grad, *inputs)` gets the output's gradient first. It returns the input's gradient,
            or a tuple with one for each input. Without it, the weights before the operator cannot learn.

    Example:
        >>> import onnx.parser
        >>> ortlab.extensions.define("Cube", lambda x: x**3, lambda grad, x: 3 * x**2 * grad)
        >>> graph = onnx.parser.parse_model('''
        ...     <ir_version: 10, opset_import: ["": 21, "ai.onnx.contrib": 1]>
        ...     cube (float[N] x) => (float[N] y) { y = ai.onnx.contrib.Cube(x) }''')
        >>> ortlab.Predictor(ortlab.load(graph))([2.0]).tolist()
        [8.0]
    """
    if (
        not isinstance(name, str)
        or not name.isidentifier()
        or not callable(forward)
        or not (backward is None or callable(backward))
    ):
        raise UsageError(
            "define takes a name such as 'Cube', a forward function, and optionally a backward function."
        )
    if name in register(PACKAGE).operators.get(DOMAIN, ()):
        raise UsageError(f"onnxruntime-extensions has an operator '{name}' already. Choose another name.")
    with _EDITING:
        FORWARDS[DOMAIN, name] = forward
        BACKWARDS.pop((DOMAIN, name), None)
        if backward is not None:
            BACKWARDS[DOMAIN, name] = backward
        rules.LOWERINGS[f"{DOMAIN}::{name}"] = rules.Rule(
            functools.partial(_forward, name), None, "", always=True
        )
    EVENTS.emit("extensions")


def define_gradient(name: str, backward: Backward, *, domain: str = "") -> None:
    """Give a gradient to an operator that has none. It needs onnxruntime-extensions.

    Args:
        name: The operator: a library's, or one of the runtime's own whose gradient is missing or zero.
        backward: `backward(grad, *inputs)` gets the output's gradient and the inputs as NumPy arrays. It
            returns the input's gradient, or a tuple with one for each input.
        domain: The operator's domain. By default ONNX's own.

    Example:
        >>> ortlab.extensions.define_gradient("Round", lambda grad, x: grad)  # Straight through.
        >>> ortlab.extensions.remove("Round")
    """
    domain = "" if domain == "ai.onnx" else domain
    provided = [op for each in registered() for op in each.operators.get(domain, ())]
    provided += [schema.name for schema in defs.get_all_schemas() if schema.domain == domain]
    if name not in provided and not api.has_operator(domain, name):
        raise UsageError(
            f"No registered library has '{name}' in the domain '{domain}', and nor has the runtime. "
            f"{suggestion(name, provided)}"
        )
    rule = _rule_name(domain, name)
    has_rule = rule in rules.GRADIENTS or rule in rules.LOWERINGS or rule in rules.EXPANDED
    if has_rule and (domain, name) not in BACKWARDS:
        raise UsageError(f"ortlab has a rule for '{name}' already. To use another, define a Python op.")
    if not callable(backward):
        raise UsageError(f"backward must be a function, not {backward!r:.60}.")
    register(PACKAGE)
    with _EDITING:
        BACKWARDS[domain, name] = backward
        rules.GRADIENTS[rule] = rules.Rule(_library_gradient, None, "", whole_node=True)
        _EVER_DEFINED.add((domain, name))
    EVENTS.emit("extensions")


def concerns(model: ModelProto) -> bool:
    """Whether extensions can change what this graph does."""
    used = {(walking.domain_of(node), node.op_type) for owner in walking.owners(model) for node in owner.node}
    return bool(op_support.foreign_operators(model) or used & _EVER_DEFINED)


def _rule_name(domain: str, op: str) -> str:
    return f"{domain}::{op}" if domain else op


def _locate(library: PathLike) -> tuple[str, Path]:
    path = files.as_path(library)
    package = library.replace("-", "_") if isinstance(library, str) and not os.path.isfile(path) else ""
    if package.isidentifier() and importlib.util.find_spec(package):
        try:
            return package, Path(os.path.realpath(importlib.import_module(package).get_library_path()))
        except (ImportError, AttributeError) as error:
            raise ExtensionError(f"The package '{package}' gives no op library: {error}") from error
    if package == PACKAGE:
        raise ExtensionError(
            "onnxruntime-extensions is not installed. Run: pip install onnxruntime-extensions"
        )
    if not os.path.isfile(path):  # Path.is_file would raise for a very long name.
        raise ExtensionError(f"There is no file '{library}', and no installed package of that name.")
    return path.name, Path(os.path.realpath(path))


def _forward(name: str, g: Builder, *inputs: Value, **attributes: Any) -> Value:
    def gradient(g: Builder, node: Node, dys: list[Value]) -> Gradients:
        return [None, *_backward(g, (DOMAIN, name), dys[0], inputs, attributes)]

    with g.tracked(False):
        y = _call(g, (DOMAIN, name), None, inputs, attributes)
    return g.with_gradient(y, inputs, rules.Rule(gradient, None, "", whole_node=True))


def _library_gradient(g: Builder, node: Node, dys: list[Value | None]) -> Gradients:
    if dys[0] is None or any(dys[1:]) or None in node.inputs:
        raise Unsupported("a Python gradient is for the first output of a node with all its inputs")
    domain, _, op = node.op.rpartition("::")
    return _backward(g, (domain, op), dys[0], node.reads, node.attributes)


def _backward(
    g: Builder, key: tuple[str, str], dy: Value, inputs: Any, attributes: dict[str, Any]
) -> Gradients:
    if key not in BACKWARDS:
        raise Unsupported("it was defined without a backward")
    return [functools.partial(_call, g, key, slot, [dy, *inputs], attributes) for slot in range(len(inputs))]


def _call(
    g: Builder, key: tuple[str, str], slot: int | None, inputs: Any, attributes: dict[str, Any]
) -> Value:
    """Inputs travel as float64, which also holds any integer up to 2**53, and get their types back."""
    count = len(inputs) - (slot is not None)
    if not 1 <= count <= python_ops.MOST_INPUTS or any(
        x is None or x.dtype == TensorProto.STRING for x in inputs
    ):
        raise Unsupported(
            f"a Python function takes 1 to {python_ops.MOST_INPUTS} inputs, all of them numbers"
        )
    types = [helper.tensor_dtype_to_np_dtype(x.dtype or FLOAT).name for x in inputs]
    call = json.dumps([*key, slot, types, attributes])
    wide = [g.Cast(x, to=TensorProto.DOUBLE) for x in inputs]
    op = f"{DOMAIN}::{python_ops.DISPATCHER}{len(inputs)}"
    result, failed = g.emit(op, wide, {"call": call}, types=[Type(FLOAT), Type(INT, (1,))])
    return g.emit("Gather", [result, g.Reshape(failed, [])], {}, types=[Type(FLOAT)])[0]
