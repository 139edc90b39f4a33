"""Inference on any ONNX model, without needless copies."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np

from ortlab.api.model import Model
from ortlab.base.errors import DataError, ModelError, UsageError, listing
from ortlab.base.resource_errors import guarded
from ortlab.base.typing import Inputs, ModelSource, Outputs
from ortlab.data.feeds import Signature
from ortlab.data.schema import Schema
from ortlab.graph import reading
from ortlab.graph.signature import FLOATS
from ortlab.inference.joining import in_batches
from ortlab.inference.served import CARRIED, Served, serve_file, serve_model
from ortlab.model.contents import Contents
from ortlab.runtime import api
from ortlab.runtime.devices import Device


@guarded
class Predictor:
    """Runs any ONNX model for inference, without needless copies. Call it like a function.

    It is safe to call from several threads.

    Args:
        model: A path, bytes or a `ModelProto`. Or a `Model`, whose training the predictor then follows;
            that is slower, since the runtime cannot rearrange the weights.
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
        self._settings = (
            bool(io_binding),
            device,
            api.thread_count(threads),
        )
        self._model, self._revision = model if isinstance(model, Model) else None, -1
        if not isinstance(model, Model):
            try:
                self._use(serve_file(model, self._settings))
            except ModelError:  # It may run once converted to opset 21. If not, the error recurs.
                self._model = Model(Contents.of(reading.read(model)), ())
        self._refresh()

    def __call__(
        self, inputs: Inputs | None = None, /, *, out: Outputs | None = None, **named: Inputs
    ) -> Outputs:
        """Run the model on one batch.

        Args:
            inputs: An array, a DataFrame, a tuple in the graph's order, a dict by input name, or a
                tokenizer's output.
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
        if self._model is None:
            return self._predict(inputs, out)
        with self._model.core.lock:
            self._refresh()
            return self._predict(inputs, out)

    def __reduce__(self) -> NoReturn:
        raise UsageError(
            "A Predictor holds a runtime session and cannot be pickled or copied. Pickle or save its model, "
            "and make a new Predictor from that."
        )

    def _predict(self, inputs: Any, out: Any) -> Any:
        if out is not None or (feeds := self._as_they_are(inputs)) is None:
            return self._convert_and_predict(inputs, out)
        server = self._served.server
        results = server.run(feeds)
        return results[0] if len(results) == 1 else dict(zip(server.outputs, results, strict=True))

    def _as_they_are(self, inputs: Any) -> dict[str, Any] | None:
        """The inputs as feeds, if they need no conversion. The runtime then checks their shapes."""
        if type(inputs) is np.ndarray:
            inputs = {self._first: inputs}
        if self._types is None or type(inputs) is not dict or len(inputs) != len(self._types):
            return None
        for name, (dtype, rank, axis) in self._types.items():
            given = inputs.get(name)
            if (
                type(given) is not np.ndarray
                or given.dtype != dtype
                or given.ndim != rank
                or not given.flags.carray
                or (axis is not None and given.shape[axis] != self._served.only_batch)
            ):
                return None
        return inputs

    def _takes_buffers(self) -> bool:
        """Whether a call's results can serve as the next call's `out`."""
        return self._served.server.binds and not self._output_types

    def _convert_and_predict(self, inputs: Any, out: Any) -> Any:
        served, signature, torch = self._served, self._signature, sys.modules.get("torch")
        given = dict(signature.by_name(self._from_tokenizer(inputs)))
        tensors = [each for each in given.values() if torch and isinstance(each, torch.Tensor)]
        on_gpu = {
            name: each.detach().contiguous()
            for name, each in given.items()
            if served.server.binds and getattr(each, "is_cuda", False)
        }
        feeds = {
            name: on_gpu[name] if name in on_gpu else signature.clean_one(name, each, any_length=True)
            for name, each in given.items()
        }
        buffers = None if out is None else self._buffers(out, feeds)
        if served.only_batch is None or signature.rows(feeds) == served.only_batch:
            results = self._run(feeds, buffers)
        elif buffers is None:
            served.runnable.require_axes()
            results = in_batches(self._run, signature, feeds, served.runnable.output_axes)
        else:
            raise DataError(f"With buffers, this graph takes batches of {served.only_batch} only.")
        for name, result in results.items():
            if buffers and name in buffers:
                results[name] = out[name] if isinstance(out, Mapping) else out
            elif isinstance(result, np.ndarray):
                result = result.astype(self._output_types.get(name, result.dtype), copy=False)
                results[name] = _as_torch(result) if tensors else result
            elif tensors and isinstance(result, list):
                results[name] = [_as_torch(item) if isinstance(item, np.ndarray) else item for item in result]
        return next(iter(results.values())) if len(results) == 1 else results

    def _run(self, feeds: dict[str, Any], buffers: dict[str, Any] | None = None) -> dict[str, Any]:
        server = self._served.server
        results = dict(zip(server.outputs, server.run(self._served.weights | feeds, buffers), strict=True))
        # An output that is an input or a weight comes back as a view of it.
        return results | {
            name: np.copy(results[name]) for name in self._passed if not buffers or name not in buffers
        }

    def _from_tokenizer(self, inputs: Any) -> Any:
        ports = self._signature.ports
        if not isinstance(inputs, Mapping) or "input_ids" not in inputs or "input_ids" not in ports:
            return inputs
        one_text = np.ndim(inputs["input_ids"][:1]) == 1 and len(ports["input_ids"].shape or ()) == 2
        return (
            {name: [each] for name, each in inputs.items()}
            if one_text and isinstance(inputs["input_ids"], list)
            else inputs
        )

    def _buffers(self, out: Any, feeds: dict[str, Any]) -> dict[str, Any]:
        names, buffers = self._served.server.outputs, dict[str, Any]()
        given = out if isinstance(out, Mapping) else dict.fromkeys(names[:1], out)
        if not given.keys() <= set(names) or (len(names) > 1 and given is not out):
            raise UsageError(f"out must be a dict of buffers for some of the outputs {listing(names)}.")
        for name, buffer in given.items():
            if getattr(buffer, "is_cuda", False) and self._served.server.binds and buffer.is_contiguous():
                buffers[name] = buffer
                continue
            array = (
                buffer.detach().numpy()
                if getattr(buffer, "is_cpu", False) and self._served.output_types.get(name)
                else buffer
            )
            if (
                not isinstance(array, np.ndarray)
                or array.dtype != self._served.output_types.get(name)
                or not array.flags.carray
            ):
                raise DataError(
                    f"The buffer for '{name}' must be a writable, contiguous array of "
                    f"{self._served.output_types.get(name)}."
                )
            if any(
                isinstance(other, np.ndarray) and np.may_share_memory(array, other)
                for other in (*feeds.values(), *buffers.values())
            ):
                raise DataError(f"The buffer for '{name}' overlaps an input or another buffer.")
            buffers[name] = array
        return buffers

    def _refresh(self) -> None:
        if self._model is not None and self._revision != self._model.core.revision:
            self._use(serve_model(self._model.core, self._settings))
            self._revision = self._model.core.revision

    def _use(self, served: Served) -> None:
        self._served, runnable = served, served.runnable
        schema = Schema.of(runnable.skeleton) if self._model is None else self._model.core.schema
        self._signature = Signature(served.inputs, served.only_batch, False, runnable.input_axes, schema)
        self._output_types = {
            p.name: p.numpy_type
            for p in served.declared
            if p.dtype in FLOATS | CARRIED and p.numpy_type != served.output_types.get(p.name)
        }
        self._passed = [
            name for name in served.server.outputs if name in served.weights or name in self._signature.ports
        ]
        self._first = next(iter(self._signature.ports), "")
        simple = not (served.weights or self._passed or self._output_types) and all(
            p.dtype and p.shape is not None and p.numpy_type.kind != "O" for p in served.inputs
        )
        fixed = self._signature.axes if served.only_batch else {}
        self._types = (
            {p.name: (p.numpy_type, len(p.shape or ()), fixed.get(p.name)) for p in served.inputs}
            if simple
            else None
        )


def _as_torch(array: Any) -> Any:
    torch = sys.modules["torch"]
    if array.dtype.kind == "O":
        return array
    if array.dtype.kind in "biuf" and array.dtype.isbuiltin == 1:
        return torch.from_numpy(array)
    return torch.from_numpy(array.astype(np.float32)).to(getattr(torch, array.dtype.name))
