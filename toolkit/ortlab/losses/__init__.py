"""Losses. Each is a mean, as torch's are by default."""

from ortlab.losses.base import Loss
from ortlab.losses.classification import BCE, CrossEntropy
from ortlab.losses.graphs import Block, InGraph
from ortlab.losses.imbalanced import Dice, Focal
from ortlab.losses.language import CausalLM
from ortlab.losses.pairs import InBatchNegatives
from ortlab.losses.penalty import Penalty
from ortlab.losses.regression import L1, MSE, Huber
from ortlab.losses.torch_loss import Torch

__all__ = [
    "BCE",
    "L1",
    "MSE",
    "Block",
    "CausalLM",
    "CrossEntropy",
    "Dice",
    "Focal",
    "Huber",
    "InBatchNegatives",
    "InGraph",
    "Loss",
    "Penalty",
    "Torch",
]
