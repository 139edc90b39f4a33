"""One export of a module, the calls that it is good for, and its runs under torch's autograd."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from ortlab.base.errors import ModelError, listing
from ortlab.model.trials import observe_ranks
from ortlab.pytorch import probing, structure, watching
from ortlab.pytorch.capture import Call, Flat, capture
from ortlab.pytorch.split import Split
from ortlab.runtime import op_support


class Form:
    def __init__(
        self, module: torch.nn.Module, call: Call, order: list[Any], found: watching.Inventory
    ) -> None:
        inputs, template = structure.flatten(call.arguments)
        for name, tensor in (inputs | found.tensors).items():
            if (
                not tensor.is_cpu
                or tensor.is_complex()
                or (tensor.is_floating_point() and tensor.dtype != torch.float32)
            ):
                raise ModelError(
                    f"'{name}' is {tensor.dtype} on {tensor.device}, but ORTModule computes in float32 on "
                    "the CPU."
                )
        flat = Flat(module, template, call.positional)
        self._watch(flat, inputs, found)
        self._order = order if probing.order_matters(flat, call) else None
        self.contents, self._outputs, program, self._counters = capture(flat, inputs)
        if op_support.foreign_operators(self.contents.without_floats):
            self.contents.observed = observe_ranks(self.contents)
        self._values = watching.attribute_values(found.layers, self._attributes)
        self.input_names = list(inputs)
        examples = {
            node.name: node.meta.get("val") for node in program.graph.nodes if node.op == "placeholder"
        }
        self._examples = [examples[name] for name in program.graph_signature.user_inputs]
        self._sizes: dict[Any, bool] = {tuple(tensor.shape for tensor in inputs.values()): True}
        self._members = [tensor.name for tensor in self.contents.tensors if not tensor.embedded]
        for stored in self.contents.tensors:
            if not stored.embedded:  # Drops the export's own copy.
                stored.array = found.tensors[stored.name].detach().numpy()
        self._names = [*self.input_names, *self._members]
        self._learning = [name for name in self._names if (inputs | found.tensors)[name].requires_grad]
        self._splits: dict[bool, Split] = {}
        self._split()

    def serves(self, inputs: Mapping[str, torch.Tensor], order: list[Any], layers: Any) -> bool:
        """Whether this export holds for a call of the same structure. `layers` may be None, for unchecked."""
        sizes = tuple([inputs[name].shape for name in self.input_names])
        if sizes not in self._sizes:
            self._sizes[sizes] = self._allows(sizes)
        return (
            self._sizes[sizes]
            and self._order in (None, order)
            and (layers is None or watching.attribute_values(layers, self._attributes) == self._values)
        )

    def run(self, inputs: Mapping[str, torch.Tensor], found: watching.Inventory) -> Any:
        tensors = [
            *(inputs[name] for name in self.input_names),
            *(found.tensors[name] for name in self._members),
        ]
        outputs = _OnRuntime.apply(self._split(), self._names, *tensors)  # type: ignore[no-untyped-call]
        for path in self._counters:
            found.layers[path].num_batches_tracked.add_(1)  # type: ignore[operator]
        return structure.unflatten(self._outputs, outputs)

    def _split(self) -> Split:
        if (recording := torch.is_grad_enabled()) not in self._splits:
            self._splits[recording] = Split(self.contents, self._learning if recording else ())
        return self._splits[recording]

    def _watch(self, flat: Flat, inputs: dict[str, torch.Tensor], found: watching.Inventory) -> None:
        everything = [
            (path, name) for path, layer in found.layers.items() for name in watching.plain_attributes(layer)
        ]
        with watching.recording_reads(found.layers) as reads:
            probing.refuse_custom_gradients(flat, inputs)
        # Only a second call tells a running change from something that is set up once.
        before = dict(zip(everything, watching.attribute_values(found.layers, everything), strict=True))
        probing.run_aside(flat, inputs, gradients=False)
        after = dict(zip(everything, watching.attribute_values(found.layers, everything), strict=True))
        # What forward changes itself, such as a count of calls, would otherwise bring endless exports.
        changed = [key for key in everything if before[key] != after[key]]
        members = {
            (path, name)
            for path, layer in found.layers.items()
            for name, _ in (
                *layer.named_parameters(recurse=False, remove_duplicate=False),
                *layer.named_buffers(recurse=False, remove_duplicate=False),
                *layer.named_children(),
            )
        }
        self._attributes = sorted(reads.difference(changed, members))  # The inventory covers the members.
        if changed:
            warnings.warn(
                f"forward changes {listing(path + name for path, name in changed)}. On the runtime it does "
                "not, and the graph keeps the present values.",
                stacklevel=1,
            )

    def _allows(self, sizes: tuple[torch.Size, ...]) -> bool:
        """The exporter records what the module's Python assumed about sizes."""
        if not self._examples:
            return True
        stand_ins = [
            torch.empty(size, dtype=example.dtype, device="meta")
            for size, example in zip(sizes, self._examples, strict=True)
        ]
        return bool(
            self._examples[0].fake_mode.shape_env.evaluate_guards_for_args(
                self._examples, stand_ins, ignore_static=False
            )
        )


class _OnRuntime(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, split: Split, names: list[str], *tensors: torch.Tensor) -> Any:
        leaves = {name: tensor.numpy(force=True) for name, tensor in zip(names, tensors, strict=True)}
        seed = int(torch.randint(2**30, ())) if split.draws else 0  # So that torch.manual_seed holds.
        arrays, statistics, kept = split.forward(leaves, seed)
        for name, value in zip(split.statistics, statistics, strict=True):
            leaves[name][...] = value
        context.split, context.names, context.leaves = split, names, leaves
        context.set_materialize_grads(False)
        # Saved, the values are freed with torch's graph, and a change in place before backward is an error.
        context.keys = list(kept)
        context.save_for_backward(
            *map(torch.from_numpy, kept.values()),
            *[t for t in tensors if t.requires_grad],
            *tensors[: split.input_count],
        )
        outputs = tuple(map(torch.from_numpy, arrays))
        if not all(split.differentiable):
            context.mark_non_differentiable(
                *(y for y, active in zip(outputs, split.differentiable, strict=True) if not active)
            )
        return outputs

    @staticmethod
    @once_differentiable
    def backward(context: Any, *arriving: torch.Tensor | None) -> Any:
        kept = {key: tensor.numpy() for key, tensor in zip(context.keys, context.saved_tensors, strict=False)}
        arrays = [
            None if dy is None or not active else dy.contiguous().numpy()
            for dy, active in zip(arriving, context.split.differentiable, strict=True)
        ]
        found = (
            context.split.backward(context.leaves, kept, arrays)
            if any(array is not None for array in arrays)
            else {}
        )
        return (
            None,
            None,
            *(torch.from_numpy(found[name]) if name in found else None for name in context.names),
        )
