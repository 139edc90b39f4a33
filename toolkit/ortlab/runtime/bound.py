from ortlab.runtime.executable import Executable as BoundGraph
from ortlab.runtime.executable import Seed

__all__ = ["BoundGraph", "Seed"]
BoundGraph.run_unowned = lambda self, feeds, seed=(0, 0): self.call(feeds, seed=seed)  # type: ignore
