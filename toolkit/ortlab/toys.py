"""Small data sets, and small networks for them."""

from ortlab.experiments.toys import digits, mlp, points

__all__ = ["digits", "mlp", "points"]
