import math

import pytest

import ortlab
from ortlab.experiments.results import Sweep, Trial


def sweep_of(**losses):
    """None stands for a seed that failed."""

    def trial(name, seed, loss):
        history = ortlab.History(epochs=[{"loss": 1.0, "val_loss": loss}])
        return Trial(name, "all", seed, history, "It broke." if loss is None else None, 0)

    return Sweep([trial(name, *each) for name, values in losses.items() for each in enumerate(values)])


@pytest.mark.parametrize(
    ("losses", "order", "words"),
    [
        ({"a": [7, 8, 9], "b": [1, 2, 3]}, "b*a", "lead of 6 over a is beyond the seeds' spread of 2."),
        ({"a": [1, 2, 3], "b": [2, 3, 4]}, "a*b", "lead of 1 over b is within the seeds' spread of 2,"),
        ({"a": [1, 2, 3], "b": [0, 9, 18], "c": [5, 5, 5]}, "a*cb", "lead of 7 over b is within"),
        ({"a": [1, 1], "b": [2, 2]}, "a*b", "Two seeds are few"),
        ({"a": [2], "b": [1]}, "b*a", "One seed cannot tell"),
        ({"a": [2, 2], "b": [1, None]}, "b*a", "only 1 of its 2 seeds finished"),
        ({"a": [None, None], "b": [math.nan, 1], "c": [3, 4]}, "c*ab", "No other choice"),
        ({"a": [1, 3], "b": [2, 2]}, "a*b*", "2 choices tie"),
        ({"a": [1, 2]}, "a", ""),
        ({"a": [None], "b": [None]}, "ab", "It broke."),
    ],
)
def test_the_table_ranks_the_choices_and_judges_the_lead(losses, order, words):
    result = sweep_of(**losses)
    rows = repr(result).splitlines()[1 : len(losses) + 1]
    assert "".join(row[0] + "*" * ("(best)" in row) for row in rows) == order
    assert words in repr(result) and result._repr_html_().count("(best)") == order.count("*")


def test_keep_best_names_the_result_to_rank_by():
    choices = {"still": ortlab.optim.SGD(0), "moving": ortlab.optim.SGD(0.5)}
    model, data = ortlab.toys.mlp([2, 2], seed=1), ortlab.toys.points("blobs")
    result = ortlab.sweep(model, data, optimizers=choices, keep_best="loss", mode="max", progress=False)
    assert repr(result).splitlines()[1].startswith("still (best)") and result.best.optimizer == "still"
