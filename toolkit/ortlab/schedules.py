"""Learning-rate schedules. Any function of the update count serves as one too."""

from ortlab.step.schedules import Cosine, Linear, OneCycle, Step, Warmup

__all__ = ["Cosine", "Linear", "OneCycle", "Step", "Warmup"]
