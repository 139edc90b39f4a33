"""Optimizers, with torch's argument names and defaults."""

from ortlab.step.optimizers import SGD, Adam, AdamW, Block, RMSprop, Torch

__all__ = ["SGD", "Adam", "AdamW", "Block", "RMSprop", "Torch"]
