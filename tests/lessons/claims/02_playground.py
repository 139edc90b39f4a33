"""What lesson 2 claims. notebooks/conftest.py calls these with its variables."""


def only_the_line_on_the_circle_fails(accuracy):
    blobs, line, bend, spiral = accuracy.values()
    assert line < 0.75 and min(blobs, bend, spiral) > 0.95


def try_1(playground):
    assert max(playground.scores.values()) < 0.75


def try_2(by_width):
    assert max(by_width[1], by_width[2]) < 0.95 < by_width[3]


def try_3(playground):
    assert playground.scores["held-out"] > 0.95
