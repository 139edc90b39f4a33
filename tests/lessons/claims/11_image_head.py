"""What lesson 11 claims. notebooks/conftest.py calls these with its variables."""


def few_weights_learn_to_read(summary, accuracy):
    assert summary.trainable < summary.parameters / 1000 and 0.8 < accuracy < 0.94


def try_1(with_few):
    assert with_few > 0.5


def try_2(outputs):
    assert [shape[1] for shape in outputs.values()] == [10]
