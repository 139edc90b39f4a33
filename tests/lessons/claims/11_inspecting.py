"""What lesson 11 claims. notebooks/conftest.py calls these with its variables."""


def half_of_the_weights_are_embeddings(model):
    embeddings = sum(each.size for name, each in model.parameters.items() if name.startswith("embeddings."))
    assert model.summary().parameters // 10**6 == 22 and 0.45 < embeddings / model.summary().parameters < 0.55


def the_two_banks_enter_alike_and_leave_apart(bank_vectors):
    (lent, _, river), last = bank_vectors("embeddings"), bank_vectors("encoder.layer.5")
    assert lent @ river > 0.999 and last[0] @ last[1] > last[0] @ last[2] + 0.05


def every_layer_turns_the_vector(degrees):
    assert len(degrees) == 6 and min(degrees.values()) > 10


def matmul_takes_the_most(milliseconds):
    assert milliseconds.idxmax() == "MatMul"


def try_1(shares):
    assert round(shares["two layers"], 2) == 0.16 and round(shares["biases"], 3) == 0.001


def try_2(alike):
    assert alike["encoder.layer.0"] < 0.99 < alike["embeddings"]
