"""Losses. Each is a mean, as torch's are by default."""

from ortlab.step.losses.classification import BCE, CrossEntropy
from ortlab.step.losses.graphs import Block, InGraph, Torch
from ortlab.step.losses.language import CausalLM
from ortlab.step.losses.regression import L1, MSE, Huber

__all__ = ["BCE", "L1", "MSE", "Block", "CausalLM", "CrossEntropy", "Huber", "InGraph", "Torch"]
