from ortlab.training.sources import StreamSource as Ready

__all__ = ["Ready"]
