import warnings
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from node_suite import collected
from onnx import helper
from torch import nn

import ortlab
from ortlab.drawing.explorer import MOST_BOXES
from ortlab.widgets import GraphView, ParameterTable
from support import export, graph, mlp, mlp_graph, normal, points


def texts(svg, kind="name"):
    return [each.text for each in ElementTree.fromstring(svg).iter() if each.get("class") == kind]


def residual_chain(blocks):
    body = "".join(
        f"m{at} = MatMul(v{at}, w{at})  s{at} = Add(m{at}, v{at})  n{at} = MatMul(s{at}, u{at})  v{at + 1} "
        f"= Tanh(n{at})  "
        for at in range(blocks)
    )
    tensors = {
        f"{kind}{at}": normal(4, 4, seed=2 * at + (kind == "u")) for at in range(blocks) for kind in "wu"
    }
    return ortlab.load(graph(f"g (float[n, 4] v0) => (float[n, 4] v{blocks}) {{ {body} }}", **tensors))


@given(st.text(min_size=1).filter(lambda name: name not in ("x", "a", "h", "logits", "b1", "w2", "b2")))
def test_any_name_gives_a_well_formed_picture(name):
    source = mlp_graph()
    source.graph.initializer[0].name = source.graph.node[0].input[1] = name
    source.graph.node[0].name = f"/{name}/Gemm"
    model = ortlab.load(source)
    view = GraphView(model.unfreeze(name), overlay={name: 1.0}).select(name)
    assert view.selection.parameters == tuple(model.trainable[:2])
    for view.training in (False, True):
        tags = {element.tag.split("}")[1] for element in ElementTree.fromstring(view._standalone()).iter()}
        assert tags == {"svg", "style", "g", "title", "rect", "text", "path"}


@pytest.mark.slow
def test_the_graphs_of_onnxs_own_suite_can_be_inspected():
    for case in collected()[::7]:
        with warnings.catch_warnings(action="ignore"):
            try:
                model = ortlab.load(case.model)
            except ortlab.ModelError as error:
                assert "opset" in str(error), case.name
                continue
        view = GraphView(model)
        for view.shape_nodes in (False, True):
            for item in view._explorer.outline.items[1:4]:
                assert view.select(item.name).selection.name == item.name
        assert "weights" in repr(model) and model._repr_mimebundle_()["text/html"], case.name


def test_a_nameless_graph_is_grouped_by_its_repeats():
    view = GraphView(residual_chain(425))
    assert len(texts(view.svg)) < 22
    assert view.select("block 7").selection.parameters == ("w6", "u6")
    assert (view.selection.inputs, view.selection.outputs) == (("v6",), ("v7",))
    for at in range(0, 425, 15):
        view.select(f"m{at}")
    assert len(view._explorer.visible()) <= MOST_BOXES and view.selection.name == "m420"


@given(
    st.lists(
        st.tuples(st.integers(0, 99), st.integers(0, 99), st.sampled_from(["", "a", "a/b", "a/c", "d"])),
        min_size=1,
        max_size=60,
    )
)
def test_every_node_of_a_random_graph_has_one_place(steps):
    nodes = [
        helper.make_node(
            "Add", [f"v{a % (at + 1)}", f"v{b % (at + 1)}"], [f"v{at + 1}"], path and f"/{path}/Add{at}"
        )
        for at, (a, b, path) in enumerate(steps)
    ]
    source = graph(f"g (float[n] v0) => (float[n] v{len(steps)}) {{ t = Neg(v0) }}")
    del source.graph.node[:]
    source.graph.node.extend(nodes)
    outline = GraphView(ortlab.load(source))._explorer.outline
    assert sorted(leaf.outputs[0] for leaf in outline.root.leaves() if leaf.op) == sorted(
        node.output[0] for node in nodes
    )
    assert outline.root.nodes == len(nodes) and len(outline.by_name) == len(outline.items) - 1


def test_a_module_that_is_called_twice_makes_no_cycle():
    relu = nn.ReLU()
    module = nn.Sequential(nn.Linear(4, 4), relu, nn.Linear(4, 4), relu)
    view = GraphView(ortlab.from_torch(module, torch.randn(2, 4)))
    assert [item.op for item in view._explorer.outline.root.children if item.op] == ["Gemm", "Relu"] * 2


