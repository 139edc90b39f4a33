"""Points in the plane, and small networks for them."""

from ortlab.experiments.toys import mlp, points

__all__ = ["mlp", "points"]
