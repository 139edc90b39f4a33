"""Whether data fits a model and its loss, and what head and loss would make it fit."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ortlab.api.session import Session
from ortlab.base.arrays import as_array
from ortlab.base.errors import DataError, Error
from ortlab.data.image.photos import Masks
from ortlab.data.table.targets import class_names, kind_of
from ortlab.data.whole import open_inputs
from ortlab.graph.signature import Array
from ortlab.reading.tables import interface_of
from ortlab.training.sources import Source, as_source

_MOST_CLASSES = 100_000


class Offer(NamedTuple):
    """A head of this width, under this loss, fits the target. `names` are those of its classes."""

    width: int
    loss: str
    names: tuple[str, ...] = ()

    @property
    def classes(self) -> int | list[str]:
        """What `replace_head` takes."""
        return list(self.names) if len(self.names) == self.width else self.width

    @property
    def text(self) -> str:
        if self.loss == "cross_entropy":
            return f"{self.width:,} classes"
        return f"{self.width:,} {'label' if self.loss == 'bce' else 'number'}{'s' * (self.width > 1)}"


def sources_of(session: Session, arguments: Mapping[str, Any]) -> list[Source]:
    """Checks the data as a run would. The model takes the names of its columns and classes."""
    trainer, size = session.core, arguments["batch_size"]
    with session.model.core.preprocessor.kept_if_valid():
        first = as_source(trainer, arguments["data"], size, learn=True)
        given = arguments["validation"]
        return (
            [first]
            if given is None
            else [first, as_source(trainer, given, size, learn=not isinstance(arguments["data"], tuple))]
        )


def batches_in(session: Session, arguments: Mapping[str, Any]) -> int | None:
    """Of one epoch. None for data of unknown length."""
    return as_source(session.core, arguments["data"], arguments["batch_size"], learn=True).count


def targets_of(*sets: Any) -> Array | None:
    """The targets of these data sets in one array, if they are whole arrays."""
    try:
        return np.concatenate([_target_of(each) for each in sets if each is not None])
    except ValueError:
        return None


def wanted_by(*sets: Any) -> Offer | None:
    """What the targets of these data sets ask for, if they are whole arrays."""
    if (target := targets_of(*sets)) is None:
        return None
    stated = getattr(sets[0][1], "categories", getattr(sets[0][1], "columns", ()))
    if target.shape[1:] == (1,):
        target = target[:, 0]
    if target.dtype.kind in "OUS" and target.ndim == 1:
        names = class_names(target.astype(str).astype(object), list(map(str, stated)))
        return Offer(max(len(names), 2), "cross_entropy", tuple(names))
    if target.dtype.kind not in "biuf" or target.ndim > 2 or not target.size or not np.isfinite(target).all():
        return None
    if target.ndim == 2:
        shares = target.min() >= 0 and np.allclose(target.sum(1), 1, atol=1e-2)
        loss = "cross_entropy" if shares else "bce" if np.isin(target, (0, 1)).all() else "mse"
        if loss == "mse":
            return Offer(target.shape[1], loss) if target.dtype.kind == "f" else None
        return Offer(target.shape[1], loss, tuple(map(str, stated)))
    labels = target[target != -100]
    counts = target.dtype.kind != "f" or (not (labels % 1).any() and labels.max(initial=0) < len(labels) / 10)
    if counts and labels.size and 0 <= labels.min() <= labels.max() < _MOST_CLASSES:
        return Offer(max(int(labels.max()) + 1, 2), "cross_entropy")
    return Offer(1, "mse")


def for_new_head(*sets: Any) -> Offer | None:
    """With no head to go by, whole numbers are classes if they count from 0 or 1. Ages and prices do not."""
    offer, target = wanted_by(*sets), targets_of(*sets)
    if offer and target is not None and offer.loss == "cross_entropy" and not offer.names:
        distinct = np.unique(target[target >= 0])
        if kind_of(target) == "numbers" and (distinct[0] > 1 or offer.width > 2 * len(distinct)):
            return Offer(1, "mse")
    return offer


def usual_loss(session: Session, data: Any) -> str | None:
    """For the model as it is."""
    offer, width = wanted_by(data), interface_of(session.model.core).width
    if offer and width == 1 and offer.loss == "cross_entropy":
        return "bce" if offer.width == 2 else "mse" if _target_of(data).dtype.kind == "f" else None
    return offer and offer.loss


def head_for(data: Any, validation: Any, session: Session) -> Offer | None:
    """For data that does not fit. None if the fault lies in the inputs, or in the loss alone."""
    offer = wanted_by(data, validation)
    if offer is None or not all(inputs_fit(session, each) for each in (data, validation) if each is not None):
        return None
    width, named = interface_of(session.model.core).width, bool(session.model.core.preprocessor.classes)
    enough = width is not None and (
        width == offer.width or (offer.loss == "cross_entropy" and width > offer.width)
    )
    return None if (enough and not named) or (width, offer.width) == (1, 2) else offer


def inputs_fit(session: Session, data: Any) -> bool:
    """Whether the inputs are those that the model takes, and as many as the targets."""
    try:
        if session.core.forward.encoder.is_raw(data[0]):
            return True
        inputs = open_inputs(session.core.forward.encoder, data[0])
        inputs.check()
        return inputs.rows == len(_target_of(data))
    except (Error, TypeError, LookupError):
        return False


def in_words(error: Error, offer: Offer | None, session: Session) -> str:
    if offer is None:
        return str(error)
    width = interface_of(session.model.core).width
    if width is None:
        return f"The target has {offer.text}, but the model's output has no score for each."
    if width == offer.width or (width > offer.width and offer.loss == "cross_entropy"):
        return str(error)
    return f"The target has {offer.text}, but the model gives {width:,} for each sample."


def predicts_classes(session: Session) -> bool:
    if (target := session.model.core.preprocessor.target) is not None:
        return target.kind != "numbers"
    return bool(session.model.classes) or loss_name(session.loss) in ("CrossEntropy", "BCE", "Focal")


def loss_name(loss: Any) -> str:
    return " + ".join(type(each).__name__ for each in (loss if isinstance(loss, list) else [loss]))


def _target_of(data: Any) -> Array:
    if not isinstance(data, tuple) or len(data) != 2 or isinstance(data[1], Mapping | tuple | Masks | None):
        raise DataError("The data is no pair of inputs and one target.")
    return as_array(data[1], "The target")
