"""What lesson 9 claims. notebooks/conftest.py calls these with its variables."""


def it_names_the_flowers(report, species):
    assert report.confusion.sum() == 30 and report.confusion.trace() >= 27 and species == "setosa"


def try_1(sepal_report):
    assert sepal_report.accuracy < 0.9 and sepal_report.recall[sepal_report.classes.index("setosa")] == 1


def try_2(miss):
    assert miss < 0.3
