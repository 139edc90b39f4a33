"""Texts as a model's inputs."""

from ortlab.data.text.preparation import TextPreparation

__all__ = ["TextPreparation"]
