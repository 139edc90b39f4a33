"""The former name, until every user has moved."""

from ortlab.training.trainer import Trainer

Engine = Trainer
