"""What lesson 6 claims. notebooks/conftest.py calls these with its variables."""


def the_weights_are_counted(model):
    assert model.summary().parameters == 8642


def the_pictures_still_differ_at_the_end(everything, late, early):
    assert [len(each.model.trainable) for each in (everything, late, early)] == [8, 4, 2]


def the_earliest_weight_decides_the_memory(kept):
    assert kept["hidden1.*"] == kept["*"] and 0.3 < kept["head.*"] / kept["*"] < 0.37


def try_1(biases, kept):
    assert biases.trainable == 194 and biases.memory["activations"] > 0.9 * kept["*"]


def try_2(everything, GraphView):
    assert GraphView(everything, training=True).select("backward.hidden2").selection is not None
