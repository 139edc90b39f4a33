"""Tables: their files, the kinds of their columns, and their way into a graph."""

from ortlab.data.table.preparation import TablePreparation
from ortlab.data.table.sources import open_table
from ortlab.data.table.table import Table

__all__ = ["Table", "TablePreparation", "open_table"]
