"""What the graph view says and exports, without a browser."""

import base64
import io
import itertools
import os
import shutil
import subprocess
import threading
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.image import imread

import ortlab
from ortlab.drawing import looks
from ortlab.drawing.explorer import MOST_BOXES
from ortlab.drawing.svg import text_width
from ortlab.widgets import GraphView
from support import graph, mlp, mlp_graph, normal, points, run_plain, weights


def texts(svg, kind="name"):
    return [each.text for each in ElementTree.fromstring(svg).iter() if each.get("class") == kind]


def legend(view):
    return " ".join(meaning for _, meaning in view._legend)


def picture(view):
    return imread(io.BytesIO(base64.b64decode(view._details["values"]["picture"].partition(",")[2])))


def layers(count):
    """An encoder in TorchScript's names, whose matrices have lost theirs."""
    steps = "".join(
        f"q{at} = MatMul(v{at}, w{at})  s{at} = Tanh(q{at})  v{at + 1} = Add(s{at}, v{at})  "
        for at in range(count)
    )
    tensors = {f"w{at}": normal(4, 4, seed=at) for at in range(count)}
    source = graph(f"g (float[n, 4] v0) => (float[n, 4] v{count}) {{ {steps} }}", **tensors)
    for at, tensor in enumerate(source.graph.initializer):
        tensor.name = source.graph.node[3 * at].input[1] = f"onnx::MatMul_{820 + at}"
        for node, name in zip(source.graph.node[3 * at :], ["query/MatMul", "Tanh", "Add"], strict=False):
            node.name = f"/encoder/layer.{at}/{name}"
    return ortlab.load(source)


def test_a_cross_leads_to_the_node_where_the_gradient_ends():
    text = """g (float[n, 4] x) => (float[n, 4] y) {
        h = MatMul(x, w)  e = Exp(h)  c = Ceil(e)  y = MatMul(c, u) }"""
    source = graph(text, w=normal(4, 4), u=normal(4, 4, seed=1))
    for node, name in zip(
        source.graph.node, ["/dp/MatMul", "/path/Exp", "/path/Ceil", "/dec/MatMul"], strict=True
    ):
        node.name = name
    view = GraphView(ortlab.load(source)).collapse()
    assert texts(view.svg, "word") == ["gradient ends"]
    assert [each["name"] for each in view.select("dp")._details["causes"]] == ["/path/Ceil"]
    view._on_toggle(view._details["key"])
    assert view.selection.name == "/path/Ceil" and "'w'" in view._details["marks"][0]["text"]


def test_marks_show_on_closed_scopes_and_in_both_graphs():
    view = GraphView(layers(3)).collapse().mark({"/encoder/layer.1/Tanh": "dead: all its outputs are 0"})
    for view.training in (False, True):
        assert texts(view.svg, "word") == ["dead"]
    assert "outputs are 0" in view.select("encoder.layer.1")._details["marks"][0]["text"]
    with pytest.raises(ortlab.UsageError, match="nowhere"):
        view.mark({"nowhere": "dead"})
    assert texts(view.mark({}).svg, "word") == []


