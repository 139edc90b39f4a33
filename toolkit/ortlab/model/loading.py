"""`ortlab.load`."""

import warnings

from ortlab import gc_pause
from ortlab.errors import listing
from ortlab.graph import reading
from ortlab.model.contents import Contents
from ortlab.model.diagnosis import UNREACHED
from ortlab.model.model import Model


def load(source: reading.Source) -> "Model":
    """Open an ONNX model from a path, from bytes or from a `ModelProto`, which is left as it is.

    Every weight that a gradient can reach starts out trainable.
    """
    with gc_pause.paused():
        model = Model(Contents.of(reading.read(source)))
    warn_of_blockers(model)
    return model


def warn_of_blockers(model: "Model") -> None:
    diagnosis = model.diagnose()
    if blocked := [name for name, reason in diagnosis.stuck.items() if reason != UNREACHED]:
        cause = str(diagnosis.blockers[0]) if diagnosis.blockers else diagnosis.notes[0]
        warnings.warn(
            f"{cause} These weights start frozen: {listing(blocked)}. See model.diagnose().", stacklevel=3
        )
