import gc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ortlab
from ortlab.apps import optimizer_form as forms
from ortlab.base.config import code_of
from ortlab.drawing.curves import Thinned
from support import mlp, normal, points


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
    assert eval(code_of(optimizer)) == optimizer


def test_a_closed_workbench_no_longer_listens():
    session = ortlab.Session(mlp())
    bench = ortlab.widgets.Workbench(session, points())
    bench.close()
    assert not session.core.events._listeners and not session.model.core.events._listeners


@pytest.mark.filterwarnings("error")
def test_wrong_arguments_are_refused_before_any_click():
    with pytest.raises(ortlab.UsageError, match="takes an ortlab.Session"):
        ortlab.widgets.Workbench(mlp(), points())
    with pytest.raises(ortlab.UsageError, match="takes an ortlab.Model"):
        ortlab.widgets.GraphView("model.onnx")
    with pytest.raises(ortlab.DataError, match="unequal lengths"):
        ortlab.widgets.Workbench(ortlab.Session(mlp()), (points(9)[0], points(8)[1]))
    gc.collect()
