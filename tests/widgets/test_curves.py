import csv

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ortlab
from ortlab.widgets import LossPlot
from support import mlp, normal, points


def curves(plot, run=0):
    plot._throttle.now()
    return {
        (name, kind): np.frombuffer(rows).reshape(-1, 4)
        for name, kind, rows in plot.data["runs"][run]["curves"]
    }


def test_a_plot_serves_a_loop_over_the_stock_api(tmp_path):
    from onnxruntime.training import api

    ortlab.Session(mlp()).export_artifacts(tmp_path)
    module = api.Module(
        tmp_path / "training_model.onnx", api.CheckpointState.load_checkpoint(tmp_path / "checkpoint")
    )
    plot, optimizer = LossPlot(), api.Optimizer(tmp_path / "optimizer_model.onnx", module)
    for step in range(4):
        module.lazy_reset_grad()
        plot.log(loss=module(*points()), lr=[None, 0.1, None, 0.2][step], accuracy=step / 4)
        optimizer.step()
    plot.log(val_loss=0.5, val_accuracy=0.75)
    found, session = curves(plot), ortlab.Session(mlp())
    np.testing.assert_allclose(
        found["loss", "training"][:, 2], [session.step(*points()) for _ in range(4)], rtol=1e-5
    )
    assert (
        found["lr", "training"][:, 2].tolist() == [0.1, 0.1, 0.1, 0.2]
        and len(found["accuracy", "training"]) == 4
    )
    assert found["accuracy", "validation"].tolist() == [[4, 0.75, 0.75, 0.75]]
    with pytest.raises(ortlab.DataError, match="NaN"):
        plot.log(loss=1.0, val_loss=float("nan"))
    assert len(plot.history.loss) == 4


@given(st.integers(0, 49_999), st.integers(1, 3000))
def test_the_data_is_bounded_and_a_spike_survives_any_zoom(spike, reach):
    history = ortlab.History(
        [1.0] * 50_000, epochs=[{"step": at, "val_loss": 1.0} for at in range(1, 50_001, 10)]
    )
    history.loss[spike] = history.epochs[spike // 10]["val_loss"] = 9.0
    plot = LossPlot(history)
    for window in [(None, None), (max(spike - 10 - reach, 0), spike + reach + 1)]:
        for rows in curves(plot.zoom(*window)).values():
            assert len(rows) <= 400 and rows[:, 3].max() == 9
    rows = curves(plot.zoom(spike, spike + 2))["loss", "training"]
    assert rows[rows[:, 2] == 9, 0].tolist() == [spike + 1]
    plot.close()


def test_runs_are_overlaid_and_seeds_make_a_band():
    session = ortlab.Session(mlp())
    seeds = [ortlab.History(normal(5, seed=seed).tolist()) for seed in range(3)]
    plot = LossPlot({"seeds": seeds}).add(session, "live")
    session.fit(points())
    values = np.array([history.loss for history in seeds])
    np.testing.assert_allclose(
        curves(plot)["loss", "training"][:, 1:].T, [values.min(0), values.mean(0), values.max(0)]
    )
    assert curves(plot, 1)["loss", "training"][:, 2].tolist() == session.history.loss and plot._still()
    with pytest.raises(ortlab.UsageError, match="takes an ortlab.Session"):
        plot.add([1.0])


def test_a_history_goes_to_a_frame_and_to_csv(tmp_path):
    session = ortlab.Session(mlp(), metrics={"=cmd()": lambda output, target: 1.0})
    session.fit(points(), points())
    session.optimizer = ortlab.optim.SGD(0.1)
    history = session.fit(points(), points())
    history.marks.append((0, "@risky"))
    frame = history.to_frame()
    assert frame.loss.tolist() == history.loss and frame.lr.tolist() == [0.001, 0.001, 0.1, 0.1]
    assert frame.dropna(subset="epoch").set_index("step").val_loss.to_dict() == {
        e["step"]: e["val_loss"] for e in history.epochs
    }
    history.to_csv(tmp_path / "h.csv")
    rows = list(csv.DictReader((tmp_path / "h.csv").open(newline="")))
    assert [float(row["loss"]) for row in rows] == history.loss and [row["change"] for row in rows] == [
        "'@risky",
        "",
        "SGD 0.1",
        "",
    ]
    assert [panel.get_title() for panel in history.plot().axes] == ["loss", "accuracy", "=cmd()", "lr"]
