"""The methods of `Session` that steer a run."""

from __future__ import annotations

from ortlab.base.errors import UsageError, whole_number
from ortlab.base.resource_errors import guarded
from ortlab.training.control import Status
from ortlab.training.core import SessionCore
from ortlab.training.history import History


@guarded
class ControlMethods:
    core: SessionCore

    @property
    def status(self) -> Status:
        """The latest run's state: "running", "paused", "finished", "stopped" or "failed"; or "idle"."""
        return self.core.control.status if self.core.control else "idle"

    def pause(self, *, wait: bool = True) -> None:
        """Hold the run after its current step. With no run, it does nothing.

        Args:
            wait: Whether to return only once the run has paused.

        Example:
            >>> session = ortlab.Session(ortlab.toys.mlp([2, 2]))
            >>> session.start(ortlab.toys.points("blobs"), epochs=100_000)
            >>> session.pause()
            >>> session.status
            'paused'
            >>> session.stop()
        """
        if control := self.core.control:
            control.pause(wait)

    def resume(self) -> None:
        """Let a paused run go on. With no run, it does nothing.

        Example:
            >>> session = ortlab.Session(ortlab.toys.mlp([2, 2]))
            >>> session.start(ortlab.toys.points("blobs"), paused=True)
            >>> session.resume()
            >>> len(session.wait().epochs)
            1
        """
        if control := self.core.control:
            control.resume()

    def advance(self, steps: int = 1, *, wait: bool = True) -> None:
        """Let a paused run take some steps, and then pause again.

        Args:
            steps: How many steps to take.
            wait: Whether to return only once they are taken, and raise any error that they meet.

        Example:
            >>> session = ortlab.Session(ortlab.toys.mlp([2, 2]))
            >>> session.start(ortlab.toys.points("blobs"), paused=True)
            >>> session.advance(3)
            >>> len(session.history.loss)
            3
            >>> session.stop()
        """
        if (control := self.core.control) is None:
            raise UsageError("advance takes steps of a paused run. Begin one with start(..., paused=True).")
        control.advance(whole_number("steps", steps), wait)
        if wait and control.error is not None:
            raise control.error

    def stop(self, *, wait: bool = True) -> None:
        """End the run before its next update. A callback may call it. With no run, it does nothing.

        Args:
            wait: Whether to return only once the run has ended.

        Example:
            >>> session = ortlab.Session(ortlab.toys.mlp([2, 2]))
            >>> session.start(ortlab.toys.points("blobs"), epochs=100_000)
            >>> session.stop()
            >>> session.status
            'stopped'
        """
        if control := self.core.control:
            control.stop(wait)

    def wait(self, timeout: float | None = None) -> History:
        """Block until the background run ends, and raise its error if it failed. An interrupt stops it.

        Args:
            timeout: Return after this many seconds, even if the run goes on.

        Returns:
            `session.history`.

        Example:
            >>> session = ortlab.Session(ortlab.toys.mlp([2, 2]))
            >>> session.start(ortlab.toys.points("blobs"))
            >>> history = session.wait()
            >>> session.status
            'finished'
        """
        if control := self.core.control:
            try:
                control.join(timeout)
            except KeyboardInterrupt:
                control.stop(wait=True)
                raise
            if control.error is not None:
                raise control.error
        return self.core.engine.progress.history
