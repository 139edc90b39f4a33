"""Whether data fits a model and its loss, and what head and loss would make it fit."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ortlab.api.matching import output_width
from ortlab.api.session import Session
from ortlab.base.arrays import as_array
from ortlab.base.errors import DataError, Error
from ortlab.data.whole import WholeInputs
from ortlab.graph.signature import Array
from ortlab.training.sources import Source, as_source

_MOST_CLASSES = 100_000


class Offer(NamedTuple):
    """A head of this width, under this loss, fits the target."""

    width: int
    loss: str

    @property
    def text(self) -> str:
        if self.loss == "cross_entropy":
            return f"{self.width:,} classes"
        return f"{self.width:,} {'label' if self.loss == 'bce' else 'number'}{'s' * (self.width > 1)}"


def sources_of(session: Session, arguments: Mapping[str, Any]) -> list[Source]:
    """Checks the data as a run would. The model takes the names of its columns and classes."""
    engine, size = session.core.engine, arguments["batch_size"]
    with session.model.core.schema.kept_if_valid():
        first = as_source(engine, arguments["data"], size, learn=True)
        given = arguments["validation"]
        return (
            [first]
            if given is None
            else [first, as_source(engine, given, size, learn=not isinstance(arguments["data"], tuple))]
        )


def wanted_by(*sets: Any) -> Offer | None:
    """What the targets of these data sets ask for, if they are whole arrays."""
    try:
        target = np.concatenate([_target_of(each) for each in sets if each is not None])
    except ValueError:
        return None
    if target.shape[1:] == (1,):
        target = target[:, 0]
    if target.dtype.kind in "OUS" and target.ndim == 1:
        return Offer(max(len(set(target.tolist())), 2), "cross_entropy")
    if target.dtype.kind not in "biuf" or target.ndim > 2 or not target.size or not np.isfinite(target).all():
        return None
    if target.ndim == 2:
        shares = target.min() >= 0 and np.allclose(target.sum(1), 1, atol=1e-2)
        loss = "cross_entropy" if shares else "bce" if np.isin(target, (0, 1)).all() else "mse"
        return None if loss == "mse" and target.dtype.kind != "f" else Offer(target.shape[1], loss)
    labels = target[target != -100]
    counts = target.dtype.kind != "f" or (not (labels % 1).any() and labels.max(initial=0) < len(labels) / 10)
    if counts and labels.size and 0 <= labels.min() <= labels.max() < _MOST_CLASSES:
        return Offer(max(int(labels.max()) + 1, 2), "cross_entropy")
    return Offer(1, "mse")


def usual_loss(session: Session, data: Any) -> str | None:
    """For the model as it is."""
    offer, width = wanted_by(data), output_width(session.model)
    if offer and width == 1 and offer.loss == "cross_entropy":
        return "bce" if offer.width == 2 else "mse" if _target_of(data).dtype.kind == "f" else None
    return offer and offer.loss


def head_for(data: Any, validation: Any, session: Session) -> Offer | None:
    """For data that does not fit. None if the fault lies in the inputs, or in the loss alone."""
    offer = wanted_by(data, validation)
    if offer is None or not all(inputs_fit(session, each) for each in (data, validation) if each is not None):
        return None
    width, named = output_width(session.model), bool(session.model.core.schema.classes)
    enough = width is not None and (
        width == offer.width or (offer.loss == "cross_entropy" and width > offer.width)
    )
    return None if (enough and not named) or (width, offer.width) == (1, 2) else offer


def inputs_fit(session: Session, data: Any) -> bool:
    """Whether the inputs are those that the model takes, and as many as the targets."""
    try:
        inputs = WholeInputs(session.core.engine.forward.signature, data[0], False)
        inputs.check()
        return inputs.rows == len(_target_of(data))
    except (Error, TypeError, LookupError):
        return False


def in_words(error: Error, offer: Offer | None, session: Session) -> str:
    if offer is None:
        return str(error)
    width = output_width(session.model)
    if width is None:
        return f"The target has {offer.text}, but the model's output has no score for each."
    if width == offer.width or (width > offer.width and offer.loss == "cross_entropy"):
        return str(error)
    return f"The target has {offer.text}, but the model gives {width:,} for each sample."


def loss_name(loss: Any) -> str:
    return " + ".join(type(each).__name__ for each in (loss if isinstance(loss, list) else [loss]))


def _target_of(data: Any) -> Array:
    if not isinstance(data, tuple) or len(data) != 2 or isinstance(data[1], Mapping | tuple | None):
        raise DataError("The data is no pair of inputs and one target.")
    return as_array(data[1], "The target")
