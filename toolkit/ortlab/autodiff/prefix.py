from ortlab.analysis.prefix import Prefix, find

__all__ = ["Prefix", "find"]
