"""Changes a model's graph in place: all of it, or nothing."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ortlab.errors import UsageError, whole_number
from ortlab.finetuning import adapters
from ortlab.finetuning.new_head import Graft
from ortlab.locking import Uninterrupted

if TYPE_CHECKING:
    from ortlab.model.model import Model

MOST_CLASSES, MOST_RANK = 1_000_000, 4096


def replace_head(model: "Model", classes: int, output: str | None, seed: int) -> None:
    classes, seed = whole_number("classes", classes, most=MOST_CLASSES), whole_number("seed", seed, least=0)
    with _operating(model):
        graft = Graft(model.core.contents, classes, output, seed)
        graft.commit()
        model.core.head = frozenset(tensor.name for tensor in graft.added)
        model.core.adopt(
            graft.contents,
            model.core.trainable | model.core.head,
            _call("replace_head", classes, output=output, seed=seed),
        )


def add_lora(model: "Model", patterns: tuple[str, ...], rank: int, seed: int) -> None:
    rank, seed = whole_number("rank", rank, most=MOST_RANK), whole_number("seed", seed, least=0)
    with _operating(model):
        matched = (
            each
            for pattern in patterns or ["*"]
            for each in model.core.able(adapters.matching(model, pattern))
        )
        chosen = set(matched)
        contents = adapters.with_adapters(
            model.core.contents, [t for t in model.core.contents.tensors if t in chosen], rank, seed
        )
        added = {tensor.name for tensor in contents.tensors if tensor.name not in model.parameters}
        staying = model.core.trainable & (model.core.head | adapters.thin(contents))
        model.core.adopt(contents, added | staying, _call("add_lora", *patterns, rank=rank, seed=seed))


@contextlib.contextmanager
def _operating(model: "Model") -> Iterator[None]:
    if any(run.active for run in model.core.runs):
        raise UsageError("The graph cannot change during a run. Stop the session first.")
    with model.core.toggling, model.core.lock, Uninterrupted():
        yield
    model.core.events.emit("graph")
    model.core.events.emit("trainable")


def _call(name: str, *arguments: object, **options: object) -> str:
    given = [*map(repr, arguments), *(f"{key}={value!r}" for key, value in options.items() if value)]
    return f"{name}({', '.join(given)})"
