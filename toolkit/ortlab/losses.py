"""Losses. Each is a mean, as torch's are by default."""

from ortlab.training.losses.classification import BCE, CrossEntropy
from ortlab.training.losses.graphs import Block, InGraph, Torch
from ortlab.training.losses.regression import L1, MSE, Huber

__all__ = ["BCE", "L1", "MSE", "Block", "CrossEntropy", "Huber", "InGraph", "Torch"]
