"""The record of a model's inputs and classes goes wherever the weights go."""

import pickle

import numpy as np
import pytest

import ortlab
from ortlab.data.preprocessor import Preprocessor


def test_names_stay_text_in_the_table():
    record = Preprocessor(classes={"logits": ["<script>", "b"]})
    assert "<script>" in repr(record)
    assert "<script>" not in record._repr_html_()
    assert pickle.loads(pickle.dumps(record)) == record


@pytest.mark.parametrize("text", ["", "[]", '{"kind": "sound", "config": {}}', '{"kind": ["os"]}'])
def test_a_damaged_preparation_is_refused(text):
    with pytest.raises(ortlab.ModelError, match=r"ortlab\.preparation"):
        Preprocessor.parse({"preparation": text})


def test_the_first_name_of_a_yes_no_target_means_no():
    x = np.linspace(-1, 1, 64, dtype=np.float32)[:, None]
    model = ortlab.toys.mlp([1, 1])
    session = ortlab.Session(model, "bce", ortlab.optim.Adam(0.1))
    session.fit((x, np.where(x[:, 0] > 0, "yes", "no")), epochs=20)
    assert model.classes == ["no", "yes"]
    assert session.predict(x[:1]) < 0 < session.predict(x[-1:])
