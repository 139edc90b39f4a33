"""Optimizers, with torch's argument names and defaults."""

from ortlab.step.optimizers.base import Optimizer
from ortlab.step.optimizers.foreign import Block, Torch
from ortlab.step.optimizers.rules import SGD, Adagrad, Adam, AdamW, Lion, Muon, RMSprop

__all__ = ["SGD", "Adagrad", "Adam", "AdamW", "Block", "Lion", "Muon", "Optimizer", "RMSprop", "Torch"]
