"""A scope is its whole module, whatever the exporter did to the names."""

import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper
from torch import nn

import ortlab
from ortlab.widgets import GraphView, ParameterTable
from support import export, graph, normal

with warnings.catch_warnings(action="ignore"):

    @torch.jit.script
    def gate(a):
        """Its nodes get no path, like those of WaveNet's gate in VITS."""
        return torch.tanh(a) * torch.sigmoid(a)


class Flow(nn.Module):
    def __init__(self):
        super().__init__()
        self.pre, self.post = nn.Linear(4, 4), nn.Linear(4, 4)
        self.ins, self.outs = (nn.ModuleList(nn.Linear(4, 4) for _ in range(2)) for _ in range(2))

    def forward(self, x, offset):
        x = self.pre(x) + offset
        for first, second in zip(self.ins, self.outs, strict=True):
            x = x + second(gate(first(x)))
        return self.post(x)


class Predictor(nn.Module):
    """Its `forward` is never called, so TorchScript leaves it out of its children's paths."""

    def __init__(self):
        super().__init__()
        self.pitch = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4, bias=False), nn.Linear(4, 4))


class Speech(nn.Module):
    def __init__(self):
        super().__init__()
        self.queries, self.attention = nn.Embedding(3, 4), nn.MultiheadAttention(4, 2, batch_first=True)
        self.flows, self.predictor = nn.ModuleList(Flow() for _ in range(2)), Predictor()
        self.shared = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4))
        for parameter in self.parameters():
            nn.init.normal_(parameter)

    def forward(self, x):
        x = self.attention(x, x, x, need_weights=False)[0]
        for flow in self.flows:
            x = flow(x, self.queries.weight)
        return self.shared(self.predictor.pitch(self.shared(x)).exp())


def fingerprints(arrays):
    """Exporters rename and transpose weights, but keep their values."""
    return {np.sort(np.ravel(array)).tobytes() for array in arrays}


def first_picture(view):
    return [item.title for item in view._explorer.visible() if item.weights]


def table_scopes(model):
    found = {}
    for row in ParameterTable(model).rows:
        for path in row["modules"]:
            for depth in range(1, len(path) + 1):
                found.setdefault(".".join(path[:depth]), set()).add(row["name"])
    return found


@pytest.fixture(scope="module", params=["TorchScript", "from_torch"])
def speech(request):
    torch.manual_seed(0)
    module, x = Speech().eval(), torch.randn(2, 3, 4)
    if request.param == "from_torch":
        return module, ortlab.from_torch(module, x)
    return module, ortlab.load(export(module, (x,), free=()))


@pytest.mark.slow
def test_every_module_has_exactly_its_weights_in_every_view(speech):
    module, model = speech
    views, table = [GraphView(model), GraphView(model, training=True)], table_scopes(model)
    rows = {row.module: row.parameters for row in model.summary(depth=9).rows}
    checked = 0
    for name, part in module.named_modules():
        if name and (own := [each.detach().numpy() for each in part.parameters()]):
            for view in views:
                chosen = view.select(name).selection.parameters
                assert fingerprints(model.parameters[each].value for each in chosen) == fingerprints(own), (
                    name
                )
            assert table[name] == set(chosen), name
            checked += name in rows and rows[name] == sum(each.size for each in own)
    assert checked >= 20


def test_freezing_a_scope_freezes_the_whole_module(speech):
    model = speech[1].copy()
    view = GraphView(model)
    view._on_toggle(view._explorer.key(view._explorer.find("flows.1")))
    assert len(set(speech[1].trainable) - set(model.trainable)) == 12
    assert model.trainable == speech[1].copy().freeze("flows.1.*").trainable
    assert not any("predictor" in name for name in model.freeze("predictor.*").trainable)
    assert {"attention", "flows", "shared"} <= set(first_picture(view))


def test_the_nodes_own_spelling_still_finds_a_module():
    torch.manual_seed(0)
    module, x = Speech().eval(), torch.randn(2, 3, 4)
    found = ortlab.load(export(module, (x,), free=())).intermediates(x, "pitch.0", "predictor.pitch.0")
    np.testing.assert_array_equal(*found.values())


def chain(layers):
    """Each layer is an operator, the node's name, and the name of its weight, if it has one."""
    source = graph(f"g (float[n, 4] v0) => (float[n, 4] v{len(layers)}) {{ t = Neg(v0) }}")
    del source.graph.node[:]
    for at, (op, name, weight) in enumerate(layers):
        source.graph.node.append(
            helper.make_node(op, [f"v{at}", *filter(None, [weight])], [f"v{at + 1}"], name)
        )
        if weight and all(weight != each.name for each in source.graph.initializer):
            shape = (4, 4) if op == "MatMul" else (4,)
            source.graph.initializer.append(numpy_helper.from_array(normal(*shape, seed=at), weight))
    return ortlab.load(source)


@settings(max_examples=40)
@given(
    st.lists(st.sampled_from(["", "a", "a/b", "a/c", "d", "e.0", "e.1", "e.1/f"]), min_size=1, max_size=40)
)
def test_modules_in_any_order_among_nameless_nodes_stay_whole(paths):
    model = chain(
        [
            ("MatMul", f"/{path}/MatMul_{at}", f"{path.replace('/', '.')}.w{at}")
            if path
            else ("Tanh", "", "")
            for at, path in enumerate(paths)
        ]
    )
    view = GraphView(model)
    for module in {name[:at] for name in model.parameters for at, letter in enumerate(name) if letter == "."}:
        own = {name for name in model.parameters if name.startswith(f"{module}.")}
        assert set(view._explorer.find(module).weights) == own
    assert view._explorer.outline.root.nodes == len(paths)
    view.select(paths[0].partition(".")[0].partition("/")[0] or None)


