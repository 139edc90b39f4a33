"""Changes a model's graph in place: all of it, or nothing."""

import contextlib
import math
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from onnx import ModelProto

from ortlab.base import files
from ortlab.base.errors import ModelError, UsageError, listing, real_number, suggestion, whole_number
from ortlab.base.locking import Uninterrupted
from ortlab.finetuning import adapters, class_names, peft_files
from ortlab.finetuning.graft import Graft, with_pooling
from ortlab.finetuning.new_head import NewHead
from ortlab.graph import modes
from ortlab.graph.signature import Array
from ortlab.model import parameter
from ortlab.model.state import ModelState

MOST_CLASSES, MOST_RANK, MOST_ALPHA = 1_000_000, 4096, 1e6
POOLINGS = ("mean", "first")


def replace_head(
    model: ModelState, classes: int | Iterable[Any], output: str | None, seed: int, pool: bool = True
) -> None:
    names = class_names.checked(classes) if class_names.are_names(classes) else []
    count = whole_number("classes", len(names) or classes, most=MOST_CLASSES)
    seed, pool = whole_number("seed", seed, least=0), _flag("pool", pool)
    with _operating(model):
        before = adapters.found_in(model.contents)
        graft = NewHead(model.contents, count, output, seed, pool)
        class_names.keep_learned_rows(graft, model.preprocessor.classes.get(graft.name, []), names)
        call = _call("replace_head", names or count, output=output, seed=seed)
        _take(model, graft, names, call if pool else f"{call[:-1]}, pool=False)")
    _warn_of_lost_adapters(before, adapters.found_in(model.contents))


def add_pooling(model: ModelState, mode: str, normalize: bool) -> None:
    if mode not in POOLINGS:
        raise UsageError(f"There is no pooling {mode!r}. {suggestion(str(mode), POOLINGS)}")
    normalize = _flag("normalize", normalize)
    with _operating(model):
        graft = with_pooling(model.contents, mode, normalize)
        _take(model, graft, [], f"add_pooling({mode!r}, normalize={normalize})")


def for_saving(model: ModelState) -> tuple[ModelProto, dict[str, Array]]:
    """The graph for inference, with its record, and its tensors. The caller holds the model's lock."""
    skeleton, tensors = adapters.merged(model.contents)
    skeleton = model.preprocessor.write_into(modes.for_inference(skeleton))
    class_names.update_metadata(skeleton, next(iter(model.preprocessor.classes.values()), []))
    return skeleton, tensors


def _take(model: ModelState, graft: Graft, names: list[str], call: str) -> None:
    class_names.clear_metadata(graft.contents.without_weights)
    graft.commit()
    model.head = frozenset(tensor.name for tensor in graft.added)
    model.adopt(graft.contents, model.trainable | model.head, call)
    model.preprocessor.forget_outputs(model.inputs)
    model.preprocessor.classes = {graft.output: names} if names else {}


def _flag(name: str, value: object) -> bool:
    if value not in (True, False):
        raise UsageError(f"{name} must be True or False, not {value!r:.40}.")
    return bool(value)


def add_lora(model: ModelState, patterns: tuple[str, ...], rank: int, alpha: float | None, seed: int) -> None:
    rank, seed = whole_number("rank", rank, most=MOST_RANK), whole_number("seed", seed, least=0)
    scale = 1.0 if alpha is None else real_number("alpha", alpha, below=MOST_ALPHA, positive=True) / rank
    with _operating(model):
        chosen = {each for pattern in patterns or [None] for each in adapters.matching(model, pattern)}
        in_order = (each for each in parameter.in_order(model) if each in chosen)
        call = _call("add_lora", *patterns, rank=rank, alpha=alpha, seed=seed)
        _adapt(model, [adapters.Request(tensor, rank, scale) for tensor in in_order], seed, call)


def load_adapter(model: ModelState, folder: files.PathLike) -> None:
    with _operating(model):
        stored, values = peft_files.read(model, folder)
        present = {each.base.name: each for each in adapters.found_in(model.contents)}
        for each in stored:
            if (own := present.pop(each.base.name, None)) and own.down.size != each.down.size:
                raise ModelError(
                    f"'{each.base.name}' has an adapter of another rank than the file's, {len(each.down)}. "
                    "Load the model again."
                )
        if present:
            warnings.warn(f"The adapters of {listing(present)} are not in the file, and stay.", stacklevel=4)
        adapted = {each.base for each in adapters.found_in(model.contents)}
        requests = [
            adapters.Request(new.base, len(new.down), new.scale) for new in stored if new.base not in adapted
        ]
        if requests:
            _adapt(model, requests, 0, _call("load_adapter", str(folder)))
        present = {each.base.name: each for each in adapters.found_in(model.contents)}
        for base, down, up, scale in stored:
            own = present[base.name]
            if not math.isclose(scale, own.scale, rel_tol=1e-6):
                up = up * (scale / own.scale)
            values |= {own.down: down, own.up: up} if own.outputs_first else {own.down: down.T, own.up: up.T}
        model.write(values)
    model.events.emit("values")


def _adapt(model: ModelState, requests: list[adapters.Request], seed: int, call: str) -> None:
    contents = adapters.with_adapters(model.contents, requests, seed)
    thin = adapters.thin(contents)
    staying = model.trainable & (model.head | thin)
    model.adopt(contents, staying | (thin - adapters.thin(model.contents)), call)


def _warn_of_lost_adapters(before: list[adapters.Adapter], after: list[adapters.Adapter]) -> None:
    kept = {each.down for each in after}
    if lost := [each.base.name for each in before if each.down not in kept]:
        rest = "" if after else " No adapter is left, and only the new head learns."
        warnings.warn(f"The adapter of {listing(lost)} went with the old head.{rest}", stacklevel=5)


@contextlib.contextmanager
def _operating(model: ModelState) -> Iterator[None]:
    if any(run.active for run in model.runs):
        raise UsageError("The graph cannot change during a run. Stop the session first.")
    with model.toggling, model.lock, Uninterrupted():
        yield
    model.events.emit("graph")
    model.events.emit("trainable")


def _call(name: str, *arguments: object, **options: object) -> str:
    given = [*map(repr, arguments), *(f"{key}={value!r}" for key, value in options.items() if value)]
    return f"{name}({', '.join(given)})"
