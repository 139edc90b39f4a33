"""What lesson 16 claims. notebooks/conftest.py calls these with its variables."""


def it_learns_and_relies_on_both_halves(whole, half):
    assert whole > 0.9 and half < whole - 0.1


def try_1(from_the_top, whole, half):
    assert max(half, 0.75) < from_the_top < whole


def try_2(accuracy_of, original, twin, whole):
    assert abs(accuracy_of(original) - whole) < 0.01 and accuracy_of(twin) < 0.25
