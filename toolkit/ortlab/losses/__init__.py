"""Losses. Each is a mean, as torch's are by default."""

from ortlab.losses.classification import BCE, CrossEntropy
from ortlab.losses.graphs import Block, InGraph
from ortlab.losses.language import CausalLM
from ortlab.losses.penalty import Penalty
from ortlab.losses.regression import L1, MSE, Huber
from ortlab.losses.torch_loss import Torch

__all__ = ["BCE", "L1", "MSE", "Block", "CausalLM", "CrossEntropy", "Huber", "InGraph", "Penalty", "Torch"]
