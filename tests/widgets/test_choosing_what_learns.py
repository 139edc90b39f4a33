"""The table and the graph without a page: undoing, finding a layer, and scikit-learn's probabilities."""

import numpy as np
from skl2onnx import to_onnx
from sklearn.linear_model import LogisticRegression

import ortlab
from ortlab.widgets import GraphView, ParameterTable
from support import graph, normal


def test_a_freezing_made_by_hand_comes_back_after_a_preset():
    model = ortlab.toys.mlp([2, 4, 4, 2])
    table, everything = ParameterTable(model), model.trainable
    by_hand = model.freeze("hidden2.weight").trainable
    table._on_preset("head", 1)
    for expected in (by_hand, everything, everything):
        table._on_undo()
        assert model.trainable == expected
    assert not table._can_undo


def test_choices_for_an_earlier_graph_are_forgotten():
    model = ortlab.toys.mlp([2, 4, 2])
    table = ParameterTable(model)
    model.freeze("head.*").add_lora("hidden1.weight", rank=1)
    table._on_undo()
    assert model.trainable == ["hidden1.lora_A", "hidden1.lora_B"]


def test_a_number_in_a_search_means_the_layer_and_not_a_counter():
    text = "".join(f"m{n} = MatMul(v{n}, w{n})  a{n} = Tanh(m{n})  v{n + 1} = Tanh(a{n})  " for n in range(3))
    source = graph(
        f"g (float[n, 4] v0) => (float[n, 4] v3) {{{text}}}",
        **{f"w{n}": normal(4, 4, seed=n) for n in range(3)},
    )
    nodes = source.graph.node
    for at, node in enumerate(nodes):
        node.name = f"/layer.{at // 3}/query/{['MatMul', 'Tanh', 'Tanh_1'][at % 3]}"
        if at + 1 < len(nodes):
            node.output[0] = nodes[at + 1].input[0] = f"{node.name}_output_0"
    view = GraphView(ortlab.load(source))
    for layer in range(3):
        found = view.search(f"layer {layer} query")
        assert found and all(f"layer.{layer}" in name for name in found)


def test_the_probabilities_behind_a_zip_map_show():
    x, y = ortlab.toys.points("blobs", 40)
    fitted = LogisticRegression().fit(x, np.array(["no", "yes"])[y])
    view = GraphView(ortlab.load(to_onnx(fitted, x[:1])), inputs=x[:3])
    np.testing.assert_allclose(view.values("output_probability"), fitted.predict_proba(x[:3]), atol=1e-5)
    details = view.select_tensor("output_probability")._details
    assert "float32" in details["type"] and "'no', 'yes'" in details["reason"]
