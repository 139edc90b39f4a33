"""Op libraries and Python ops. What is registered here holds for every model in the process."""

from ortlab.model.custom_ops import define, define_gradient, register, registered, remove

__all__ = ["define", "define_gradient", "register", "registered", "remove"]
