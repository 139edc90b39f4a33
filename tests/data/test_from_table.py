"""A raw table becomes a file that takes raw rows. The oracles are pandas, NumPy and a plain session."""

import copy
import pickle

import numpy as np
import onnx
import pandas as pd
import pytest

import ortlab
from chromium_driver import served, unpack_from_npm
from support import run_plain

pytestmark = pytest.mark.filterwarnings("ignore:These columns are left out")


def flats(rows=240, seed=0):
    random = np.random.default_rng(seed)
    day = pd.Timestamp("2023-01-01") + pd.to_timedelta(random.integers(0, 700 * 24, rows), "h")
    frame = pd.DataFrame(
        {
            "flat_id": np.arange(rows) + 5000,
            "area (m²)": random.normal(70, 20, rows).round(1),
            "income": random.normal(5e4, 1e4, rows).round(),
            "town": random.choice(["Oslo", "Lima", "Bern"], rows),
            "lift": random.choice(["yes", "no"], rows),
            "listed": day.strftime("%d.%m.%Y %H:%M"),
            "note": [f"a flat that is number {at}" for at in range(rows)],
        }
    )
    rent = 9e3 * frame["area (m²)"] + 2e5 * (frame.town == "Oslo") + 1e5 * (frame.lift == "yes")
    for name in ("income", "town", "listed"):
        frame.loc[random.random(rows) < (0.02 if name == "town" else 0.1), name] = np.nan
    return frame.assign(rent=rent + random.normal(0, 1e4, rows))


def raw_feeds(model, frame):
    """As someone would make them who has only the file."""
    names = {each.input: each.name for each in model.preprocessor.preparation.columns}
    columns = {port: frame[names[port]] for port in model.inputs}
    return {
        port: (each.to_numpy("f") if each.dtype.kind in "bif" else each.fillna("").to_numpy(object))[:, None]
        for port, each in columns.items()
    }


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flats")
    flats().to_csv(folder / "flats.csv", index=False)
    train, validation = ortlab.read_data(folder / "flats.csv", target="rent")
    with pytest.warns(UserWarning, match=r"'flat_id' \(an id\), 'note' \(free text\)"):
        session = ortlab.Session(ortlab.from_table(train), threads=1)
    session.fit(train, epochs=25)
    session.model.save(folder / "flats.onnx")
    return session, train, validation, folder / "flats.onnx"


def test_a_target_in_real_units_is_learned_and_reported_in_them(tuned):
    session, train, (x, y), _ = tuned
    errors, scores = session.predict(x)[:, 0] - y, session.evaluate((x, y))
    assert np.mean(errors**2) < 0.15 * y.var()
    assert scores["mae"] == pytest.approx(np.abs(errors).mean(), rel=1e-4)
    assert scores["loss"] == pytest.approx(np.mean(errors**2) / train[1].var(), rel=1e-4)


def test_the_saved_file_takes_raw_columns(tuned):
    session, _, _, path = tuned
    later = flats(20, seed=1)
    later.loc[0, "town"], later.loc[1, "lift"], later.loc[2, "listed"] = "Rome", "YES", "2024-02-29"
    onnx.checker.check_model(path, full_check=True)
    assert list(session.model.inputs) == ["area__m²_", "income", "town", "lift", "listed"]
    np.testing.assert_allclose(
        run_plain(path, **raw_feeds(session.model, later))[0], session.predict(later), 1e-5
    )
    gaps = later.assign(income=np.nan, town=None, lift=None, listed=None)
    np.testing.assert_allclose(
        run_plain(path, **raw_feeds(session.model, gaps))[0], session.predict(gaps), 1e-5
    )


def test_only_the_layers_learn_also_in_the_saved_file(tuned):
    layers = [f"{name}.{role}" for name in ("hidden1", "hidden2", "head") for role in ("weight", "bias")]
    assert tuned[0].model.trainable == ortlab.load(tuned[3]).unfreeze().trainable == layers


