"""What lesson 15 claims. notebooks/conftest.py calls these with its variables."""


def the_thick_pen_costs_and_the_device_wins_it_back(thin_before, before, after):
    assert before < thin_before - 0.1 and after > 0.9


def only_the_head_has_learned(shipped, session):
    moved = [
        name
        for name, each in session.model.parameters.items()
        if (each.value != shipped.parameters[name].value).any()
    ]
    assert moved == ["head.weight", "head.bias"]


def try_1(thin_before, thin_after):
    assert 0.01 < thin_before - thin_after < 0.1


def try_2(after, with_all):
    assert abs(after - with_all) < 0.05
