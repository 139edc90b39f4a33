"""Rewrites any ONNX graph onto operators whose gradients are tested, and differentiates it.

`tracing` replays a graph into a `Builder`, which applies the rules in `ops` on the way. `backward`
appends the gradient nodes, and `emitting` writes the result as a graph for the runtime.
"""

from ortlab.autodiff import ops as ops  # Importing the rules enters them in the table.