def test_the_features_are_those_of_the_training_rows(tuned):
    session, (frame, _), (later, _), _ = tuned
    found = session.model.intermediates(later, "/columns/Concat")["/columns/Concat"]
    known, income = (each.income.fillna(frame.income.median()) for each in (frame, later))
    np.testing.assert_allclose(
        found[:, 1], 3 * np.arcsinh((income - known.mean()) / known.std(ddof=0) / 3), atol=1e-5
    )
    np.testing.assert_array_equal(found[:, 2], later.income.isna())
    np.testing.assert_array_equal(
        found[:, 3:7], later.town.fillna("").to_numpy()[:, None] == ["", "Bern", "Lima", "Oslo"]
    )
    moments = pd.to_datetime(later.listed, format="%d.%m.%Y %H:%M")
    dated = moments.notna().to_numpy()
    np.testing.assert_array_equal(found[dated, 14:21].argmax(1), (moments[dated].dt.weekday + 4) % 7)
    np.testing.assert_array_equal(found[dated, 21:45].argmax(1), moments[dated].dt.hour)
    np.testing.assert_array_equal(found[:, 45], ~dated)


def test_the_record_goes_with_the_model_and_reads_any_later_table(tuned, tmp_path):
    session, _, _, path = tuned
    later = flats(9, seed=2)
    expected = session.predict(later)
    later.iloc[:, ::-1].rename(columns=str.upper).to_csv(
        tmp_path / "later.csv", sep=";", decimal=",", index=False
    )
    session.save(tmp_path / "run")
    models = ortlab.load(path), copy.deepcopy(session.model), pickle.loads(pickle.dumps(session.model))
    for other in (ortlab.Session.load(tmp_path / "run"), *map(ortlab.Session, models)):
        assert other.model.preprocessor == session.model.preprocessor
    (x, y), _ = ortlab.read_data(tmp_path / "later.csv", other.model, holdout=0)
    np.testing.assert_allclose(y, later.rent)
    as_typed = later.iloc[0].fillna("").astype(str).to_dict()
    for rows in (x, later.to_dict("records"), later.to_dict("list"), later.iloc[0], as_typed):
        found = other.predict(rows)
        np.testing.assert_allclose(found, expected[: len(found)], 1e-5)
    np.testing.assert_allclose(ortlab.Predictor(path)(later), expected, 1e-5)
    with pytest.raises(ortlab.DataError, match="lacks the column 'town'"):
        session.predict(later.drop(columns="town"))
    with pytest.raises(ortlab.DataError, match="row 0: the column 'income' holds 'lots'"):
        session.predict(as_typed | {"income": "lots"})


def test_the_record_shows_each_column(tuned):
    shown = [" ".join(line.split()) for line in repr(tuned[0].model.preprocessor).splitlines()]
    assert "town category one-hot over 3: 'Bern', 'Lima', 'Oslo', and a gap" in shown
    assert "flat_id unused an id" in shown and "lift yes/no one-hot over no and yes" in shown


@pytest.mark.parametrize("form", ["%m/%d/%y", "%Y/%m/%d", "%d-%m-%Y %H:%M:%S", "%Y-%m-%dT%H:%MZ", "%Y-%m"])
def test_the_graph_reads_dates_as_the_training_file_wrote_them(form, tmp_path):
    days = pd.Series(pd.date_range("1996-01-17", periods=24, freq="4801h")).dt.strftime(form)
    model = ortlab.from_table((days.to_frame("day"), np.arange(24.0) / 7), hidden=[])
    model.save(tmp_path / "m.onnx")
    expected = ortlab.Predictor(model)({"day": pd.to_datetime(days, format=form)})
    np.testing.assert_allclose(
        run_plain(tmp_path / "m.onnx", day=days.to_numpy(object)[:, None])[0], expected, 1e-5
    )


def test_columns_whose_names_are_alike_stay_apart():
    names = ["a b", "a_b", "a-b", "logits", "", "label"]
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(9, 6)), columns=names)
    session = ortlab.Session(ortlab.from_table((frame, ["u", "v", "w"] * 3)), threads=1)
    feeds = {
        port: frame[[name]].to_numpy("f") for port, name in zip(session.model.inputs, names, strict=True)
    }
    np.testing.assert_array_equal(session.predict(frame.iloc[:, ::-1]), session.predict(feeds))
    with pytest.raises(ortlab.DataError, match="lacks the column 'a b'"):
        session.predict(frame.drop(columns=["a b", "a-b"]))


