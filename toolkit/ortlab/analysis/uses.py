from ortlab.graph.index import GraphIndex as Uses
from ortlab.graph.index import Use

__all__ = ["Use", "Uses"]
