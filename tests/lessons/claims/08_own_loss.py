"""What lesson 8 claims. notebooks/conftest.py calls these with its variables."""


def the_loss_decides_how_often_you_are_late(minutes, usual, careful):
    assert 0.4 < (minutes > usual).mean() < 0.6 and 0.06 < (minutes > careful).mean() < 0.14


def try_1(late, waiting, minutes, careful):
    assert late < 0.03 and waiting > (careful - minutes).mean()


def try_2(even, built_in):
    assert abs(even - built_in).max() < 0.01
