"""Earlier choices of what learns, to go back to."""

from collections import deque

from ortlab.api.model import Model

_REMEMBERED = 100


class TrainableHistory:
    """Follows every change of what learns, whichever view or cell made it."""

    def __init__(self, model: Model) -> None:
        self._model, self._present = model, model.core.trainable
        self._earlier = deque[frozenset[str]](maxlen=_REMEMBERED)

    def __bool__(self) -> bool:
        return bool(self._earlier)

    def note(self, kind: str) -> None:
        """Call with each of the model's events. The choices for another graph mean nothing."""
        trainable = self._model.core.trainable
        if kind == "graph":
            self._earlier.clear()
        elif trainable != self._present:
            self._earlier.append(self._present)
        self._present = trainable

    def undo(self) -> None:
        if self._earlier:
            self._present = self._earlier.pop()
            self._model.train_only(*self._present)