@pytest.mark.parametrize(
    ("layers", "parts"),
    [
        pytest.param(
            [
                ("MatMul", "net/re_lu/Relu;net/dense/BiasAdd;net/dense/MatMul", "const_fold_opt__7"),
                ("Relu", "Relu__3", ""),
                ("Add", "net/tf.math.add/Add", "net/shift/bias:0"),
                ("MatMul", "net/dense_1/MatMul", "net/dense_1/MatMul/ReadVariableOp:0"),
                ("Identity", "StatefulPartitionedCall:0", ""),
            ],
            ["net", "dense", "tf.math.add", "dense_1"],
            id="tf2onnx",
        ),
        pytest.param(
            [
                ("MatMul", "MatMul@0", "conv1_expand_weights"),
                ("Relu", "Relu@0", ""),
                ("MatMul", "MatMul@1", "conv1_linear_weights"),
                ("MatMul", "MatMul@2", "fc_0.w_0"),
                ("Add", "Add@0", "p2o.pd_op.reshape.0.0"),
            ],
            ["conv1", "fc_0", "Add", "expand", "linear"],
            id="Paddle",
        ),
        pytest.param(
            [
                ("MatMul", "MatMul_0", "body.one.weight"),
                ("Relu", "Relu_1", ""),
                ("MatMul", "MatMul_2", "body.two.weight"),
                ("MatMul", "/head/MatMul", "head.weight"),
            ],
            ["body", "head", "one", "two"],
            id="old torch with a new head",
        ),
        pytest.param(
            [
                ("Mul", "/layers.0/norm/Mul", "layers.0.norm.weight"),
                ("MatMul", "/layers.0/fc/MatMul", "layers.0.fc.weight"),
                ("Mul", "/norm/Mul", "layers.0.norm.weight"),
            ],
            ["layers.0", "norm", "norm", "fc"],
            id="merged equal tensors",
        ),
    ],
)
def test_other_exporters_names_give_the_first_picture(layers, parts):
    assert first_picture(GraphView(chain(layers))) == parts


def test_no_invented_group_holds_a_module_or_its_own_namesake():
    glue = [("Tanh", "/Tanh", "")] * 60
    model = chain([("MatMul", "/a/MatMul", "a.weight"), *glue, ("MatMul", "/b/MatMul", "b.weight"), *glue])
    outline = GraphView(model)._explorer.outline
    assert [item.title for item in outline.root.children if item.nodes] == ["a", "after a", "b", "after b"]
    assert all(item.title != outer.title for item in outline.items for outer in item.ancestors())


def test_a_summary_of_real_inputs_has_the_sizes_that_depend_on_them():
    text = """g (float[n, 4] x, bool[n] keep) => (float[m, 3] y) {
        rows = Compress<axis=0>(x, keep)  h = MatMul(rows, w)  t = Tanh(h)  y = MatMul(t, u) }"""
    model = ortlab.load(graph(text, w=normal(4, 8), u=normal(8, 3)))
    assert "Pass real inputs" in repr(model)
    summary = model.summary({"x": normal(7, 4), "keep": np.arange(7) < 5})
    assert [row.output_shape for row in summary.rows] == [(5, 4), (5, 8), (5, 8), (5, 3)]
    assert summary.multiply_adds == 5 * (32 + 24) and summary.memory["activations"] == 4 * 5 * (4 + 8 + 3)
    assert "?" not in repr(summary)


@pytest.mark.slow
def test_piper():
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    with warnings.catch_warnings(action="ignore"):
        model = ortlab.load(path)
    view = GraphView(model, overlay="time")
    assert first_picture(view) == ["enc_p", "dp", "flow", "dec"]
    for module, item in view._explorer.outline.modules.items():  # The file calls the embedding `sid`.
        own = {
            tensor.name for tensor in model.core.graph_info().weights if tensor.name.startswith(f"{module}.")
        }
        assert set(item.weights) - {"sid"} == own, module
    view._on_toggle(view._explorer.key(view._explorer.find("dp")))
    assert view.selection.op == "Ceil" and "made up" in view._standalone()
    example = {"input": np.arange(1, 21)[None], "input_lengths": [20], "scales": [0.667, 1, 0.8]}
    assert "?" not in repr(model.summary(example))


@pytest.mark.slow
def test_detr():
    import transformers

    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1], out_features=["stage2"]
    )
    sizes = {
        "encoder_layers": 2,
        "decoder_layers": 2,
        "encoder_ffn_dim": 8,
        "decoder_ffn_dim": 8,
        "num_queries": 3,
    }
    config = transformers.DetrConfig(
        backbone_config=backbone, d_model=16, attn_implementation="eager", **sizes
    )
    module = transformers.DetrForObjectDetection(config).eval()
    for tensor in (*module.parameters(), *module.buffers()):  # The exporter would merge equal ones.
        tensor.data.uniform_(0.01, 0.1)
    whole = module.forward
    module.forward = lambda x: (lambda out: (out.logits, out.pred_boxes))(whole(x))
    model = ortlab.load(export(module, (torch.randn(1, 3, 32, 32),)))
    view = GraphView(model)
    assert {"backbone.model", "encoder", "decoder", "class_labels_classifier"} <= set(first_picture(view))
    # Elsewhere the exporter has folded the frozen norms and the queries into new tensors.
    for name, part in module.named_modules():
        own = [each.detach().numpy() for each in part.parameters()]
        if own and name.startswith(("model.encoder", "model.decoder.layers.1", "bbox")):
            chosen = view.select(name).selection.parameters
            assert fingerprints(model.parameters[each].value for each in chosen) == fingerprints(own), name
