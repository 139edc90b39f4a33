"""`ortlab.load`."""

from collections.abc import Mapping

from ortlab import gc_pause
from ortlab.analysis import sample_axes
from ortlab.errors import listing, warn
from ortlab.exhaustion import guarded
from ortlab.finetuning.dequantizing import dequantized
from ortlab.graph import reading
from ortlab.model import origin, quantized
from ortlab.model.contents import Contents
from ortlab.model.diagnosis import UNREACHED
from ortlab.model.model import Model


@guarded
def load(
    source: reading.Source, batch_axis: int | Mapping[str, int | None] | None = None, dequantize: bool = False
) -> "Model":
    """Open an ONNX model. Every weight that a gradient can reach starts out trainable.

    Args:
        source: A path, bytes, or a `ModelProto`, which is left as it is.
        batch_axis: The axis that holds the samples, for a file whose signs conflict or mislead. A number
            is for every input that has such an axis. In a dict by input name, None marks an input that
            goes to every batch whole, and inputs that are left out are worked out from the others.
        dequantize: Decode integer weights and stop rounding activations, which gives a float model in
            which everything can learn.

    Example:
        >>> import ortlab, pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     ortlab.toys.mlp([2, 4, 2]).save(path := pathlib.Path(folder, "mlp.onnx"))
        ...     len(ortlab.load(path, batch_axis=0).trainable)
        4
    """
    with gc_pause.paused():
        opened = reading.read(source)
        if batch_axis is not None:
            sample_axes.declare(opened.skeleton, batch_axis)
        model = Model(Contents.of(dequantized(opened) if dequantize else opened))
    warn_of_blockers(model)
    origin.remember(model, source, batch_axis=batch_axis, dequantize=dequantize)
    return model


def warn_of_blockers(model: "Model") -> None:
    diagnosis = model.diagnose()
    if blocked := [
        name
        for name, reason in diagnosis.stuck.items()
        if not reason.startswith((UNREACHED, quantized.STORED_AS_INTEGERS))
    ]:
        cause = str(diagnosis.blockers[0]) if diagnosis.blockers else diagnosis.notes[0]
        warn(f"{cause} These weights start frozen: {listing(blocked)}. See model.diagnose().")
