"""What lesson 7 claims. notebooks/conftest.py calls these with its variables."""


def the_suggestion_is_near_a_hundredth(search):
    assert 0.003 < search.suggestion < 0.03


def what_learns_matters_beyond_luck(result, accuracies):
    means = result.to_frame().groupby(["trainable", "optimizer"]).val_accuracy.mean()
    assert not result.failed and means["all"].min() > 0.9 and means["head"].max() < 0.75
    assert min(accuracies["all"]) > max(accuracies["head"])


def the_table_weighs_the_lead(result):
    assert "spread" in repr(result)


def try_1(faster):
    losses = faster.to_frame().groupby("optimizer").val_loss.mean()
    assert losses["100 times"] > 3 * losses["suggested"]


def try_2(verdict):
    assert verdict["accuracy"] > 0.9
