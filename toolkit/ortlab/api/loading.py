"""`ortlab.load`."""

from __future__ import annotations

import os
from collections.abc import Mapping

from ortlab.analysis import sample_axes
from ortlab.api.model import Model
from ortlab.base import gc_pause
from ortlab.base.errors import listing, warn
from ortlab.base.resource_errors import guarded
from ortlab.base.typing import ModelSource
from ortlab.finetuning.dequantizing import dequantized
from ortlab.graph import reading
from ortlab.model import origin, quantized
from ortlab.model.contents import Contents
from ortlab.model.diagnosis import UNREACHED
from ortlab.pretrained import publisher


@guarded
def load(
    source: ModelSource, batch_axis: int | Mapping[str, int | None] | None = None, dequantize: bool = False
) -> Model:
    """Open an ONNX model. Every weight that a gradient can reach starts out trainable.

    Args:
        source: An ONNX file, as a path, bytes or a `ModelProto`. Or a folder in the layout of the Hugging
            Face Hub, or `"hf://org/name"`, which may go on with the path of one of its graphs. Those bring
            their tokenizer or image settings, class names and pooling. It is never changed.
        batch_axis: The axis that holds the samples. By default it is read from the graph, so give it only if
            that fails. A number applies to every input that has such an axis. In a dict by input name, None
            marks an input that goes to every batch whole; inputs that are left out follow from the others.
        dequantize: Turn a quantized file into a float model, in which every weight can learn.

    Returns:
        A `Model`.

    Example:
        >>> ortlab.toys.mlp([2, 4, 2]).save("mlp.onnx")
        >>> ortlab.load("mlp.onnx").trainable
        ['hidden1.weight', 'hidden1.bias', 'head.weight', 'head.bias']
    """
    found = publisher.find(source) if isinstance(source, str | os.PathLike) else None
    with gc_pause.paused():
        opened = reading.read(found.path if found else source)
        if found and found.repository:
            publisher.describe(opened.skeleton, found.repository)
        if batch_axis is not None:
            sample_axes.declare(opened.skeleton, batch_axis)
        contents = Contents.of(dequantized(opened) if dequantize else opened)
        model = Model(publisher.pooled(contents, found.pooling) if found else contents)
    warn_of_blockers(model)
    if found:
        origin.remember(model.core, found.path, found.source, batch_axis=batch_axis, dequantize=dequantize)
    return model


def warn_of_blockers(model: Model) -> None:
    diagnosis = model.diagnose()
    if blocked := [
        name
        for name, reason in diagnosis.stuck.items()
        if not reason.startswith((UNREACHED, quantized.STORED_AS_INTEGERS))
    ]:
        cause = str(diagnosis.blockers[0]) if diagnosis.blockers else diagnosis.notes[0]
        warn(f"{cause} These weights start frozen: {listing(blocked)}. See model.diagnose().")
