"""What lesson 10 claims. notebooks/conftest.py calls these with its variables."""


def a_few_photos_are_enough(report, answer):
    assert report.accuracy >= 0.8 and len(answer[0]) == 3 and answer[0][0]["label"] == "grass"


def try_1(verdict):
    assert verdict[0][0]["label"] == "brick"


def try_2(augmented):
    first, second = augmented.history.epochs
    assert second["loss"] < first["loss"]
