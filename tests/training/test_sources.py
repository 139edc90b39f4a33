"""Loaders, data sets and dict batches. The oracle is the same run on whole arrays."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

import ortlab
from support import StopAt, assert_same, graph, mlp, normal, points, run_plain, weights

X, Y = points()
IDS = np.random.default_rng(0).integers(1, 9, (12, 5))
MASK = (np.arange(5) < 2 + np.arange(12)[:, None] % 4).astype(np.int64)
LABELS = np.arange(12) % 3


def session(model=None, **settings):
    return ortlab.Session(model or mlp(), **settings, threads=1)


def encoder(masked=True):
    pooled = "h = Mul(e, m)" if masked else "h = Identity(e)"
    text = f"""g (int64[n, t] input_ids, int64[n, t] attention_mask, int64[n, t] token_type_ids)
        => (float[n, 3] logits) {{
        ids = Add(input_ids, token_type_ids)  e = Gather(table, ids)
        c = Cast<to=1>(attention_mask)  m = Unsqueeze(c, last)  {pooled}
        s = ReduceSum<keepdims=0>(h, time)  logits = MatMul(s, w) }}"""
    return ortlab.load(graph(text, table=normal(9, 4), w=normal(4, 3), last=[2], time=[1]))


class Indexed:
    """It refills one buffer."""

    buffer = np.empty(4, np.float32)

    def __len__(self):
        return len(X)

    def __getitem__(self, row):
        self.buffer[:] = X[row]
        return self.buffer, int(Y[row])


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


TENSORS = TensorDataset(torch.tensor(X), torch.tensor(Y))


@pytest.mark.parametrize(
    "dataset", [TENSORS, Subset(TENSORS, range(48)), Indexed()], ids=lambda d: type(d).__name__
)
def test_a_data_set_is_shuffled_and_cut_as_arrays_are(dataset):
    trainer, settings = session(), {"epochs": 2, "batch_size": 20}
    assert trainer.fit(dataset, dataset, **settings) == session().fit((X, Y), (X, Y), **settings)
    np.testing.assert_allclose(trainer.predict(dataset), trainer.predict(X), atol=1e-6)


def test_a_stream_may_give_samples_or_batches():
    expected = session().fit((X, Y), batch_size=20, shuffle=False)
    assert session().fit(Stream(TENSORS), batch_size=20) == expected
    assert session().fit(Stream(DataLoader(TENSORS, 20))) == expected


def test_predict_takes_a_loader():
    trainer, loader = session(), DataLoader(TENSORS, 20)
    for given in (
        loader,
        list(loader),
        DataLoader(X, 7),
        np.array_split(X, 3),
        ({"x": x, "labels": y} for x, y in loader),
    ):
        np.testing.assert_allclose(trainer.predict(given), trainer.predict(X), atol=1e-6)
    np.testing.assert_array_equal(trainer.predict(list(X)), trainer.predict(X))


def test_dict_batches_with_labels_and_spare_keys():
    batch = {
        "input_ids": IDS,
        "attention_mask": MASK,
        "labels": LABELS,
        "length": MASK.sum(1),
        "text": ["a"] * 12,
    }
    expected = session(encoder()).step((IDS, MASK, 0 * IDS), LABELS)
    assert session(encoder()).step(batch) == expected == session(encoder()).fit([batch]).loss[0]
    assert session(encoder()).fit(batch, shuffle=False).loss == [expected]
    assert session(encoder()).predict(batch).shape == (12, 3)


def test_a_hugging_face_data_set_is_padded_unless_that_changes_the_output():
    import datasets

    texts = {
        "input_ids": [ids[:n].tolist() for ids, n in zip(IDS, MASK.sum(1), strict=True)],
        "attention_mask": [[1] * n for n in MASK.sum(1)],
    }
    dataset = datasets.Dataset.from_dict(texts | {"label": LABELS, "text": ["a"] * 12})
    expected = session(encoder()).fit(((IDS, MASK, 0 * IDS), LABELS), batch_size=5).loss
    for form in (dataset, dataset.with_format("torch")):
        assert session(encoder()).fit(form, batch_size=5).loss == pytest.approx(expected)
    assert session(encoder()).predict(dataset.to_iterable_dataset()).shape == (12, 3)
    with pytest.raises(ortlab.DataError, match="Pad them with the tokenizer"):
        session(encoder(masked=False)).fit(dataset)
    with pytest.raises(ortlab.DataError, match=r"data\['train'\]"):
        session(encoder()).fit(datasets.DatasetDict(train=dataset))


def test_a_negative_token_id_gets_a_warning_also_after_good_batches():
    trainer = session(
        ortlab.load(
            graph("g (int64[n] ids) => (float[n, 3] y) { y = Gather(table, ids) }", table=normal(5, 3))
        )
    )
    trainer.step(np.array([1, 2]), np.array([0, 1]))
    with pytest.warns(UserWarning, match="'ids' holds a negative token id"):
        trainer.step(np.array([1, -1]), np.array([0, 1]))


@pytest.mark.parametrize("arguments", [(X, Y), (X.tolist(), Y.tolist()), ((X,), torch.tensor(Y)), (X,)])
def test_scikit_learns_call_is_told_the_right_one(arguments):
    with pytest.raises(ortlab.DataError, match=r"fit\(\(x, y\)\)"):
        session().fit(*arguments)


def test_a_loader_may_refill_one_buffer():
    def batches():
        x, y = np.empty((16, 4), np.float32), np.empty(16, np.int64)
        for at in (0, 16, 32):
            x[:], y[:] = X[at : at + 16], Y[at : at + 16]
            yield x, y

    def run(validation):
        metrics = {"own": lambda output, target: output[np.arange(len(target)), target].mean()}
        return session(metrics=metrics).fit((X, Y), validation, epochs=2, batch_size=16)

    assert run(batches()) == run((X, Y))


@pytest.mark.parametrize("form", ["float64", "frame", "torch"])
def test_a_callback_may_change_the_data_in_place(form):
    import pandas as pd

    def run(x):
        def flip(_):
            x[:] = -x

        return session().fit((x, Y), (x, Y), epochs=3, callbacks=flip)

    make = {"float64": np.float64, "frame": lambda x: pd.DataFrame(np.float64(x)), "torch": torch.tensor}[
        form
    ]
    assert run(make(X)) == run(X.copy())


FORMS = {
    "arrays": lambda x, y: (x, y),
    "list": lambda x, y: list(zip(np.split(x, 6), np.split(y, 6), strict=True)),
    "loader": lambda x, y: DataLoader(TensorDataset(torch.from_numpy(x), torch.from_numpy(y)), 8),
    "data set": lambda x, y: TensorDataset(torch.from_numpy(x), torch.from_numpy(y)),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_broken_epoch_is_finished_only_on_the_same_data(form, tmp_path):
    x, settings = X.copy(), {"batch_size": 8, "shuffle": False}
    data, trainer, unbroken = FORMS[form](x, Y), session(), session()
    trainer.fit(data, **settings, callbacks=StopAt(4))
    trainer.save(tmp_path / "s")
    loaded = ortlab.Session.load(tmp_path / "s")
    assert loaded.fit(FORMS[form](X.copy(), Y), **settings) == unbroken.fit(data, **settings)
    assert_same(weights(loaded.model), weights(unbroken.model))
    x[47 if form in ("arrays", "list") else 30, 2] += 1
    assert len(trainer.fit(data, **settings).loss) == 4 + 6


def test_samples_are_cut_along_their_own_axis():
    text = """g (float[t, n, 3] x, float[1, n, 4] state) => (float[t, n, 2] y) {
        steps, last = GRU<hidden_size=4>(x, w, r, "", "", state)
        h = Squeeze(steps, one)  y = MatMul(h, v) }"""
    proto = graph(text, w=normal(1, 12, 3), r=normal(1, 12, 4), v=normal(4, 2), one=[1])
    x, state = normal(10, 10, 3), normal(1, 10, 4)
    (y,) = run_plain(proto, x=x, state=state)
    still = {
        "optimizer": ortlab.optim.SGD(0),
        "metrics": {"gap": lambda a, b: np.abs(a - y).max() + np.abs(b - y).max()},
    }
    results = session(ortlab.load(proto), loss="mse", **still).fit(
        ((x, state), y), ((x, state), y), batch_size=4
    )
    assert max(results.loss) < 1e-10 and results.epochs[0]["val_gap"] < 1e-5
    trainer = session(ortlab.load(proto), loss=ortlab.losses.CrossEntropy(class_axis=-1))
    assert trainer.evaluate(((x, state), y.argmax(-1)), batch_size=4)["accuracy"] == 1
    halves = [(x[:, :4], state[:, :4]), (x[:, 4:], state[:, 4:])]
    np.testing.assert_allclose(trainer.predict(iter(halves)), y, atol=1e-6)


def test_a_loss_that_is_assigned_in_mid_epoch_counts_from_the_next_step():
    class Switch(ortlab.Callback):
        def on_step(self, session):
            if len(session.history.loss) == 2:
                session.loss = ortlab.losses.CrossEntropy(scale=3)

    ours, plain = (
        session(optimizer=ortlab.optim.SGD(0)).fit((X, Y), (X, Y), batch_size=8, callbacks=callbacks)
        for callbacks in (Switch(), None)
    )
    assert ours.loss == pytest.approx(np.multiply(plain.loss, [1, 1, 3, 3, 3, 3]))
    assert ours.epochs[0]["val_loss"] == pytest.approx(3 * plain.epochs[0]["val_loss"])
