"""Optimizers, with torch's argument names and defaults."""

from ortlab.optim.base import Optimizer
from ortlab.optim.foreign import Block, Torch
from ortlab.optim.rules import SGD, Adagrad, Adam, AdamW, Lion, Muon, RMSprop

__all__ = ["SGD", "Adagrad", "Adam", "AdamW", "Block", "Lion", "Muon", "Optimizer", "RMSprop", "Torch"]
