"""What the Workbench still reads under its old names."""

from ortlab.api.model import Model
from ortlab.data.matching import named_target
from ortlab.data.table import Table, targets
from ortlab.graph.signature import Port
from ortlab.training.table_data import interface_of

__all__ = ["input_ports", "named_target", "output_width", "usual_target"]


def input_ports(model: Model) -> list[Port]:
    return interface_of(model.core).inputs


def output_width(model: Model) -> int | None:
    return interface_of(model.core).width


def usual_target(table: Table, model: Model) -> str:
    return targets.usual_target(table, interface_of(model.core))[0]
