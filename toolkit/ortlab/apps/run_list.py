"""The kept runs of all the models that one Workbench has had: their names, and their room."""

import itertools

from ortlab.apps.run_store import KeptRun, RunStore
from ortlab.base.errors import UnknownNameError, UsageError, suggestion

PRESENT = "this run"


class RunList:
    """`budget` is the bytes for their weights."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self._stores: list[RunStore] = []
        self._forgotten: list[tuple[RunStore, str, KeptRun]] = []
        self._numbers = itertools.count(1)

    def add_store(self, store: RunStore) -> None:
        if store not in self._stores:
            taken = self.runs  # Another Workbench may have named this model's runs.
            store.runs = {
                self.new_name(store) if name in taken else name: run for name, run in store.runs.items()
            }
            self._stores = [*filter(self.has_runs, self._stores), store]

    def has_runs(self, store: RunStore) -> bool:
        return bool(store.runs) or any(store is own for own, _, _ in self._forgotten)

    @property
    def runs(self) -> dict[str, KeptRun]:
        """The oldest first."""
        named = (pair for store in self._stores for pair in store.runs.items())
        return dict(sorted(named, key=lambda pair: pair[1].number))

    def every_run(self) -> list[KeptRun]:
        """Also those that `recall` can bring back."""
        return [*self.runs.values(), *(run for _, _, run in self._forgotten)]

    @property
    def used(self) -> int:
        return sum(run.bytes for run in self.runs.values())

    @property
    def forgotten(self) -> str | None:
        """The run that `recall` would bring back."""
        return self._forgotten[-1][1] if self._forgotten else None

    def store_of(self, name: str) -> RunStore:
        for store in self._stores:
            if name in store.runs:
                return store
        raise UnknownNameError(f"There is no run {name!r}. {suggestion(str(name), self.runs)}")

    def new_name(self, store: RunStore) -> str:
        taken = {*self.runs, *store.runs, *(name for _, name, _ in self._forgotten)}
        return next(name for number in self._numbers if (name := f"run {number}") not in taken)

    def crowded_out(self, needed: int) -> list[str]:
        """The runs that lose their weights when a new one with `needed` bytes is kept: the oldest."""
        if needed > self.budget:
            return [PRESENT]
        names, used = [], self.used
        for name, run in self.runs.items():
            if run.bytes and used + needed > self.budget:
                names.append(name)
                used -= run.bytes
        return names

    def make_room(self, needed: int) -> bool:
        """Whether there is room afterwards."""
        if self.used + needed + sum(run.bytes for _, _, run in self._forgotten) > self.budget:
            self._forgotten = []
        if (names := self.crowded_out(needed)) == [PRESENT]:
            return False
        for name in names:
            self.runs[name].weights = None
        return True

    def rename(self, name: str, new: str) -> None:
        store = self.store_of(name)
        if new != name and new in ("", PRESENT, *self.runs, *(own for _, own, _ in self._forgotten)):
            raise UsageError(f"A run needs a name of its own, not {new!r}.")
        store.runs = {new if key == name else key: run for key, run in store.runs.items()}

    def forget(self, name: str) -> None:
        store = self.store_of(name)
        self._forgotten.append((store, name, store.runs[name]))
        store.runs = {key: run for key, run in store.runs.items() if key != name}

    def recall(self) -> None:
        """Undoes the last `forget`."""
        if self._forgotten:
            store, name, run = self._forgotten.pop()
            store.runs = store.runs | {name: run}
