"""Losses. Each is a mean, as torch's are by default."""

from ortlab.step.losses.classification import BCE, CrossEntropy
from ortlab.step.losses.graphs import Block, InGraph
from ortlab.step.losses.language import CausalLM
from ortlab.step.losses.penalty import Penalty
from ortlab.step.losses.regression import L1, MSE, Huber
from ortlab.step.losses.torch_loss import Torch

__all__ = ["BCE", "L1", "MSE", "Block", "CausalLM", "CrossEntropy", "Huber", "InGraph", "Penalty", "Torch"]
