"""The export of one piece, the pieces that it is good for, and its runs under torch's autograd."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ortlab.base.errors import UsageError, warn
from ortlab.model.trials import observe_ranks
from ortlab.pytorch import capture, operations, structure
from ortlab.pytorch.operations import Slot
from ortlab.pytorch.pieces import Piece, Site
from ortlab.pytorch.split import Split
from ortlab.runtime import op_support

_RESHAPING = ("view", "reshape", "expand", "repeat", "broadcast_to", "__getitem__")
_ARITHMETIC = "add sub mul div radd rsub rmul rdiv truediv rtruediv iadd isub imul itruediv idiv".split()
_LARGEST_SIZE = 2**24
_TOLERANCE = 1e-3  # Of an output's largest value.


class Form:
    """`earlier` are the numbers of other pieces with this signature. Those that have varied stay free.

    A number is fixed, or follows an input's size, or is fed: as a float, or as the length of a spare input.
    """

    def __init__(
        self,
        piece: Piece,
        tensors: Sequence[torch.Tensor],
        names: Sequence[str],
        earlier: Sequence[Mapping[Site, Any]] | None,
    ) -> None:
        self._fixed, self._follows = dict(piece.numbers), dict[Site, Site]()
        self._floats, self._lengths = list[Site](), list[Site]()
        if earlier is not None:
            self._free(piece, earlier)
        self._fed = [at for at, slot in enumerate(piece.inputs) if slot not in piece.members]
        self._extra_names = [f"number~{at}" for at in range(len(self._floats) + len(self._lengths))]
        self._names = [*names, *self._extra_names]
        given = dict(zip(self._names, [*tensors, *self._numbers_of(piece)], strict=True))
        inputs = {name: given[name] for name in (*(names[at] for at in self._fed), *self._extra_names)}
        axes = {name: list[int]() for name in inputs}
        for _, at, axis in (site for site in piece.numbers if site[0] == "size" and site not in self._fixed):
            axes[names[at]].append(axis)
        axes.update({name: [0] for name in self._extra_names[len(self._floats) :]})
        members = {name: each for name, each in given.items() if name not in inputs}
        holder = _Replay(members, lambda values: self._replay(piece, values), self._names)
        flat = capture.Flat(holder, structure.flatten(inputs)[1], [])
        flat.name = "the module's operations"
        self.contents, program = capture.export(flat, inputs, axes)
        if op_support.foreign_operators(self.contents.without_floats):
            self.contents.observed = observe_ranks(self.contents)
        for stored in self.contents.tensors:
            if not stored.embedded:  # Drops the export's own copy.
                stored.array = members[stored.name].detach().numpy()
        values = {node.name: node.meta.get("val") for node in program.graph.nodes if node.op == "placeholder"}
        self._examples = [values[name] for name in program.graph_signature.user_inputs]
        self._splits: dict[tuple[tuple[str, ...], bool], Split] = {}
        self._split(piece)

    def _split(self, piece: Piece) -> Split:
        needs = (piece.learns and piece.layouts[slot].requires_grad for slot in piece.inputs)
        key = (
            tuple(itertools.compress(self._names, needs)),
            any(0 in piece.layouts[slot].shape for slot in piece.inputs),
        )
        if key not in self._splits:
            self._splits[key] = Split(self.contents, *key)
        return self._splits[key]

    def _free(self, piece: Piece, earlier: Sequence[Mapping[Site, Any]]) -> None:
        history = {site: (*(each[site] for each in earlier), now) for site, now in piece.numbers.items()}
        sizes = [site for site in history if site[0] == "size" and history[site][-1] > 1]
        # The batch and the length of a text are free from the start, since they will vary in most runs.
        texts = (site for site in sizes if piece.layouts[piece.inputs[site[1]]].dtype is torch.int64)
        batches, lengths = (site for site in sizes if site[2] == 0), (site for site in texts if site[2] == 1)
        likely = [history[site] for site in (next(batches, None), next(lengths, None)) if site]
        leaders: dict[tuple[Any, ...], Site] = {}
        for site in sizes:
            if len(set(history[site])) > 1 or history[site] in likely:
                leaders.setdefault(history[site], site)
                del self._fixed[site]
        for site, values in history.items():
            if site[0] == "size":
                continue
            step, varies = piece.graph[site[1]], len(set(values)) > 1
            name = operations.name_of(step.function)
            scales = name.strip("_") in _ARITHMETIC and site[2] < 2
            if varies and scales and piece.layouts[step.reads[0]].dtype is torch.float32 and site[2]:
                self._floats.append(site)
            elif type(values[-1]) is int and values in leaders and (varies or name in _RESHAPING):
                self._follows[site] = leaders[values]
            elif type(values[-1]) is int and varies and 1 < values[-1] <= _LARGEST_SIZE:
                self._lengths.append(site)
                self._follows[site] = leaders[values] = site
            else:
                continue
            del self._fixed[site]

    def _numbers_of(self, piece: Piece) -> list[torch.Tensor]:
        floats = (torch.tensor(piece.numbers[site], dtype=torch.float32) for site in self._floats)
        return [*floats, *(torch.zeros(piece.numbers[site], dtype=torch.bool) for site in self._lengths)]

    def _replay(self, piece: Piece, given: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The piece as torch's exporter traces it."""
        values = dict(zip(piece.inputs, given, strict=False))
        fed = dict(zip([*self._floats, *self._lengths], given[len(piece.inputs) :], strict=True))
        for at, step in enumerate(piece.graph):
            atoms = list(step.atoms)
            for place, atom in enumerate(atoms):
                if type(atom) is Slot:
                    atoms[place] = values[atom].detach() if atom in piece.stopped(step) else values[atom]
                elif leader := self._follows.get(("argument", at, place)):
                    atoms[place] = (
                        fed[leader].shape[0] if leader in fed else given[leader[1]].shape[leader[2]]
                    )
                else:
                    atoms[place] = fed.get(("argument", at, place), atom)
            values.update(step.run(atoms))
        return [values[slot] for slot in piece.outputs]

    def serves(self, piece: Piece) -> bool:
        """Whether this export holds for a piece with the same signature."""
        numbers = piece.numbers
        if (
            any(numbers[site] != value for site, value in self._fixed.items())
            or any(numbers[site] != numbers[leader] for site, leader in self._follows.items())
            or any(not 1 < numbers[site] <= _LARGEST_SIZE for site in self._lengths)
        ):
            return False
        # The exporter records what each operation assumed about sizes.
        shapes = [piece.layouts[piece.inputs[at]].shape for at in self._fed]
        shapes += [each.shape for each in self._numbers_of(piece)]
        stand_ins = [torch.empty(shape, device="meta") for shape in shapes]
        sizes = self._examples[0].fake_mode.shape_env if self._examples else None
        return not sizes or bool(
            sizes.evaluate_guards_for_args(self._examples, stand_ins, ignore_static=False)
        )

    def disagreement(self, piece: Piece, tensors: Sequence[torch.Tensor]) -> str:
        """How the graph's results differ from torch's, or nothing. That tells of a fault in the exporter."""
        split = self._split(piece)
        if piece.is_foreign or split.draws:
            return ""
        apart = _with_own_statistics(piece, tensors)
        with torch.no_grad():
            theirs = [each.detach() for each in piece.in_torch([each.detach() for each in apart])]
        ours, statistics, _ = split.forward(self._arrays([*tensors, *self._numbers_of(piece)]), 0)
        moved = dict(zip(split.statistics, statistics, strict=True))
        for name, slot, before, after in zip(self._names, piece.inputs, tensors, apart, strict=False):
            if slot in piece.statistics:
                ours.append(moved.get(name, before.numpy()))
                theirs.append(after)
        for array, right in zip(ours, theirs, strict=True):
            found = torch.tensor(array)
            if found.shape != right.shape or found.dtype != right.dtype:
                return f"The exported graph gives {found.dtype} {list(found.shape)}, unlike torch."
            if right.is_floating_point() and right.numel():
                margin = _TOLERANCE * max(right.nan_to_num(0, 0, 0).abs().max().item(), _TOLERANCE)
                if not torch.allclose(found, right, atol=margin, rtol=0, equal_nan=True):
                    gap = (found - right).abs().max().item()
                    return f"The exported graph differs from torch by {gap:.2g}."
        return ""

    def run(self, piece: Piece, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        outputs: Sequence[torch.Tensor] = _OnRuntime.apply(  # type: ignore[no-untyped-call]
            self._split(piece), piece, self._arrays, self._names, *tensors, *self._numbers_of(piece)
        )
        return outputs

    def _arrays(self, tensors: Sequence[torch.Tensor]) -> dict[str, Any]:
        return {name: each.numpy(force=True) for name, each in zip(self._names, tensors, strict=True)}


class _Replay(nn.Module):
    """Has the members under the paths that they have in the user's module, so the graph does too."""

    def __init__(
        self, members: Mapping[str, torch.Tensor], replay: Callable[[list[Any]], Any], names: Sequence[str]
    ) -> None:
        super().__init__()
        for path, tensor in members.items():
            *owners, name = path.split(".")
            owner: nn.Module = self
            for step in owners:
                if not hasattr(owner, step):
                    owner.add_module(step, nn.Module())
                owner = owner.get_submodule(step)
            if isinstance(tensor, nn.Parameter):
                owner.register_parameter(name, tensor)
            else:
                owner.register_buffer(name, tensor)
        # A closure, and a name that no member can have.
        vars(self)["ortlab replay"] = lambda held: replay([held[name] for name in names])

    def forward(self, /, **inputs: torch.Tensor) -> Any:
        members = (
            *self.named_parameters(remove_duplicate=False),
            *self.named_buffers(remove_duplicate=False),
        )
        return vars(self)["ortlab replay"](dict(members) | inputs)


def _with_own_statistics(piece: Piece, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """For computing a piece a second time, which must not move BatchNorm's statistics again."""
    return [
        x.clone() if slot in piece.statistics else x for slot, x in zip(piece.inputs, tensors, strict=False)
    ]


class _OnRuntime(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, split: Split, piece: Piece, arrays_of: Any, names: list[str], *tensors: torch.Tensor
    ) -> Any:
        leaves = arrays_of(tensors)
        seed = int(torch.randint(2**30, ())) if split.draws else 0  # So that torch.manual_seed holds.
        arrays, statistics, kept = split.forward(leaves, seed)
        for name, value in zip(split.statistics, statistics, strict=True):
            leaves[name][...] = value
        context.split, context.piece, context.names, context.leaves = split, piece, names, leaves
        context.set_materialize_grads(False)
        # Saved, the values are freed with torch's graph, and a change in place before backward is an error.
        context.keys = list(kept)
        context.save_for_backward(
            *map(torch.from_numpy, kept.values()), *(x for x in tensors if x.requires_grad)
        )
        outputs = tuple(map(torch.from_numpy, arrays))
        context.mark_non_differentiable(
            *(
                y
                for y, slot in zip(outputs, piece.outputs, strict=True)
                if not piece.layouts[slot].requires_grad
            )
        )
        return outputs

    @staticmethod
    def backward(context: Any, *arriving: torch.Tensor | None) -> Any:
        saved, count = context.saved_tensors, len(context.keys)
        if torch.is_grad_enabled():
            return None, None, None, None, *_differentiable_gradients(context, saved[count:], arriving)
        kept = {key: tensor.numpy() for key, tensor in zip(context.keys, saved, strict=False)}
        arrays = [
            None if dy is None or not active else dy.contiguous().numpy()
            for dy, active in zip(arriving, context.split.differentiable, strict=True)
        ]
        used = any(array is not None for array in arrays)
        found = context.split.backward(context.leaves, kept, arrays) if used else {}
        gradients = (torch.from_numpy(found[name]) if name in found else None for name in context.names)
        return None, None, None, None, *gradients


def _differentiable_gradients(
    context: Any, learning: Sequence[torch.Tensor], arriving: Sequence[torch.Tensor | None]
) -> list[torch.Tensor | None]:
    """For `create_graph=True`. The runtime's backward pass has no gradient, so torch repeats the piece."""
    piece, needs = context.piece, context.needs_input_grad[4:]
    if piece.is_foreign or context.split.draws:
        raise UsageError(
            "create_graph=True needs the forward pass again in torch, which cannot repeat a library's "
            "operator or the dropout inside an RNN or MultiheadAttention. Call wrapper.module instead."
        )
    warn("A backward pass with create_graph=True runs in torch, not on ONNX Runtime.")
    # Views, so that the gradient of one input does not take in paths through another.
    own = iter([each.view_as(each) for each in learning])
    tensors = [
        next(own) if needed else torch.from_numpy(context.leaves[name])
        for name, needed in zip(context.names, needs, strict=True)
    ]
    outputs = piece.in_torch(_with_own_statistics(piece, tensors))
    pairs = [(y, dy) for y, dy in zip(outputs, arriving, strict=True) if dy is not None and y.requires_grad]
    wanted = [each for each, needed in zip(tensors, needs, strict=True) if needed]
    ys, dys = zip(*pairs, strict=True) if pairs else ((), ())
    found = iter(torch.autograd.grad(ys, wanted, dys, create_graph=True, allow_unused=True) if ys else ())
    return [next(found, None) if needed else None for needed in needs]
