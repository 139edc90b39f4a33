"""Changes a model's graph in place: all of it, or nothing."""

import contextlib
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING

from ortlab.errors import UsageError, whole_number
from ortlab.locking import Uninterrupted
from ortlab.model import adapters
from ortlab.model.contents import Contents
from ortlab.model.new_head import Graft
from ortlab.model.parameter import Parameters

if TYPE_CHECKING:
    from ortlab.model.model import Model

MOST_CLASSES, MOST_RANK = 1_000_000, 4096


def replace_head(model: "Model", classes: int, output: str | None, seed: int) -> None:
    classes, seed = whole_number("classes", classes, most=MOST_CLASSES), whole_number("seed", seed, least=0)
    with _operating(model):
        graft = Graft(model._contents, classes, output, seed)
        graft.commit()
        model._head = frozenset(tensor.name for tensor in graft.added)
        _adopt(
            model,
            graft.contents,
            model._trainable | model._head,
            _call("replace_head", classes, output=output, seed=seed),
        )


def add_lora(model: "Model", patterns: tuple[str, ...], rank: int, seed: int) -> None:
    rank, seed = whole_number("rank", rank, most=MOST_RANK), whole_number("seed", seed, least=0)
    with _operating(model):
        matched = (
            each for pattern in patterns or ["*"] for each in model._able(adapters.matching(model, pattern))
        )
        chosen = {parameter._tensor for parameter in matched}
        contents = adapters.with_adapters(
            model._contents, [t for t in model._contents.tensors if t in chosen], rank, seed
        )
        added = {tensor.name for tensor in contents.tensors if tensor.name not in model.parameters}
        staying = model._trainable & (model._head | adapters.thin(contents))
        _adopt(model, contents, added | staying, _call("add_lora", *patterns, rank=rank, seed=seed))


@contextlib.contextmanager
def _operating(model: "Model") -> Iterator[None]:
    if any(run.active for run in model._runs):
        raise UsageError("The graph cannot change during a run. Stop the session first.")
    with model._toggling, model._lock, Uninterrupted():
        yield
    model._events.emit("graph")
    model._events.emit("trainable")


def _adopt(model: "Model", contents: Contents, trainable: Collection[str], call: str) -> None:
    model._operations.append((call, model._trainable))
    model._contents, model._parameters = contents, Parameters(model, contents.tensors)
    model._diagnosis = model._runnable = model._surveyed = None
    model._revision += 1
    model._trainable = frozenset(model.diagnose().learnable).intersection(trainable)
    model._waiting &= model.parameters.keys()
    model._readings = {}


def _call(name: str, *arguments: object, **options: object) -> str:
    given = [*map(repr, arguments), *(f"{key}={value!r}" for key, value in options.items() if value)]
    return f"{name}({', '.join(given)})"