def test_the_svg_and_the_png_are_one_picture_outside_a_browser(tmp_path):
    if not shutil.which("rsvg-convert"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("rsvg-convert is not on PATH.")
    view = GraphView(mlp().freeze("?1"), overlay="parameters")
    view.save_svg(tmp_path / "g.svg")
    view.save_png(tmp_path / "g.png")
    subprocess.run(["rsvg-convert", "-z", "2", "-o", "r.png", "g.svg"], cwd=tmp_path, check=True)
    theirs, ours = (imread(tmp_path / name)[..., :3] for name in ("r.png", "g.png"))
    assert theirs.shape == ours.shape and np.abs(theirs - ours).mean() < 0.04
    for pixels in (theirs, ours):
        colours = {
            "#" + bytes(each).hex()
            for each in np.unique(np.uint8(np.rint(pixels * 255)).reshape(-1, 3), axis=0)
        }
        assert {looks.LIGHT[name] for name in ("paper", "ink", "accent", "accent_tint", "purple")} <= colours
        assert np.median(pixels) == 1
    text = (tmp_path / "g.svg").read_text("utf-8")
    assert {"learns", "frozen", "a gradient flows back"} <= set(texts(text, "caption")) and "var(" not in text


def changed(view, trait, action):
    """The refresh comes from a thread of its own."""
    done = threading.Event()
    view.observe(lambda _: done.set(), trait)
    action()
    assert done.wait(60)


def test_the_histogram_and_the_distance_moved_follow_training():
    session, (x, y) = ortlab.Session(mlp().freeze("?2"), optimizer=ortlab.optim.SGD(2.0)), points()
    model, first = session.model, weights(session.model)
    view, moved = GraphView(model).select("w1"), GraphView(model, overlay="moved")
    assert "No session has moved" in legend(moved)
    for _ in range(2):
        changed(view, "_details", lambda: changed(moved, "_tags", lambda: session.step(x, y)))
        now = weights(model)
        assert view._details["weights"][0]["numbers"]["std"] == pytest.approx(now["w1"].std(), rel=1e-5)
        before, after = (np.append(each["w1"], each["b1"]) for each in (first, now))
        share = np.linalg.norm(after - before) / np.linalg.norm(before)
        assert texts(moved._tags, "number") == [f"{100 * share:.3g}%", "0%"]


def test_search_takes_words_globs_and_the_files_names():
    view = GraphView(layers(14))
    query = ["/encoder/layer.3/query/MatMul"]
    assert view.search("layer 3 query") == view.search(" QUERY 3") == view.search("*.3.que?y") == query
    assert view.search("onnx::MatMul_823") == query == [view.select("onnx::MatMul_823").selection.name]
    assert view.search("layer 3")[0] == "encoder.layer.3" and len(view.search("*.query")) == 14
    assert view.search("tanh layer 12") == ["/encoder/layer.12/Tanh"]
    assert view.search("") == view.search("[") == view.search("layer 99") == []


@pytest.mark.parametrize("in_brief", [False, True])
def test_the_training_graph_takes_the_names_that_it_shows(in_brief, monkeypatch):
    monkeypatch.setattr("ortlab.drawing.training_outline.MOST_IN_DETAIL", 0 if in_brief else 100)
    view = GraphView(ortlab.Session(layers(3), loss="mse"), training=True).collapse()
    assert texts(view.expand("layer.1").svg, "heading").count("layer.1") == 2
    assert ("one box stands for" in legend(view)) == in_brief
    view.expand()
    for title in {*texts(view.svg), "encoder.layer.2", "backward.encoder.layer.2", "/encoder/layer.0/Tanh"}:
        assert view.select(title).selection is not None
    assert view.select("backward.encoder.layer.1")._details["gradients"] == ["encoder.layer.1.query.weight"]
    for item in view._explorer.outline.items[1:]:
        assert "ortlab~" not in str(view.select(item.name)._details) + view.svg


def test_the_training_graph_has_attributes_named_gradients_and_a_steady_forward_pass():
    session, (x, y) = ortlab.Session(mlp()), points()
    view = GraphView(session, training=True, inputs=x, target=y).expand()
    assert view.select("a").selection.attributes == {"transB": 1}
    view.select("gradient of w1")
    assert view.selection.attributes["transA"] == 1 and view.selection.inputs == ("gradient of a", "x")
    np.testing.assert_array_equal(view.values("gradient of w1"), session.gradients(x, y)["w1"])
    for names in (["*"], ["?2"], ["b2"], []):
        session.model.train_only(*names)
        assert [each.title for each in view._explorer.find("forward").children] == ["Gemm", "Relu", "Gemm"]


def test_times_and_own_numbers_show_in_the_training_graph():
    session, (x, y) = ortlab.Session(mlp()), points(2000)
    view = GraphView(session, training=True, overlay={"h": 7, "w2": 2, "backward.a": 3})
    assert sorted(texts(view._tags, "number")) == ["2", "3", "7"]
    view.overlay = "time"
    assert len(texts(view._tags, "number")) == 3 and "made up" in legend(view) and "target" in legend(view)
    view.inputs, view.target = x, y
    assert len(texts(view._tags, "number")) == 8 and "made up" not in legend(view)
    view._on_switch("overlay", "own")
    assert view.overlay["h"] == 7
    assert "made up" in repr(session.model.profile()) and not session.model.profile(x).made_up


def test_a_node_gives_roles_constants_documentation_and_links():
    text = """g (float[n, 2, 4] x) => (float[n, 3] y) {
        s = Constant<value = int64[2] {-1, 8}>()  f = Reshape(x, s)  y = Gemm<transB=1>(f, w) }"""
    view = GraphView(ortlab.load(graph(text, w=normal(3, 8))))
    data, shape = view.select("f")._details["inputs"]
    assert (data["role"], shape["role"], shape["value"]) == ("data", "shape", "[-1, 8]")
    view._on_select(view._details["outputs"][0]["ends"][0]["key"])
    attributes, schema = (
        {each["name"]: each for each in view._details["attributes"]},
        onnx.defs.get_schema("Gemm", 20),
    )
    assert attributes["transB"]["about"] == schema.attributes["transB"].description
    assert attributes["alpha"]["default"] and not attributes["transB"]["default"]
    view._on_select_tensor([view._details["inputs"][0]["tensor"]])
    assert view.selection.outputs == ("f",) and "inputs=x" in view._details["values"]["note"]
    assert [each["name"] for each in view._details["made_by"] + view._details["read_by"]] == ["f", "y"]


def test_values_are_exported_as_numpy_reads_them(tmp_path):
    source, x = mlp_graph(), points()[0]
    extra = {
        "words": np.array(["a", "重"], object),
        "sizes": np.array([[1, 2]]),
        "half": np.float16([0.5, 2]),
    }
    source.graph.initializer.extend(
        onnx.numpy_helper.from_array(array, name) for name, array in extra.items()
    )
    view = GraphView(ortlab.load(source), inputs=x)
    for name, array in (
        extra | {"w1": normal(8, 4) / 2, "x": x, "logits": run_plain(source, x=x)[0]}
    ).items():
        view.select_tensor(name).save_npy(name, tmp_path / "t.npy")
        assert np.load(tmp_path / "t.npy").tolist() == array.tolist() and view._details["values"]["text"]
    view.values("w1")[:] = 0
    assert view.values("w1").any()
    with pytest.raises(ortlab.UsageError, match="Did you mean 'logits'"):
        view.values("logit")


def test_feature_maps_and_attention_are_drawn_from_the_example():
    text = """g (float[n, 3, 30, 32] x) => (float[n, 4, 30, 30] a) {
        c = Conv(x, w)  t = Transpose<perm=[0, 1, 3, 2]>(c)  s = MatMul(c, t)  a = Softmax(s) }"""
    kernel, x = np.zeros((4, 3, 1, 1), np.float32), np.zeros((1, 3, 30, 32), np.float32)
    kernel[1, 0], x[0, 0, 5, 7] = 1, 9
    view = GraphView(ortlab.load(graph(text, w=kernel)), inputs=x)
    for name, caption, place in [
        ("c", "Feature maps", (5, 34 + 7)),
        ("a", "Attention in 4 heads", (5, 31 + 5)),
    ]:
        assert caption in view.select_tensor(name)._details["values"]["caption"]
        green = picture(view)[..., 1]
        assert np.unravel_index(green.argmax(), green.shape) == place
    view.select("x")
    assert picture(view)[5, 7, :3].tolist() == [1, 0, 0] and view._details["values"]["numbers"]["max"] == 9


@settings(max_examples=30)
@given(st.lists(st.integers(0, 5), max_size=5), st.sampled_from([0.0, 1e38, np.nan, np.inf]))
def test_a_constant_of_any_shape_can_be_shown(shape, odd):
    array = normal(*shape, seed=0)
    array.flat[:1] = odd
    view = GraphView(ortlab.load(graph("g (float x) => (float y) { y = Pow(x, c) }", c=array)))
    np.testing.assert_array_equal(view.select_tensor("c").values("c"), array)
    assert "nan" not in str(view._details["values"].get("numbers"))


def test_the_models_properties_and_all_its_weights():
    source = mlp_graph()
    source.producer_name, source.producer_version = "maker", "1.2"
    onnx.helper.set_model_props(source, {"licence": "MIT"})
    found = GraphView(ortlab.load(source)).properties
    assert (found["producer"], found["ir_version"], found["opsets"]["ai.onnx"]) == ("maker 1.2", 10, 20)
    assert found["metadata"] == {"licence": "MIT"} and found["operators"] == {"Gemm": 2, "Relu": 1}
    view = GraphView(layers(20))
    view._on_properties()
    assert (len(view._details["weights"]), view._details["more"]) == (12, 8)
    view._on_all_weights()
    assert [each["file_name"] for each in view._details["weights"]] == [
        f"onnx::MatMul_{820 + n}" for n in range(20)
    ]


def test_expand_all_and_the_flat_view_keep_to_the_limit():
    view = GraphView(layers(5), overlay="kinds").collapse()
    view.flat = True
    assert len(texts(view.svg)) == 17 and not texts(view.svg, "heading")
    assert "layer activation arithmetic" in legend(view)
    view.flat = False
    assert len(texts(view.svg)) == 3 and len(texts(view.expand().svg, "heading")) == 6
    large = GraphView(layers(100)).expand()
    for large.flat in (False, True):
        assert MOST_BOXES - 4 < large.svg.count("data-key") <= MOST_BOXES and "Still closed" in legend(large)


def test_edge_labels_cover_no_box_and_no_other_label():
    layout = GraphView(layers(6), training=True).expand()._picture._layout()
    labels = [
        (x - half, y - 6, x + half, y + 6)
        for edge in layout.edges
        if edge.label_at
        for (x, y), half in [(edge.label_at, text_width(edge.label, looks.LABEL_SIZE) / 2)]
    ]
    boxes = [(box.x, box.y, box.x + box.width, box.y + box.height) for box in layout.boxes]
    assert len(labels) > 20
    for a, b in [*itertools.combinations(labels, 2), *itertools.product(labels, boxes)]:
        assert a[2] <= b[0] or b[2] <= a[0] or a[3] <= b[1] or b[3] <= a[1]
