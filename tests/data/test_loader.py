"""The loader's orders and shares, and what goes with a row: its weight, a ragged target, its pair."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import ortlab
from ortlab.data.loader import Indexed, Loader, Share, row_numbers
from ortlab.data.preprocessor import TargetInfo
from support import graph, mlp, normal, points

X, Y = points()


class Numbers(Indexed):
    def __init__(self, count, read_ahead=False):
        self.count, self.read_ahead, self.taken = count, read_ahead, 0

    def __len__(self):
        return self.count

    def take(self, rows, seed=None):
        self.taken += 1
        return row_numbers(rows).tolist()


def contents(batches):
    return [batch.content if batch else [] for batch in batches]


def still(loss="cross_entropy", model=None):
    return ortlab.Session(model or mlp(), loss, ortlab.optim.SGD(0), threads=1)


def test_each_epoch_of_a_fit_has_its_own_order_from_the_seed():
    each = still().report((X, Y)).losses
    losses = np.reshape(still().fit((X, Y), epochs=3, batch_size=8).loss, (3, 6))
    for epoch, found in enumerate(losses):
        order = np.random.default_rng([0, epoch]).permutation(48)
        np.testing.assert_allclose(found, each[order].reshape(6, 8).mean(1), rtol=1e-5)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.integers(1, 30), st.integers(1, 9), st.integers(2, 4), st.booleans(), st.booleans())
def test_the_ranks_shares_make_up_each_batch(rows, size, ranks, full_only, streamed):
    def loader(share):
        data = range(rows) if streamed else Numbers(rows)
        return Loader(data, size, shuffle=True, full_only=full_only, share=share)

    alone, loaders = contents(loader(Share()).epoch(3, 1)), [loader(Share(r, ranks)) for r in range(ranks)]
    steps = list(zip(*(contents(each.epoch(3, 1)) for each in loaders), strict=True))
    if full_only:
        assert [part for step in steps for part in step if part] == alone
    else:
        assert [[row for part in step for row in part] for step in steps] == alone
    assert streamed or {each.count for each in loaders} == {len(steps)}
    once = [row for each in loaders for raw in each.whole() for row in raw.content[:: raw.repeats]]
    assert sorted(once) == list(range(rows))


@given(st.lists(st.integers(1, 300), min_size=1, max_size=40), st.integers(2, 5))
def test_the_ranks_get_texts_of_about_equal_length_in_all(lengths, ranks):
    data = Numbers(len(lengths))
    data.lengths = np.array(lengths).take
    shares = [contents(Loader(data, 40, share=Share(r, ranks)).epoch(0, 0))[0] for r in range(ranks)]
    assert sorted(row for share in shares for row in share) == list(range(len(lengths)))
    assert np.ptp([sum(lengths[row] for row in share) for share in shares]) <= max(lengths)


def test_reading_ahead_keeps_the_order_and_stays_close():
    data = Numbers(400, read_ahead=True)
    batches = Loader(data, 4, shuffle=True).epoch(0, 0, skip=2)
    first = next(batches)
    assert data.taken <= 3
    assert contents([first, *batches]) == contents(Loader(Numbers(400), 4, shuffle=True).epoch(0, 0))[2:]


def test_data_that_shuffles_by_itself_is_told_the_epoch():
    tensors = TensorDataset(torch.tensor(X), torch.tensor(Y))
    loader = DataLoader(tensors, 8, sampler=DistributedSampler(tensors, num_replicas=1, rank=0))
    first, second = np.reshape(still().fit(loader, epochs=2).loss, (2, 6))
    assert sorted(first) != pytest.approx(sorted(second))


@pytest.mark.slow
def test_hugging_face_data_sets_reshuffle_and_come_in_any_format():
    import datasets

    rows = datasets.Dataset.from_dict({"x": X, "label": Y})
    stream = rows.to_iterable_dataset(num_shards=4)
    first, second = np.reshape(still().fit(stream.shuffle(seed=0), epochs=2, batch_size=8).loss, (2, 6))
    assert sorted(first) != pytest.approx(sorted(second))
    expected = still().fit((X, Y), batch_size=8, shuffle=False).loss
    for data in (rows, stream):
        for form in ("pandas", "polars", "arrow"):
            found = still().fit(data.with_format(form), batch_size=8, shuffle=False).loss
            assert found == pytest.approx(expected)


@pytest.mark.parametrize("form", ["dict", "pair", "samples", "batches"])
def test_a_weight_stays_with_its_row(form):
    weight, each = np.linspace(0.1, 3, 48), still().report((X, Y)).losses
    whole = {"x": X, "labels": Y, "sample_weight": weight}
    order = np.random.default_rng([0, 0]).permutation(48).reshape(6, 8)

    class Samples:
        def __len__(self):
            return 48

        def __getitem__(self, row):
            return {key: part[row] for key, part in whole.items()}

    data = {
        "dict": whole,
        "pair": ({"x": X, "sample_weight": weight}, Y),
        "samples": Samples(),
        "batches": [Samples()[rows] for rows in order],
    }[form]
    expected = np.average(each[order], 1, weight[order])
    np.testing.assert_allclose(still().fit(data, batch_size=8).loss, expected, rtol=1e-5)
    np.testing.assert_array_equal(still().predict(whole), still().predict(X))


@pytest.mark.parametrize("form", ["lists", "dicts", "samples"])
def test_a_ragged_target_stays_with_its_row(form):
    x = np.repeat(np.arange(9, dtype=np.float32)[:, None], 2, 1)
    target = [[row] * (row % 3 + 1) for row in range(9)]
    model = ortlab.load(graph("g (float[n, 2] x) => (float[n, 2] y) { y = Mul(x, w) }", w=np.ones(2, "f")))

    def gap(output, rows):
        rows = [row["boxes"] for row in rows] if form == "dicts" else rows
        assert all(len(row) == row[0] % 3 + 1 for row in rows)
        return sum((own[0] - row[0]).abs() + 1 for own, row in zip(output, rows, strict=True)) / len(rows)

    class Samples:
        def __len__(self):
            return 9

        def __getitem__(self, row):
            return x[row], torch.tensor(target[row])

    data = {"lists": (x, target), "dicts": (x, [{"boxes": row} for row in target]), "samples": Samples()}
    assert still(gap, model).fit(data[form], batch_size=4).loss == [1, 1, 1]


def test_pairs_are_shuffled_together():
    queries, passages = X, X + normal(48, 4, seed=1) / 10
    session = still(ortlab.losses.InBatchNegatives(temperature=0.5))
    order = np.random.default_rng([0, 0]).permutation(48).reshape(3, 16)
    a, b = (
        torch.nn.functional.normalize(torch.tensor(session.predict(each))) for each in (queries, passages)
    )
    expected = [
        torch.nn.functional.cross_entropy(2 * a[rows] @ b[rows].T, torch.arange(16)).item() for rows in order
    ]
    for data in ((queries, passages), TensorDataset(torch.tensor(queries), torch.tensor(passages))):
        session = still(session.loss)
        np.testing.assert_allclose(session.fit(data, batch_size=16).loss, expected, rtol=1e-4)
    assert session.step(queries[order[0]], passages[order[0]]) == pytest.approx(expected[0], rel=1e-4)


def test_several_names_in_a_row_are_its_labels():
    names = [["a", "c"], [], {"b"}, ("a",)]
    hot = np.float32([[1, 0, 1], [0, 0, 0], [0, 1, 0], [1, 0, 0]])
    session = still("bce")
    assert session.fit((X[:4], names)).loss == still("bce").fit((X[:4], hot)).loss
    assert session.model.classes == ["a", "b", "c"]


def test_numbers_are_names_where_a_table_made_them_so():
    model = mlp()
    model.classes, model.core.preprocessor.target = ["1", "2", "3"], TargetInfo("classes")
    session, low = still(model=model), Y % 2
    expected = still().step(X, low)
    assert [session.step(X, low + 1) for _ in range(2)] == [expected] * 2
    with pytest.raises(ortlab.DataError, match="label '0'"):
        session.step(X, low)


def test_whole_arrays_are_checked_once(monkeypatch):
    session, checks = still(), []
    for module in ("base.arrays", "data.encoder"):
        monkeypatch.setattr(
            f"ortlab.{module}.surely_finite", lambda array: checks.append(array.shape) or True
        )
    session.fit((X.astype(np.float64), Y.astype(np.int32)), epochs=20, batch_size=8)
    assert 0 < len(checks) < 10


def test_equal_shapes_for_another_output_are_another_batch():
    text = "g (float[n, 4] x) => (float[n, 4] a, float[n, 4] b) { a = Mul(x, w)  b = Neg(a) }"
    session = still("mse", ortlab.load(graph(text, w=np.ones(4, "f"))))
    assert [session.step(X, {name: X}) > 0 for name in "aabba"] == [False, False, True, True, False]
    with pytest.raises(ortlab.UsageError, match="Say which"):
        session.step(X, X)
