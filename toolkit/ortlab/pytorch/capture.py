"""Exports one call of a module, with its parameters under their own names."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import onnx
import torch
from onnx import numpy_helper

from ortlab.base.arrays import as_array
from ortlab.base.errors import ModelError, UsageError, listing, warn
from ortlab.graph import reading, walking
from ortlab.graph.signature import shape_text
from ortlab.model.contents import Contents
from ortlab.model.tensor import Tensor
from ortlab.pytorch import structure
from ortlab.torch_export import running

_INSIDE, _COUNTER = "wrapped.", "num_batches_tracked"
_MOST_REMAINDERS = 4


class Call(NamedTuple):
    """Arguments by the names in the module's signature. `positional` names those passed by position."""

    arguments: dict[str, Any]
    positional: list[str]

    @classmethod
    def of(cls, module: torch.nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> "Call":
        names, rest = _parameter_names(
            getattr(module.forward, "__func__", None) or module.forward, inspect.ismethod(module.forward)
        )
        names = (names + [f"{rest}.{at}" for at in range(len(args))])[: len(args)]
        if twice := kwargs.keys() & names:
            raise UsageError(f"{listing(sorted(twice))} is given both by position and by name.")
        return cls({**dict(zip(names, args, strict=True)), **kwargs}, names)


@functools.lru_cache(256)
def _parameter_names(forward: Any, is_method: bool) -> tuple[list[str], str]:
    parameters = list(inspect.signature(forward).parameters.values())
    names = [
        each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
    ]
    return names[is_method:], next(
        (each.name for each in parameters if each.kind is each.VAR_POSITIONAL), "args"
    )


class Flat(torch.nn.Module):
    """The module as a function from tensors to tensors. `seen()` gives the paths of its last outputs."""

    def __init__(self, module: torch.nn.Module, template: dict[str, Any], positional: list[str]) -> None:
        super().__init__()
        self.wrapped, self.training = module, module.training
        self._positional, self.name = positional, type(module).__name__
        # The exporter copies and restores a module's attributes, but leaves closures alone.
        seen: list[Any] = []
        self._template: Callable[[], Any] = lambda: template
        self.seen: Callable[[], list[Any]] = lambda: seen

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        arguments = structure.unflatten(self._template(), tensors)
        outputs = structure.tensors_of(
            self.wrapped(*[arguments.pop(name) for name in self._positional], **arguments)
        )
        self.seen()[:] = outputs
        return tuple(outputs.values())


def capture(flat: Flat, inputs: dict[str, torch.Tensor]) -> Contents:
    """Leaves as many dimensions free as the exporter can, and warns of those that had to be fixed."""
    most = max((tensor.ndim for tensor in inputs.values()), default=0)
    refusal = None
    for free in sorted({most, min(most, 1), 0}, reverse=True):
        try:
            axes = {name: range(min(x.ndim, free)) for name, x in inputs.items()}
            _, exported = _programs(flat, inputs, axes)
            break
        except ModelError as error:
            if not free:
                raise
            refusal = error
    if refusal:
        shapes = (
            f"'{name}' {shape_text(('batch', *x.shape[1:]) if free else x.shape)}"
            for name, x in inputs.items()
            if x.ndim
        )
        warn(f"The input sizes are fixed, to {', '.join(shapes)}. With free ones, {refusal}")
    _refuse_side_effects(exported.exported_program, flat.wrapped)
    return _contents(exported, flat, inputs)


def export(
    flat: Flat, inputs: dict[str, torch.Tensor], axes: Mapping[str, Iterable[int]]
) -> tuple[Contents, torch.export.ExportedProgram]:
    """With these axes of each input left free, where the operations allow it."""
    program, exported = _programs(flat, inputs, axes)
    return _contents(exported, flat, inputs), program


def _programs(
    flat: Flat, inputs: dict[str, torch.Tensor], axes: Mapping[str, Iterable[int]]
) -> tuple[Any, Any]:
    """torch's program, and its ONNX form."""
    what = flat.name
    examples = tuple(x.detach().clone(memory_format=torch.contiguous_format) for x in inputs.values())
    sizes = tuple(dict.fromkeys(axes[name], torch.export.Dim.AUTO) for name in inputs)
    with running.exporting(what), torch.enable_grad(), torch.random.fork_rng(devices=[]):
        with torch.nn.modules.module.register_module_forward_pre_hook(_refuse_intricate_sizes):
            program = torch.export.export(
                flat, examples, dynamic_shapes=(sizes,) if sizes else None, strict=False
            )
        if not flat.seen():
            raise ModelError(f"{what} returns no tensor.")
        return program, running.to_onnx(program)


def _refuse_intricate_sizes(layer: torch.nn.Module, arguments: tuple[Any, ...]) -> None:
    """Padding to a whole number of windows nests remainders in the formula of a size. After a few such
    layers, the exporter works for many minutes, and then fails."""
    for size in (size for x in arguments if isinstance(x, torch.Tensor) for size in x.shape):
        if isinstance(size, torch.SymInt) and str(size).count("Mod") >= _MOST_REMAINDERS:
            raise ValueError(f"the sizes that reach its {type(layer).__name__} are too intricate to export.")


def _output_name(path: str, inputs: dict[str, Any]) -> str:
    name = "output" if not path else f"output.{path}" if path[0].isdigit() else path
    return f"output.{name}" if name in inputs else name


_BATCH_NORMS = (torch.nn.BatchNorm1d, torch.nn.BatchNorm2d, torch.nn.BatchNorm3d, torch.nn.SyncBatchNorm)


def _refuse_side_effects(program: torch.export.ExportedProgram, module: torch.nn.Module) -> None:
    signature = program.graph_signature
    changed = [*signature.buffers_to_mutate.values(), *signature.parameters_to_mutate.values()]
    statistics = ("running_mean", "running_var", _COUNTER)
    if signature.user_inputs_to_mutate:
        raise ModelError("The module's forward changes an input in place, which an ONNX graph cannot do.")
    for name in (name.removeprefix(_INSIDE) for name in changed):
        owner, _, own = name.rpartition(".")
        if own not in statistics or not isinstance(module.get_submodule(owner), _BATCH_NORMS):
            raise ModelError(
                f"The module's forward changes '{name}' in place, which an ONNX graph cannot do."
            )


def _contents(exported: Any, flat: Flat, inputs: dict[str, torch.Tensor]) -> Contents:
    """torch knows which tensors are parameters and which are tied, so nothing is guessed."""
    ports = [*inputs, *(_output_name(path, inputs) for path in flat.seen())]
    running.rename(exported.model.graph, ports, _INSIDE)
    proto, module = exported.model_proto, flat.wrapped
    for node in (node for graph in walking.graphs(proto.graph) for node in graph.node):
        _tidy(node)
    stored = {tensor.name: tensor for tensor in proto.graph.initializer}
    groups = list(_named_tensors(module))
    for _, names, tensor in groups:
        if not stored.keys() & names:  # Unused in this call, but a parameter all the same.
            proto.graph.initializer.append(numpy_helper.from_array(as_array(tensor, names[0]), names[0]))
    skeleton, arrays, _ = reading.read(proto)

    def entry(name: str, initializer: str, kind: Any, reason: str, copies: list[str]) -> Tensor:
        return Tensor(name, initializer, kind, reason, arrays.pop(initializer), dict.fromkeys(copies, False))

    tensors = []
    for kind, names, _ in groups:
        initializer = next(name for name in names if name in arrays)
        reason = "a buffer of the torch module" if kind == "buffer" else ""
        tensors.append(
            entry(names[0], initializer, kind, reason, [name for name in names if name != initializer])
        )
        for name in names:
            arrays.pop(name, None)
    tensors += [
        entry(name, name, "constant", "not a parameter of the torch module", []) for name in list(arrays)
    ]
    return Contents(skeleton, tensors)


def _named_tensors(module: torch.nn.Module) -> Iterator[tuple[str, list[str], torch.Tensor]]:
    """Each float parameter and buffer with all its names, in the order of the modules."""
    found: dict[int, tuple[str, list[str], torch.Tensor]] = {}
    for prefix, layer in module.named_modules(remove_duplicate=False):
        for kind, members in (("weight", layer.named_parameters), ("buffer", layer.named_buffers)):
            for name, tensor in members(prefix, recurse=False, remove_duplicate=False):
                if tensor.is_floating_point():
                    found.setdefault(id(tensor), (kind, [], tensor))[1].append(name)
    return iter(found.values())


def _tidy(node: onnx.NodeProto) -> None:
    """Keep of the exporter's notes only the module path: the rest holds source code and local paths."""
    notes = {entry.key: entry.value for entry in node.metadata_props}
    kept = {
        key: value.replace(f"'{_INSIDE}", "'").replace(f"'{_INSIDE[:-1]}'", "''")
        for key, value in notes.items()
        if key.endswith(("name_scopes", walking.STOP_GRADIENT))
    }
    del node.metadata_props[:]
    for key, value in kept.items():
        node.metadata_props.add(key=key, value=value)