def test_kinds_correct_the_decisions():
    frame = pd.DataFrame({"zip": [10, 20] * 9, "day": ["01/02/2024", "03/02/2024"] * 9, "a": range(18)})
    grades = pd.Series([3, 5, 8] * 6, name="grade")
    with pytest.warns(UserWarning, match="fit both m/d/y and d/m/y"), pytest.warns(match="taken for classes"):
        assert ortlab.from_table((frame, grades)).classes == ["3", "5", "8"]
    kinds = {"zip": "category", "day": "day-first date", "a": "unused", "grade": "number"}
    model = ortlab.from_table((frame, grades), kinds=kinds)
    assert list(model.outputs) == ["prediction"]
    feeds = model.preprocessor.preparation({"zip": 20.0, "day": "03/02/2024"})
    assert {name: each.item() for name, each in feeds.items()} == {"zip": "20", "day": "2024-02-03T00:00"}
    with pytest.raises(ortlab.UsageError, match="one of 'number'"):
        ortlab.from_table((frame, grades > 3), kinds={"a": "text"})


@pytest.mark.filterwarnings("ignore:The target")
def test_numbered_classes_keep_their_meaning_in_a_table_that_lacks_some():
    frame = pd.DataFrame(
        {"a": np.repeat([0.0, 5, 9], 20) + np.arange(60) / 99, "class": np.repeat([1, 2, 10], 20)}
    )
    train, _ = ortlab.read_data(frame, holdout=0)
    session = ortlab.Session(ortlab.from_table(train), threads=1)
    session.fit(train, epochs=30)
    later = frame[:40]
    assert session.model.classes == ["1", "2", "10"]
    for data in ((later, later["class"]), ortlab.read_data(later, session.model, holdout=0)[0]):
        assert session.evaluate(data)["accuracy"] == 1


@pytest.mark.filterwarnings("ignore:.*lists of the labels")
@pytest.mark.parametrize("target", [["big", "red"], "tags"])
def test_several_labels_go_from_the_table_to_classify(target):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"size": random.choice([1, 2, 900, 950], 160), "hue": random.choice(["r", "g"], 160)}
    )
    big, red = frame["size"] > 500, frame.hue == "r"
    tags = (big.map({True: "big;", False: ""}) + red.map({True: "red", False: ""})).str.rstrip(";")
    frame = (
        frame.assign(tags=tags)
        if target == "tags"
        else frame.assign(big=big * 1, red=np.where(red, "yes", "no"))
    )
    train, _ = ortlab.read_data(frame, target=target)
    session = ortlab.Session(ortlab.from_table(train), threads=1)
    session.fit(train, epochs=15)
    both, neither = ortlab.Predictor(session.model).classify(
        [{"size": 920, "hue": "r"}, {"size": 1, "hue": "g"}], 2
    )
    assert isinstance(session.loss, ortlab.losses.BCE) and {each["label"] for each in both} == {"big", "red"}
    assert min(each["score"] for each in both) > 0.8 > 0.2 > max(each["score"] for each in neither)
    later = frame[~big].iloc[:, ::-1]
    test, _ = ortlab.read_data(later, session.model, target if target == "tags" else target[::-1], holdout=0)
    assert len(test[1]) == len(later) and session.evaluate(test)["accuracy"] == 1


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (["a"] * 30, "nothing to learn"),
        ([f"n{at}" for at in range(30)], "looks like an id"),
        ([1.5] * 3, "has 3"),
    ],
)
def test_a_target_that_cannot_be_learned(target, message):
    with pytest.raises(ortlab.DataError, match=message):
        ortlab.from_table((pd.DataFrame({"a": np.arange(30) % 7}), target))


RUN = """async (columns) => {
    const ort = await import("./package/dist/ort.wasm.min.mjs");
    const session = await ort.InferenceSession.create("./flats.onnx");
    const tensor = ([type, cells]) => new ort.Tensor(type, cells, [cells.length, 1]);
    const feeds = Object.fromEntries(Object.entries(columns).map(([name, column]) => [name, tensor(column)]));
    return Array.from((await session.run(feeds)).prediction.data);
}"""


@pytest.mark.slow
def test_the_saved_file_takes_raw_columns_in_a_browser(tuned):
    session, _, _, path = tuned
    later = flats(40, seed=1).replace({"town": {"Lima": "Rome"}})
    unpack_from_npm("onnxruntime-web", path.parent)
    feeds = raw_feeds(session.model, later)
    columns = {
        name: ["string" if x.dtype == object else "float32", x[:, 0].tolist()] for name, x in feeds.items()
    }
    with served(path.parent) as (page, home):
        page.goto(home)
        np.testing.assert_allclose(page.evaluate(RUN, columns), session.predict(later)[:, 0], 1e-5)
