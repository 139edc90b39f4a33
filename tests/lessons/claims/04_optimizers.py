"""What lesson 4 claims. notebooks/conftest.py calls these with its variables."""


def plain_sgd_is_far_behind_and_the_others_are_close(first_race):
    plain, *others = first_race.values()
    assert plain > 2 * max(others) and max(others) - min(others) < 0.1


def signum_wins_by_a_wide_margin(second_race):
    assert second_race["Signum"] < second_race["SGD"] / 2


def the_first_choice_wins(your_race):
    assert your_race["your choice"] < your_race["SGD"]


def the_form_decides_the_race(race, yours, optim):
    yours.optimizer = optim.SGD(lr=0.03)
    assert len(set(race({"SGD": optim.SGD(lr=0.03), "your choice": yours.optimizer}).values())) == 1


def try_1(rematch):
    assert abs(rematch["SGD, 0.3"] - rematch["momentum, 0.03"]) < 0.1


def try_2(twins):
    assert abs(twins["mine"] - twins["built in"]) < 1e-4
