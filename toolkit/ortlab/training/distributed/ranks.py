"""One run over the ranks of `torch.distributed`. Every rank holds the whole state, and they stay equal.

Ranks meet in `exchange`, and add up or copy arrays only right after one. So a rank that fails, or that makes
another call than the rest, is always met in an exchange, where the others learn why.
"""

import atexit
import base64
import contextlib
import functools
import importlib
import json
import os
import time
import uuid
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ortlab.base import errors
from ortlab.base.errors import Error, InstallationError, UsageError, listing
from ortlab.graph.signature import Array
from ortlab.runtime.threads import cores

_SHORT = 1024  # Bytes. A message up to this size, as a step's are, takes one round.
_FAILED = "failed"
_LAUNCH = "torchrun --standalone --nproc-per-node 2 train.py"


class RankError(Error):
    """Another rank of a distributed run has gone or failed."""


@functools.cache
def join() -> "Ranks":
    try:
        dist = importlib.import_module("torch.distributed")
    except ImportError as error:
        raise InstallationError("distributed=True needs a package: pip install torch") from error
    if not dist.is_initialized():
        if missing := [name for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR") if name not in os.environ]:
            raise UsageError(
                f"distributed=True joins processes that torchrun has started, and {listing(missing)} is not "
                f"set here. Put the code in a script, and run: {_LAUNCH}"
            )
        with _reporting_loss_of_contact():
            store, rank, size = next(dist.rendezvous("env://"))
            fresh = dist.PrefixStore(_name_of_attempt(store, rank, size), store)
            dist.init_process_group("gloo", store=fresh, rank=rank, world_size=size)
        atexit.register(_leave, dist)
    with _reporting_loss_of_contact():
        # A group of our own: the script may use another backend, or send messages itself.
        return Ranks(dist.new_group(backend="gloo"))


def _leave(dist: Any) -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _name_of_attempt(store: Any, rank: int, size: int) -> str:
    """A name that all ranks agree on, and that no earlier attempt had.

    After a restart, torchrun's store still holds the addresses of the ranks that died, and Gloo would dial
    those. The count of restarts will not do, since it differs between machines.
    """
    own = f"ortlab/{uuid.uuid4()}"
    if rank:
        store.set(f"ortlab/rank {rank}", own)
        name: str = store.get(own).decode()
        store.add(f"{name}/joined", 1)
        return name
    deadline = time.monotonic() + store.timeout.total_seconds()
    while store.add(f"{own}/joined", 0) < size - 1:
        if time.monotonic() > deadline:
            raise RuntimeError("Not all ranks have joined.")
        for other in range(1, size):
            store.set(store.get(f"ortlab/rank {other}").decode(), own)
        time.sleep(0.05)
    return own


def threads_per_rank() -> int:
    """The ranks on one machine share its cores."""
    return max(cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1)


def fingerprint(*values: object) -> int:
    return zlib.crc32(repr(values).encode())


class Ranks:
    def __init__(self, group: Any) -> None:
        import torch

        self._torch, self._dist, self._group = torch, torch.distributed, group
        self.rank: int = self._dist.get_rank(group)
        self.size: int = self._dist.get_world_size(group)
        atexit.register(self._close)

    def _close(self) -> None:
        """A thread of Gloo's that lets go of an array while Python exits aborts the process."""
        if self._dist.is_initialized():
            with contextlib.suppress(ValueError):  # The script has replaced the groups.
                self._dist.destroy_process_group(self._group)
        self._group = None

    def exchange(self, doing: str, value: Any = None) -> list[Any]:
        """Every rank's value, of numbers, text, arrays and containers. `doing` completes "rank 1 is ..."."""
        messages = self._all_gather([doing, value])
        for rank, (theirs, content) in enumerate(messages):
            if theirs == _FAILED:
                kind = getattr(errors, content[0], None)
                kind = kind if isinstance(kind, type) and issubclass(kind, Error) else RankError
                raise _known_to_all(kind(f"Rank {rank} failed with {content[0]}: {content[1]}"))
        for rank, (theirs, _) in enumerate(messages):
            if theirs != messages[0][0]:
                raise _known_to_all(
                    UsageError(
                        f"The ranks are out of step: rank 0 is {messages[0][0]}, and rank {rank} is "
                        f"{theirs}. Every rank must make the same calls of fit, step and evaluate."
                    )
                )
        return [content for _, content in messages]

    def require_same(self, values: Sequence[Mapping[str, Any]], way_out: str) -> None:
        """`values` has each rank's, by what to call them."""
        for rank, own in enumerate(values):
            for name, value in own.items():
                if value != values[0][name]:
                    raise _known_to_all(UsageError(f"Rank {rank} and rank 0 differ in {name}. {way_out}"))

    @contextlib.contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """An error in this block is raised on every rank. The block must be followed by an exchange."""
        try:
            yield
        except Exception as error:
            if not _is_known_to_all(error):
                with contextlib.suppress(RankError):  # This rank's own error is the one to see.
                    self._all_gather([_FAILED, [type(error).__name__, str(error)]])
                _known_to_all(error)
            raise

    def add_up(self, array: Array) -> None:
        with _reporting_loss_of_contact():
            self._dist.all_reduce(self._torch.from_numpy(array), group=self._group)

    def copy_from_first(self, array: Array) -> None:
        with _reporting_loss_of_contact():
            self._dist.broadcast(self._torch.from_numpy(array), 0, group=self._group)

    def _all_gather(self, value: Any) -> list[Any]:
        message = json.dumps(_as_json(value)).encode()
        heads = self._gather_bytes(len(message).to_bytes(8, "little") + message[:_SHORT], 8 + _SHORT)
        lengths = [int.from_bytes(head[:8], "little") for head in heads]
        bodies = (
            [head[8:] for head in heads]
            if max(lengths) <= _SHORT
            else self._gather_bytes(message, max(lengths))
        )
        return [json.loads(body[:n], object_hook=_from_json) for body, n in zip(bodies, lengths, strict=True)]

    def _gather_bytes(self, content: bytes, size: int) -> list[bytes]:
        own, everyone = (
            np.frombuffer(bytearray(content.ljust(size)), np.uint8),
            np.empty((self.size, size), np.uint8),
        )
        with _reporting_loss_of_contact():
            self._dist.all_gather(
                list(self._torch.from_numpy(everyone)), self._torch.from_numpy(own), group=self._group
            )
        return [row.tobytes() for row in everyone]


@contextlib.contextmanager
def _reporting_loss_of_contact() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise _known_to_all(
            RankError(
                "Another rank has ended or cannot be reached, so this one stops too. Its weights are those "
                "of the last complete step. torchrun --max-restarts starts all ranks again, and the script "
                "can then go on from its checkpoint."
            )
        ) from error


def _known_to_all(error: Exception) -> Exception:
    vars(error)["known_to_all_ranks"] = True
    return error


def _is_known_to_all(error: BaseException | None) -> bool:
    return error is not None and ("known_to_all_ranks" in vars(error) or _is_known_to_all(error.__cause__))


def _as_json(value: Any) -> Any:
    """Every dict stands for a container that JSON lacks. Nothing that comes from the network is unpickled."""
    if isinstance(value, list):
        return [_as_json(each) for each in value]
    if isinstance(value, tuple):
        return {"tuple": _as_json(list(value))}
    if isinstance(value, Mapping):
        return {"dict": [_as_json(list(pair)) for pair in value.items()]}
    if isinstance(value, np.generic):
        return value.item()
    if not hasattr(value, "__array__"):
        return value
    if (array := np.asarray(value)).dtype == object:
        return _as_json(array.tolist())
    return {"array": [array.dtype.str, list(array.shape), base64.b64encode(array.tobytes()).decode()]}


def _from_json(record: dict[str, Any]) -> Any:
    ((kind, content),) = record.items()
    if kind == "array":
        return np.frombuffer(bytearray(base64.b64decode(content[2])), content[0]).reshape(content[1])
    return tuple(content) if kind == "tuple" else dict(content)
