"""Wherever a score stands beside weights, it is theirs."""

import numpy as np
import pytest

import ortlab
from ortlab import optim
from support import StopAt, assert_same, mlp, points, weights

DATA = X, Y = points()
WORSENING = X, (Y + 1) % 3  # Its loss rises as the model learns, so the first epoch is the best.


def session():
    return ortlab.Session(mlp(), optimizer=optim.SGD(0.3), threads=1)


def crash_after(epoch):
    def crash(session):
        if len(session.history.epochs) == epoch:
            raise KeyboardInterrupt

    return crash


def test_the_history_shows_the_epoch_that_was_put_back():
    trainer = session()
    history = trainer.fit(DATA, WORSENING, 20, callbacks=ortlab.EarlyStopping(2))
    assert history.results == history.epochs[0] != history.epochs[-1]
    assert history.results["val_loss"] == trainer.evaluate(WORSENING)["loss"]
    assert f"back at epoch 1, loss={history.epochs[0]['loss']:.3g}" in repr(history)
    assert trainer.fit(DATA).results == history.epochs[-1]


@pytest.mark.parametrize("order", [1, -1], ids=["stopping first", "stopping last"])
def test_what_is_saved_at_the_end_has_the_weights_that_were_put_back(order, tmp_path):
    class Keep(ortlab.Callback):
        def on_end(self, session):
            self.weights = weights(session.model)

    trainer, keep = session(), Keep()
    trainer.fit(
        DATA, WORSENING, 20, callbacks=[ortlab.EarlyStopping(2), ortlab.Checkpoint(tmp_path), keep][::order]
    )
    loaded = ortlab.Session.load(tmp_path)
    assert_same(weights(loaded.model), weights(trainer.model))
    assert_same(keep.weights, weights(trainer.model))
    assert loaded.history.results == trainer.history.epochs[0]


def test_a_checkpoint_has_weights_that_a_later_callback_writes_at_the_end(tmp_path):
    class Zero(ortlab.Callback):
        def on_end(self, session):
            session.model.parameters["b2"].value = np.zeros(3)

    session().fit(DATA, callbacks=[ortlab.Checkpoint(tmp_path), Zero()])
    assert not ortlab.Session.load(tmp_path).model.parameters["b2"].value.any()


@pytest.mark.parametrize("epoch", [1, 3, 4], ids=["the best", "while waiting", "the last"])
@pytest.mark.parametrize("reopened", [False, True])
def test_a_broken_run_ends_as_an_unbroken_one(epoch, reopened, tmp_path):
    unbroken, broken = session(), session()
    unbroken.fit(DATA, WORSENING, 20, callbacks=ortlab.EarlyStopping(3))
    with pytest.raises(KeyboardInterrupt):
        broken.fit(
            DATA,
            WORSENING,
            20,
            callbacks=[ortlab.Checkpoint(tmp_path), ortlab.EarlyStopping(3), crash_after(epoch)],
        )
    broken = ortlab.Session.load(tmp_path) if reopened else broken
    broken.fit(DATA, WORSENING, 20 - epoch, callbacks=(stopping := ortlab.EarlyStopping(3)))
    assert_same(weights(broken.model), weights(unbroken.model))
    assert broken.history == unbroken.history and stopping.best_epoch == 1


def test_a_best_score_on_other_validation_data_is_forgotten():
    trainer = session()
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(DATA, DATA, 20, callbacks=[ortlab.EarlyStopping(3), crash_after(2)])
    history = trainer.fit(DATA, WORSENING, 20, callbacks=ortlab.EarlyStopping(3))
    assert history.results["epoch"] == 3
    assert history.results["val_loss"] == trainer.evaluate(WORSENING)["loss"]


@pytest.mark.parametrize("callback", [ortlab.EarlyStopping(10), StopAt(5)], ids=["put back", "in mid-epoch"])
def test_a_sweep_ranks_by_the_weights_that_each_trial_ends_with(callback):
    choices = {"SGD": optim.SGD(0.3), "Adam": optim.Adam(0.007)}
    result = ortlab.sweep(
        mlp(), DATA, WORSENING, optimizers=choices, epochs=6, callbacks=callback, keep_best=True
    )
    scores = ortlab.Session(result.best_model).evaluate(WORSENING)
    assert result.best.results["val_loss"] == scores["loss"] == result.to_frame()["val_loss"].min()
    assert f"{result.best.optimizer} (best)" in repr(result)
    assert (
        ortlab.Session(result.best_model, optimizer=result.best.optimizer).optimizer
        == choices[result.best.optimizer]
    )


def test_a_sweep_that_kept_no_model_is_named():
    with pytest.raises(ortlab.UsageError, match="keep_best=True"):
        ortlab.Session(ortlab.sweep(mlp(), DATA).best_model)
