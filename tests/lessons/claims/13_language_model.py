"""What lesson 13 claims. notebooks/conftest.py calls these with its variables."""

import numpy as np


def the_loss_falls_to_less_than_half(history):
    assert len(history.loss) == 24 and np.mean(history.loss[-4:]) < history.loss[0] / 2


def it_learns_the_style_on_new_prompts(before, after, prompts, lines):
    assert not any(line.startswith(tuple(prompts)) for line in lines)
    assert not any("matey" in text for text in before) and all(text.endswith("matey. Arr!") for text in after)


def try_1(drawn):
    assert len(set(drawn)) > 1 and sum("matey" in text or "Arr" in text for text in drawn) >= 3


def try_2(again, after):
    assert again == after[0]


def the_saved_folder_writes_the_same(shipped, after):
    assert shipped == after[0]
