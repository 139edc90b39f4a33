"""What lesson 12 claims. notebooks/conftest.py calls these with its variables."""


def the_puppies_win_clearly(similarity):
    assert similarity.argmax() == 2 and similarity[2] > sorted(similarity)[-2] + 0.2


def the_search_gets_better(before, after):
    assert before < 0.5 and after > 0.8


def try_1(still):
    assert still.argmax() == 2


def try_2(unrelated):
    assert unrelated.max() < 0.3
