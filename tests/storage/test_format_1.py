"""What release e5bcfc5 wrote, and the losses with which it went on. Never make these files again."""

import json
from pathlib import Path

import numpy as np
import pytest

import ortlab
from ortlab import optim, schedules
from support import points

FOLDER, DATA = Path(__file__).with_name("format_1"), points()
LOSSES = json.loads((FOLDER / "losses.json").read_text())


@pytest.mark.parametrize("name", [name for name in LOSSES if "session" in LOSSES[name]])
def test_a_session_goes_on_with_the_same_losses(name, tmp_path):
    """Each was saved in the middle of an accumulation, with one weight that was unfrozen late.

    That release gave a short batch the weight of a full one, so the losses agree until one is accumulated.
    """
    ortlab.Session.load(FOLDER / f"{name}.ortlab").save(tmp_path / "again")
    for path in (FOLDER / f"{name}.ortlab", tmp_path / "again"):
        history = ortlab.Session.load(path).fit(DATA, batch_size=10, epochs=2)
        np.testing.assert_allclose(history.loss[9:14], LOSSES[name]["session"][:5], rtol=1e-5)


@pytest.mark.parametrize("name", [name for name in LOSSES if "artifacts" in LOSSES[name]])
def test_artifacts_go_on_with_the_same_losses(name):
    session = ortlab.Session.from_artifacts(FOLDER / name)
    np.testing.assert_allclose([session.step(*DATA) for _ in range(5)], LOSSES[name]["artifacts"], rtol=1e-5)


def test_a_session_with_dropout_opens_whole():
    session = ortlab.Session.load(FOLDER / "dropout.ortlab")
    assert session.optimizer == optim.AdamW(schedules.Warmup(schedules.Cosine(0.05, 20), 3), clip_norm=1)
    assert (session.model.trainable, session.history.loss) == (
        ["w1", "w2", "b2"],
        LOSSES["dropout"]["history"],
    )
    assert session.evaluate(DATA)["loss"] == pytest.approx(LOSSES["dropout"]["evaluation"], rel=1e-6)
    assert len(session.fit(DATA, DATA, batch_size=10).loss) == 10  # The broken epoch is finished.
