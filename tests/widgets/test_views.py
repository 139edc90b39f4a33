import gc
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ortlab
from ortlab.drawing.curves import Thinned
from ortlab.widgets import optimizer_form as forms
from support import graph, mlp, mlp_graph, normal, points


@given(st.text(min_size=1).filter(lambda name: name not in ("x", "a", "h", "logits", "b1", "w2", "b2")))
def test_any_name_gives_a_well_formed_picture(name):
    source = mlp_graph()
    source.graph.initializer[0].name = source.graph.node[0].input[1] = name
    source.graph.node[0].name = f"/{name}/Gemm"
    tags = {
        element.tag.split("}")[1]
        for element in ElementTree.fromstring(ortlab.widgets.GraphView(ortlab.load(source)).svg).iter()
    }
    assert tags == {"svg", "g", "title", "rect", "text", "path"}


def test_a_long_nameless_graph_is_grouped_and_opens_in_place():
    source = graph("g (float[n, 4] v0) => (float[n, 4] v1700) { v1 = Mul(v0, weight) }", weight=normal(4))
    source.graph.node.extend(
        onnx.helper.make_node("Tanh", [f"v{at}"], [f"v{at + 1}"]) for at in range(1, 1700)
    )
    view = ortlab.widgets.GraphView(ortlab.load(source))
    before = view.svg.count('class="body"')
    view._on_open(1)
    assert before < 20 and before < view.svg.count('class="body"') < 40
    view._on_toggle(1)
    assert view._picture.model.trainable == []


@given(st.lists(st.integers(0, 300), max_size=8))
def test_thinning_is_bounded_and_keeps_the_extremes_however_the_series_grows(additions):
    thinned, series = Thinned(20), []
    for count in additions:
        series += normal(count, seed=len(series)).tolist()
        rows = thinned.of(series)
        np.testing.assert_allclose(rows, Thinned(20).of(series))
        assert len(rows) <= 20
        assert not series or (rows[-1, 0], rows[:, 1].min(), rows[:, 3].max()) == (
            len(series),
            min(series),
            max(series),
        )


@pytest.mark.parametrize("schedule", ["constant", *forms.SCHEDULES])
@pytest.mark.parametrize("kind", ["SGD", "Adam", "AdamW", "RMSprop"])
def test_the_form_and_its_python_give_the_optimizer_back(kind, schedule):
    optimizer = forms.with_schedule(forms.with_kind(ortlab.optim.SGD(0.05, clip_norm=2), kind), schedule)
    form = forms.form_of(optimizer)
    assert (form["kind"], form["schedule"]) == (kind, schedule)
    assert all(forms.with_field(optimizer, name, text) == optimizer for name, text in form["fields"])
    assert eval(forms.code_of(optimizer)) == optimizer


def test_a_closed_workbench_no_longer_listens():
    session = ortlab.Session(mlp())
    bench = ortlab.widgets.Workbench(session, points())
    bench.close()
    assert not session._events._listeners and not session.model._events._listeners


@pytest.mark.filterwarnings("error")
def test_wrong_arguments_are_refused_before_any_click():
    with pytest.raises(ortlab.UsageError, match="takes an ortlab.Session"):
        ortlab.widgets.Workbench(mlp(), points())
    with pytest.raises(ortlab.UsageError, match="takes an ortlab.Model"):
        ortlab.widgets.GraphView("model.onnx")
    with pytest.raises(ortlab.DataError, match="unequal lengths"):
        ortlab.widgets.Workbench(ortlab.Session(mlp()), (points(9)[0], points(8)[1]))
    gc.collect()


def test_a_plot_serves_a_loop_of_ones_own():
    plot = ortlab.widgets.LossPlot()
    for step in range(4):
        plot.log(loss=np.float32(1 / (step + 1)))
    plot.log(val_loss=0.5, val_accuracy=0.75)
    plot._throttle.now()
    assert plot.data["loss"][-1] == [4, 0.25, 0.25, 0.25]
    assert dict(plot.data["validation"]) == {"loss": [[4, 0.5]], "accuracy": [[4, 0.75]]}
    with pytest.raises(ortlab.DataError, match="NaN"):
        plot.log(loss=float("nan"))
