"""One call of a served graph: its inputs from what the caller has, and its outputs in the caller's types."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from ortlab.base.errors import DataError, UsageError, listing
from ortlab.data.encoder import Encoder
from ortlab.data.preprocessor import Preprocessor
from ortlab.graph.signature import FLOATS
from ortlab.inference.joining import in_batches
from ortlab.inference.served import CARRIED, Served


class Caller:
    """It never changes, so that threads can share it, and an interrupt cannot leave it half renewed.

    `revision` is that of the model which it was made from.
    """

    def __init__(self, served: Served, preprocessor: Preprocessor, revision: int = 0) -> None:
        self.served, self.revision = served, revision
        axes = served.runnable.input_axes
        self.encoder = Encoder(served.inputs, served.only_batch, False, axes, preprocessor)
        self._output_types = {
            p.name: p.numpy_type
            for p in served.declared
            if p.dtype in FLOATS | CARRIED and p.numpy_type != served.output_types.get(p.name)
        }
        self._passed = [
            name for name in served.server.outputs if name in served.weights or name in self.encoder.ports
        ]
        self._is_plain = not (served.weights or self._passed or self._output_types)

    def __call__(self, inputs: Any, out: Any) -> Any:
        if out is not None or (feeds := self._as_they_are(inputs)) is None:
            return self._convert_and_predict(inputs, out)
        server = self.served.server
        results = server.call(feeds)
        return results[0] if len(results) == 1 else dict(zip(server.outputs, results, strict=True))

    def _as_they_are(self, inputs: Any) -> dict[str, Any] | None:
        """The inputs as feeds, if they need no conversion. The runtime then checks their shapes."""
        feeds = self.encoder.as_they_are(inputs) if self._is_plain else None
        if feeds is not None and (size := self.served.only_batch) and self.encoder.rows(feeds) != size:
            return None
        return feeds

    def takes_buffers(self) -> bool:
        """Whether a call's results can serve as the next call's `out`."""
        return self.served.server.binds and not self._output_types

    def _convert_and_predict(self, inputs: Any, out: Any) -> Any:
        served, encoder, torch = self.served, self.encoder, sys.modules.get("torch")
        given = dict(encoder.by_name(self._from_tokenizer(inputs)))
        tensors = [each for each in given.values() if torch and isinstance(each, torch.Tensor)]
        on_gpu = {
            name: each.detach().contiguous()
            for name, each in given.items()
            if served.server.binds and getattr(each, "is_cuda", False)
        }
        feeds = {
            name: on_gpu[name] if name in on_gpu else encoder.clean_one(name, each, any_length=True)
            for name, each in given.items()
        }
        buffers = None if out is None else self._buffers(out, feeds)
        if served.only_batch is None or encoder.rows(feeds) == served.only_batch:
            results = self._run(feeds, buffers)
        elif buffers is None:
            served.runnable.require_axes()
            results = in_batches(self._run, encoder, feeds, served.runnable.output_axes)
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
        server = self.served.server
        results = dict(zip(server.outputs, server.call(self.served.weights | feeds, buffers), strict=True))
        # An output that is an input or a weight comes back as a view of it.
        return results | {
            name: np.copy(results[name]) for name in self._passed if not buffers or name not in buffers
        }

    def _from_tokenizer(self, inputs: Any) -> Any:
        ports = self.encoder.ports
        if isinstance(inputs, str):
            return [inputs]  # A text from a visitor must not be taken for the name of a text file.
        if not isinstance(inputs, Mapping) or "input_ids" not in inputs or "input_ids" not in ports:
            return inputs
        one_text = np.ndim(inputs["input_ids"][:1]) == 1 and len(ports["input_ids"].shape or ()) == 2
        return (
            {name: [each] for name, each in inputs.items()}
            if one_text and isinstance(inputs["input_ids"], list)
            else inputs
        )

    def _buffers(self, out: Any, feeds: dict[str, Any]) -> dict[str, Any]:
        names, buffers = self.served.server.outputs, dict[str, Any]()
        given = out if isinstance(out, Mapping) else dict.fromkeys(names[:1], out)
        if not given.keys() <= set(names) or (len(names) > 1 and given is not out):
            raise UsageError(f"out must be a dict of buffers for some of the outputs {listing(names)}.")
        for name, buffer in given.items():
            if getattr(buffer, "is_cuda", False) and self.served.server.binds and buffer.is_contiguous():
                buffers[name] = buffer
                continue
            array = (
                buffer.detach().numpy()
                if getattr(buffer, "is_cpu", False) and self.served.output_types.get(name)
                else buffer
            )
            if (
                not isinstance(array, np.ndarray)
                or array.dtype != self.served.output_types.get(name)
                or not array.flags.carray
            ):
                raise DataError(
                    f"The buffer for '{name}' must be a writable, contiguous array of "
                    f"{self.served.output_types.get(name)}."
                )
            if any(
                isinstance(other, np.ndarray) and np.may_share_memory(array, other)
                for other in (*feeds.values(), *buffers.values())
            ):
                raise DataError(f"The buffer for '{name}' overlaps an input or another buffer.")
            buffers[name] = array
        return buffers


def _as_torch(array: Any) -> Any:
    torch = sys.modules["torch"]
    if array.dtype.kind == "O":
        return array
    if array.dtype.kind in "biuf" and array.dtype.isbuiltin == 1:
        return torch.from_numpy(array)
    return torch.from_numpy(array.astype(np.float32)).to(getattr(torch, array.dtype.name))
