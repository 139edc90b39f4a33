"""What lesson 13 claims. notebooks/conftest.py calls these with its variables."""


def the_puppies_win_clearly(similarity):
    assert similarity.argmax() == 2 and similarity[2] > sorted(similarity)[-2] + 0.2


def binding_changes_no_result(same):
    assert same


def try_1(rough, similarity):
    assert rough.argmax() == 2 and abs(rough - similarity).max() < 0.05


def try_2(unrelated):
    assert unrelated.max() < 0.25
