"""transformers picks each sample's row of the mask by its number. That alone keeps the samples apart."""

import pytest
import torch
from torch import nn

import ortlab
from support import export


class Masked(nn.Module):
    def __init__(self, rows):
        super().__init__()
        self.rows, self.layer = rows, nn.Linear(3, 2)

    def forward(self, x, mask):
        rows, places = torch.arange(mask.shape[0])[:, None, None], torch.arange(mask.shape[1])[None, None]
        return mask[self.rows(rows), places] @ self.layer(x)


ROWS = {"own": lambda rows: rows, "first": lambda rows: rows * 0, "reversed": lambda rows: rows.flip(0)}


@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("rows", ROWS)
def test_samples_stay_apart_only_if_each_picks_its_own_row(rows, dynamo):
    inputs = torch.ones(4, 5, 3), torch.ones(4, 5)
    model = ortlab.load(export(Masked(ROWS[rows]), inputs, dynamo, free=(0, 1)))
    assert model.core.runnable().apart == (rows == "own")
