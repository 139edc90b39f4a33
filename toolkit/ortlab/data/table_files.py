"""What the Workbench still reads under its old name."""

from ortlab.data.table import Table

__all__ = ["Table"]
