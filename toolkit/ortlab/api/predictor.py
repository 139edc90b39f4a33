"""Inference on any ONNX model, without needless copies."""

from __future__ import annotations

import contextlib
import os
from typing import NoReturn

from ortlab.api.model import Model
from ortlab.base.errors import ModelError, UsageError, whole_number
from ortlab.base.resource_errors import guarded
from ortlab.base.typing import Inputs, ModelSource, Outputs
from ortlab.data.preprocessor import Preprocessor
from ortlab.graph import reading
from ortlab.inference import classification
from ortlab.inference.calling import Caller
from ortlab.inference.served import serve_file, serve_model
from ortlab.model.contents import Contents
from ortlab.model.state import ModelState
from ortlab.pretrained import publisher
from ortlab.runtime import api
from ortlab.runtime.devices import Device


@guarded
class Predictor:
    """Runs any ONNX model for inference, without needless copies. Call it like a function.

    It is safe to call from several threads.

    Args:
        model: What `ortlab.load` takes: a file, a folder or `"hf://org/name"`. Or a `Model`, whose training
            the predictor then follows; that is slower, since the runtime cannot rearrange the weights.
        io_binding: Whether the runtime reads inputs and writes outputs in place. The results are the same.
        device: Where it runs: "cpu", "webgpu", "cuda" or "cuda:N".
        threads: How many threads one call uses. By default the runtime chooses.

    Example:
        >>> ortlab.toys.mlp([2, 4, 3]).save("mlp.onnx")
        >>> ortlab.Predictor("mlp.onnx")([[0.5, 1.0]]).shape
        (1, 3)
    """

    def __init__(
        self,
        model: Model | ModelSource,
        io_binding: bool = True,
        device: str = "cpu",
        *,
        threads: int | None = None,
    ) -> None:
        Device.named(device)
        self._settings = bool(io_binding), device, api.thread_count(threads)
        self._state: ModelState | None = model.core if isinstance(model, Model) else None
        self._caller: Caller | None = None
        self._scores: tuple[Caller, classification.Scores] | None = None
        if not isinstance(model, Model):
            self._open(model)
        if self._state is not None:
            with self._state.lock:
                self._current()

    def __call__(
        self, inputs: Inputs | None = None, /, *, out: Outputs | None = None, **named: Inputs
    ) -> Outputs:
        """Run the model on one batch.

        Args:
            inputs: An array, a DataFrame, a tuple in the graph's order, a dict by input name, or a
                tokenizer's output. Or texts or pictures, if the model's `preprocessor` prepares those.
            out: An array to write the output into, or a dict of them by output name.
            named: The inputs as keywords, in place of `inputs`.

        Returns:
            One array, or a dict for several outputs. They are torch tensors if any input is one.

        Example:
            >>> predictor = ortlab.Predictor(ortlab.toys.mlp([2, 4, 3]))
            >>> scores = predictor(x=[[0.5, 1.0]])
            >>> predictor([[1.0, 2.0]], out=scores) is scores
            True
        """
        if named:
            if inputs is not None:
                raise UsageError("Pass the inputs as one argument or as keywords, not both.")
            inputs = named
        if self._state is None:
            return self._current()(inputs, out)
        with self._state.lock:
            return self._current()(inputs, out)

    def classify(self, raw: Inputs, top: int | None = 1) -> list[list[dict[str, str | float]]]:
        """Name the likeliest classes of each text, picture or row. Any number run, a batch at a time.

        Args:
            raw: Texts, pairs of texts, pictures, paths of pictures or a table's rows, as `model.preprocessor`
                says. Or arrays, as for a call.
            top: How many classes to give for each sample, or None for all.

        Returns:
            For each sample a list of `{"label", "score"}`, the best first. The scores are probabilities, and
            independent ones if a sample can have several labels. A model that tags words gives the entries
            of one word after another, each with its `word` too.

        Example:
            >>> model = ortlab.toys.mlp([2, 2]).replace_head(["left", "right"])
            >>> model.parameters["head.weight"].value = [[0, 0], [0, 0]]
            >>> model.parameters["head.bias"].value = [0, 200]
            >>> ortlab.Predictor(model).classify([[0.5, 1.0]])
            [[{'label': 'right', 'score': 1.0}]]
        """
        top = None if top is None else whole_number("top", top)
        with self._state.lock if self._state else contextlib.nullcontext():
            caller = self._current()
            if self._scores is None or self._scores[0] is not caller:
                contents = self._state.contents if self._state else self._outline.contents()
                self._scores = caller, classification.Scores.of(contents, caller.encoder.preprocessor)
            return classification.classify(caller, self._scores[1], raw, top)

    def __reduce__(self) -> NoReturn:
        raise UsageError(
            "A Predictor holds a runtime session and cannot be pickled or copied. Pickle or save its model, "
            "and make a new Predictor from that."
        )

    def _takes_buffers(self) -> bool:
        return self._current().takes_buffers()

    def _open(self, source: ModelSource) -> None:
        found = publisher.find(source) if isinstance(source, str | os.PathLike) else None
        opened, path = reading.read(found.path if found else source), found.path if found else None
        if found and found.repository:
            publisher.describe(opened.skeleton, found.repository)
        if found and found.pooling and publisher.lacks_pooling(opened.skeleton):
            pooled = publisher.pooled(Contents.of_top_graph(opened), found.pooling)
            opened, path = reading.Opened(pooled.without_floats, {**pooled.as_stored()}, {}), None
        try:
            self._caller = Caller(serve_file(opened, path, self._settings), Preprocessor.of(opened.skeleton))
        except ModelError:  # It may run once converted to opset 21. If not, the error recurs.
            self._state = ModelState(Contents.of(opened), ())
        else:
            self._outline = classification.Outline(opened)

    def _current(self) -> Caller:
        """With a model, the caller holds its lock."""
        state, caller = self._state, self._caller
        if state is not None and (caller is None or caller.revision != state.revision):
            caller = Caller(serve_model(state, self._settings), state.preprocessor, state.revision)
            self._caller = caller
        assert caller is not None
        return caller
