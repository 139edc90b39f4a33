"""Changes a model's graph in place: all of it, or nothing."""

import contextlib
import copy
import json
from collections.abc import Iterable, Iterator
from typing import Any

from onnx import ModelProto

from ortlab.base import files
from ortlab.base.errors import FileError, UsageError, listing, real_number, suggestion, warn, whole_number
from ortlab.base.locking import Uninterrupted
from ortlab.data.text import TextPreparation
from ortlab.finetuning import adapters, class_names, peft_files, peft_fitting, scaling
from ortlab.finetuning.graft import Graft, with_pooling
from ortlab.finetuning.new_head import new_head
from ortlab.finetuning.peft_files import AdapterFolder
from ortlab.finetuning.peft_fitting import Fit
from ortlab.graph import metadata, modes
from ortlab.graph.signature import Array
from ortlab.model import parameter
from ortlab.model.contents import Contents
from ortlab.model.state import ModelState

MOST_CLASSES, MOST_RANK, MOST_ALPHA = 1_000_000, 4096, 1e6
POOLINGS = ("mean", "first")


def replace_head(
    model: ModelState, classes: int | Iterable[Any], output: str | None, seed: int, pool: bool = True
) -> None:
    names = class_names.checked(classes) if class_names.are_names(classes) else []
    count = whole_number("classes", len(names) or classes, most=MOST_CLASSES)
    seed, pool = whole_number("seed", seed, least=0), _flag("pool", pool)
    with operating(model):
        before = adapters.found_in(model.contents)
        graft = new_head(model.contents, count, output, seed, pool)
        class_names.keep_learned_rows(graft, class_names.before(model, graft), names)
        step = {"classes": count, "output": output, "pool": pool}
        call = _call("replace_head", names or count, output=output, seed=seed)
        _take(model, graft, step, call if pool else f"{call[:-1]}, pool=False)")
        model.preprocessor.classes = {graft.output: names} if names else {}
    _warn_of_lost_adapters(before, adapters.found_in(model.contents))


def add_pooling(model: ModelState, mode: str, normalize: bool) -> None:
    if mode not in POOLINGS:
        raise UsageError(f"There is no pooling {mode!r}. {suggestion(str(mode), POOLINGS)}")
    normalize = _flag("normalize", normalize)
    with operating(model):
        graft, step = with_pooling(model.contents, mode, normalize), {"mode": mode, "normalize": normalize}
        _take(model, graft, step, f"add_pooling({mode!r}, normalize={normalize})")


def for_saving(model: ModelState) -> tuple[ModelProto, dict[str, Array]]:
    """The graph for inference, with its record, and its tensors. The caller holds the model's lock."""
    skeleton, tensors = adapters.merged(model.contents)
    skeleton = model.preprocessor.write_into(modes.for_inference(skeleton))
    class_names.update_metadata(skeleton, next(iter(model.preprocessor.classes.values()), []))
    for key in (peft_files.GRAFTS, peft_files.LOADED):  # The saved file is a base model of its own.
        metadata.write(skeleton, key, "")
    return skeleton, tensors


def _take(model: ModelState, graft: Graft, step: dict[str, Any], call: str) -> None:
    model.head = frozenset(tensor.name for tensor in graft.added)
    model.adopt(_commit(graft, step), model.trainable | model.head, call)
    _forget_outputs(model, step)


def _commit(graft: Graft, step: dict[str, Any]) -> Contents:
    """The graph notes each step, so that an adapter can repeat it on the base model."""
    skeleton = graft.editor.model
    class_names.clear_metadata(skeleton)
    metadata.write(skeleton, peft_files.GRAFTS, json.dumps([*peft_files.grafts_of(skeleton), step]))
    return graft.commit()


def _forget_outputs(model: ModelState, step: dict[str, Any]) -> None:
    record = model.preprocessor
    record.forget_outputs(model.inputs)
    if isinstance(record.preparation, TextPreparation):
        record.preparation = record.preparation.for_new_head(tags=not step.get("pool", True))


def _flag(name: str, value: object) -> bool:
    if value not in (True, False):
        raise UsageError(f"{name} must be True or False, not {value!r:.40}.")
    return bool(value)


def add_lora(model: ModelState, patterns: tuple[str, ...], rank: int, alpha: float | None, seed: int) -> None:
    rank, seed = whole_number("rank", rank, most=MOST_RANK), whole_number("seed", seed, least=0)
    scale = 1.0 if alpha is None else real_number("alpha", alpha, below=MOST_ALPHA, positive=True) / rank
    with operating(model):
        chosen = {each for pattern in patterns or [None] for each in adapters.matching(model, pattern)}
        in_order = (each for each in parameter.in_order(model) if each in chosen)
        call = _call("add_lora", *patterns, rank=rank, alpha=alpha, seed=seed)
        requests = [adapters.Request(tensor, rank, scale) for tensor in in_order]
        contents = adapters.with_adapters(model.contents, requests, seed)
        model.adopt(contents, _learning_after(model, contents), call)


