"""The methods of `Session` that look into training, and change nothing."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ortlab.base.resource_errors import guarded
from ortlab.base.typing import Data, Inputs, Targets
from ortlab.graph.signature import Array
from ortlab.inspection import gradient_check, probes
from ortlab.inspection.gradient_check import GradientReport
from ortlab.inspection.inside import Profile
from ortlab.training.core import SessionCore

if TYPE_CHECKING:
    from ortlab.inspection.health import Health
    from ortlab.inspection.report import Report


@guarded
class InspectionMethods:
    core: SessionCore

    def gradients(self, inputs: Inputs, target: Targets | None = None) -> dict[str, Array]:
        """Compute the gradients that the next step would get from a batch, without updating anything.

        Args:
            inputs: One batch, as for `step`.
            target: Its right answers, as for `step`.

        Returns:
            An array for each trainable weight, by name, in the weight's shape.

        Example:
            >>> session = ortlab.Session(ortlab.toys.mlp([2, 3]))
            >>> session.gradients([[0.0, 1.0]], [2])["head.weight"].shape
            (3, 2)
        """
        return self.core.engine.gradients(self.core.engine.batch(inputs, target))

    def input_gradients(self, inputs: Inputs, target: Targets | None = None) -> dict[str, Array]:
        """Compute how the loss depends on each input value, as for a saliency map.

        Dropout and BatchNorm act as in inference.

        Args:
            inputs: One batch, as for `step`.
            target: Its right answers, as for `step`.

        Returns:
            The loss's gradient for each float input, by name, in the input's shape.

        Example:
            >>> session = ortlab.Session(ortlab.toys.mlp([2, 3]))
            >>> session.input_gradients([[0.0, 1.0]], [2])["x"].shape
            (1, 2)
        """
        return probes.input_gradients(self.core.engine, self.core.engine.batch(inputs, target))

    def profile(self, inputs: Inputs, target: Targets | None = None, *, runs: int = 10) -> Profile:
        """Time each node in the forward and the backward pass, without updating anything.

        Args:
            inputs: One batch, as for `step`.
            target: Its right answers, as for `step`.
            runs: How many runs to take the median of.

        Returns:
            A `Profile`: milliseconds by node, slowest first. It shows as a table.

        Example:
            >>> session = ortlab.Session(ortlab.toys.mlp([2, 8, 2]))
            >>> "/hidden1/Gemm" in session.profile(*ortlab.toys.points("xor"))
            True
        """
        return probes.profile(self.core.engine, self.core.engine.batch(inputs, target), runs)

    def report(self, data: Data, batch_size: int = 32) -> Report:
        """Find what the model predicts for each sample, and where it is wrong.

        Dropout and BatchNorm act as in inference.

        Args:
            data: A pair `(inputs, target)`, a data set or a loader, as for `fit`.
            batch_size: How many samples run at a time.

        Returns:
            A `Report` with `predictions`, `losses`, `confusion` and `worst(n)`. It shows as a picture.

        Example:
            >>> session = ortlab.Session(ortlab.toys.mlp([2, 2]))
            >>> session.report(ortlab.toys.points("blobs")).confusion.shape
            (2, 2)
        """
        from ortlab.inspection.report import report

        return report(self.core.engine, data, batch_size)

    def health(self, inputs: Inputs, target: Targets | None = None) -> Health:
        """Look for dead, saturated and exploding layers on one batch, without updating anything.

        Args:
            inputs: One batch, as for `step`.
            target: Its right answers, as for `step`.

        Returns:
            A `Health` with each layer's activations, gradients and next update, and `problems` in words.

        Example:
            >>> session, (x, y) = ortlab.Session(ortlab.toys.mlp([2, 8, 2])), ortlab.toys.points("xor")
            >>> session.health(x, y).problems
            []
            >>> session.health(1000 * x, y).problems[0].kind  # The inputs are not scaled.
            'saturated'
        """
        from ortlab.inspection.health import examine

        return examine(self.core.engine, self.core.engine.batch(inputs, target))

    def check_gradients(self, inputs: Inputs, target: Targets | None = None) -> GradientReport:
        """Check the gradients: nudge each weight a little, and see whether the loss changes as predicted.

        Args:
            inputs: One batch, as for `step`. Keep it small, since each weight takes several forward passes.
            target: Its right answers, as for `step`.

        Returns:
            A `GradientReport`, whose `ok` is the verdict.

        Example:
            >>> session = ortlab.Session(ortlab.toys.mlp([2, 8, 2]))
            >>> session.check_gradients(*ortlab.toys.points("xor", 8)).ok
            True
        """
        return gradient_check.check(self.core.engine, self.core.engine.batch(inputs, target))
