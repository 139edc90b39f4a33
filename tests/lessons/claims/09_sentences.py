"""What lesson 9 claims. notebooks/conftest.py calls these with its variables."""


def few_weights_learn_the_task(summary, accuracy):
    assert round(summary.parameters / summary.trainable, -1) == 70 and accuracy > 0.8


def the_quantized_model_is_as_good_and_a_quarter_of_the_size(comparison):
    whole, small = comparison.values()
    assert abs(whole["accuracy"] - small["accuracy"]) < 0.08 and 0.23 < small["bytes"] / whole["bytes"] < 0.28


def the_saved_folder_places_new_sentences(answers):
    assert [each[0]["label"] for each in answers] == ["linalg", "signal", "stats"]


def try_1(from_rough, accuracy):
    assert abs(from_rough - accuracy) < 0.1


def try_2(size):
    assert size < 3