def test_bodies_and_functions_open():
    source = graph(
        """g (float[n, 4] x, bool c, int64 count) => (float[n, 4] y) {
            a = If(c) <then_branch = t () => (float[n, 4] p) { p = MatMul(x, w) },
                       else_branch = e () => (float[n, 4] q) { q = Neg(x) }>
            b = Loop(count, c, a) <body = l (int64 i, bool go, float[n, 4] v) => (bool on, float[n, 4] r) {
                on = Identity(go)  r = Sin(v) }>
            y = local.F(b) }
        <domain: "local", opset_import: ["": 20]> F (u) => (z) { k = Exp(u)  z = Cos(k) }""",
        w=normal(4, 4),
    )
    view = GraphView(ortlab.load(source)).collapse()
    assert texts(view.svg)[:3] == ["If", "Loop", "F"]
    view.expand("a.then_branch", "a.else_branch", "b.body", "y")
    assert {"MatMul", "Neg", "Sin", "Exp", "Cos"} <= set(texts(view.svg))
    assert view.select("a").selection.parameters == ("w",) and view.search("sin") == ["r"]
    assert view.select("r")._details["inputs"][0]["type"] == "n \N{MULTIPLICATION SIGN} 4 · float32"


def test_shape_arithmetic_is_folded_and_types_are_the_files():
    text = "g (float16[n, 4] x) => (float16[n, 4] y) { s = Shape(x)  t = Tanh(x)  y = Reshape(t, s) }"
    view = GraphView(ortlab.load(graph(text)))
    assert "Shape" not in texts(view.svg) and texts(view.svg, "shape") == ["n\N{MULTIPLICATION SIGN}4 · f16"]
    view.shape_nodes = True
    assert "Shape" in texts(view.svg)


def test_the_gradient_path_and_the_training_graph_follow_freezing():
    session = ortlab.Session(mlp())
    plain, training = GraphView(session), GraphView(session, training=True)
    backward, flows = [], []
    for names in (["*"], ["?2"], ["b2"], []):
        session.model.train_only(*names)
        # How many nodes the loss' own gradient takes depends on the runtime's kernels.
        whole, of_loss = (
            training._explorer.outline.by_name.get(name) for name in ("backward", "backward.loss")
        )
        backward.append(whole.nodes - of_loss.nodes if whole else None)
        flows.append(sorted(link.value for link in plain._explorer.gradient_path()))
    assert backward == [7, 2, 1, None] and flows == [["a", "h", "logits"], ["logits"], ["logits"], []]
    assert plain.svg.count("edge flow") == 0


def test_a_blocked_weight_is_marked_and_explained():
    text = "g (float[n, 4] x) => (float[n, 4] y) { h = MatMul(x, w)  y = ortlab.test.Mystery(h) }"
    with pytest.warns(UserWarning):
        view = GraphView(ortlab.load(graph(text, w=normal(4, 4))))
    assert (
        "node blocked" in view.svg and "No gradient crosses" in view.select("y")._details["marks"][0]["text"]
    )


def test_details_hold_attributes_documentation_and_statistics():
    view = GraphView(mlp()).select("w1")
    weight, value = view._details["weights"][0], normal(8, 4) / 2
    assert (
        view.selection.attributes == {"transB": 1}
        and "General Matrix multiplication" in view._details["documentation"]
    )
    assert weight["numbers"] == pytest.approx(
        {"min": value.min(), "max": value.max(), "mean": value.mean(), "std": value.std()}
    )
    assert weight["histogram"] == np.histogram(value.astype(float), 40)[0].tolist()


def test_overlays_and_readings():
    session, (x, y) = ortlab.Session(mlp(), optimizer=ortlab.optim.SGD(0.1)), points()
    view, table = GraphView(session.model, overlay="gradients"), ParameterTable(session)
    gradients, before = session.gradients(x, y), session.model.parameters["w1"].value
    session.step(x, y)
    norms = {name: np.linalg.norm(each) for name, each in gradients.items()}
    assert texts(view._tags, "number") == [f"{np.hypot(norms[f'w{n}'], norms[f'b{n}']):.2g}" for n in (1, 2)]
    assert table._norms[0] == pytest.approx(
        (norms["w1"], 0.1 * norms["w1"], np.linalg.norm(before)), rel=1e-4
    )
    for view.overlay, expected in [
        ("parameters", ["40", "27"]),
        ({"h": -2, "w2": 1, "b2": 0.5}, ["-2", "1.5"]),
    ]:
        assert texts(view._tags, "number") == expected
    view.overlay = "time"
    assert len(texts(view._tags, "number")) == 3
    for bad in ("colour", {"nowhere": 1}, {"h": float("nan")}):
        with pytest.raises(ortlab.UsageError):
            view.overlay = bad
    assert view.overlay == "time"


def test_a_view_follows_surgery_and_exports(tmp_path):
    model = ortlab.load(
        export(nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 3)), (torch.randn(2, 4),))
    )
    view, table = GraphView(model).select("2"), ParameterTable(model)
    assert (view._details["title"], view._details["kind"]) == ("Module 2", "Gemm")
    model.replace_head(7).add_lora(rank=1)
    view.save_svg(tmp_path / "g.svg")
    assert "Gemm · 35 weights" in texts((tmp_path / "g.svg").read_text("utf-8"), "detail")
    assert table.trainable == model.trainable and len(table.rows) == 6
