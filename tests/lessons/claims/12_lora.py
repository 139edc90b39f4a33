"""What lesson 12 claims. notebooks/conftest.py calls these with its variables."""


def few_weights_learn_the_task(summary, accuracy, held_out):
    assert (
        round(summary.parameters / summary.trainable, -2) == 300
        and len(held_out[1]) == 160
        and accuracy > 0.8
    )


def the_quantized_file_is_as_good_and_a_quarter_of_the_size(accuracy, small_accuracy, megabytes):
    assert (
        abs(accuracy - small_accuracy) < 0.08 and 0.23 < megabytes["quantized"] / megabytes["float32"] < 0.28
    )


def the_saved_file_places_new_sentences(answers):
    assert answers == ["linalg", "signal", "stats"]


def try_1(thinnest, accuracy):
    assert abs(thinnest - accuracy) < 0.1


def try_2(size):
    assert round(size, 1) == 0.3