def load_adapter(model: ModelState, folder: files.PathLike) -> None:
    stored = peft_files.read(folder)
    with operating(model):
        old = model.contents
        done = peft_files.grafts_of(old.without_weights)
        steps = stored.grafts[len(done) :] if stored.grafts[: len(done)] == done else stored.grafts
        steps = [] if done[-1:] == stored.grafts[-1:] else steps
        # A new graph takes the tensors over, so stand-ins find out first whether the adapter fits.
        stand_in = Contents(old.without_weights, list(map(copy.copy, old.tensors)), old.unread)
        stand_in.observed = old.observed
        _fitted(stand_in, stored, steps)
        contents, fit = _fitted(old, stored, steps)
        present = {each.base.name for each in adapters.found_in(contents)}
        if others := sorted(present.difference(each.base.name for each in fit.adapters)):
            warn(f"The adapters of {listing(others)} are not in the file, and stay.")
        new = [each for each in fit.adapters if each.base.name not in present]
        if new:
            requests = [adapters.Request(each.base, len(each.down), each.scale) for each in new]
            contents = adapters.with_adapters(contents, requests, 0)
        if metadata.read(contents.without_weights, peft_files.LOADED) != fit.note:
            skeleton = modes.copy_of(contents.without_weights)
            metadata.write(skeleton, peft_files.LOADED, fit.note)
            contents = Contents(skeleton, contents.tensors, contents.unread)
        model.head = fit.learning.union(each.name for each in contents.tensors if each.name in model.head)
        if contents is not old:
            learning = _learning_after(model, contents) if new else model.trainable
            model.adopt(contents, learning | fit.learning, _call("load_adapter", str(folder)))
        model.write(fit.values(contents))
        for step in steps:
            _forget_outputs(model, step)
        model.preprocessor.restore(stored.record_over(model.preprocessor))
    model.events.emit("values")


def _fitted(contents: Contents, stored: AdapterFolder, steps: list[dict[str, Any]]) -> tuple[Contents, Fit]:
    """The graph with the heads, units and separate tables that an adapter needs, and what goes where."""
    for step in steps:
        match step:
            case {"classes": int(count), "output": str() | None as output, "pool": bool(pool)} if (
                0 < count <= MOST_CLASSES
            ):
                contents = _commit(new_head(contents, count, output, 0, pool), step)
            case {"mode": str(mode), "normalize": bool(normalize)} if mode in POOLINGS:
                contents = _commit(with_pooling(contents, mode, normalize), step)
            case _:
                raise FileError(f"The adapter in '{stored.home}' describes its head as {step!r:.80}.")
    if stored.units:
        graph = contents.without_weights.graph
        ports = [{port.name for port in side} for side in (graph.input, graph.output)]
        if len(stored.units) != 2 or not all(map(set.issuperset, ports, stored.units)):
            raise FileError(f"The adapter in '{stored.home}' scales inputs or outputs that this model lacks.")
        contents = scaling.rescaled(contents, *stored.units)
    contents = peft_fitting.untied_for(contents, stored)
    return contents, Fit(contents, stored)


def _learning_after(model: ModelState, adapted: Contents) -> frozenset[str]:
    """With new adapters, only they learn, and the head and the earlier adapters if they did."""
    thin = adapters.thin(adapted)
    return model.trainable & (model.head | thin) | (thin - adapters.thin(model.contents))


def _warn_of_lost_adapters(before: list[adapters.Adapter], after: list[adapters.Adapter]) -> None:
    kept = {each.down for each in after}
    if lost := [each.base.name for each in before if each.down not in kept]:
        rest = "" if after else " No adapter is left, and only the new head learns."
        warn(f"The adapter of {listing(lost)} went with the old head.{rest}")


@contextlib.contextmanager
def operating(model: ModelState) -> Iterator[None]:
    """Holds a model still while its graph changes, and announces the change."""
    if any(run.active for run in model.runs):
        raise UsageError("The graph cannot change during a run. Stop the session first.")
    with model.toggling, model.lock, Uninterrupted():
        yield
    model.events.emit("graph")
    model.events.emit("trainable")


def _call(name: str, *arguments: object, **options: object) -> str:
    given = [*map(repr, arguments), *(f"{key}={value!r}" for key, value in options.items() if value)]
    return f"{name}({', '.join(given)})"
