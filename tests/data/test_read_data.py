import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import ortlab
from support import graph, normal

CLEAN = """length,width,weight,species
5.1,3.5,1400.5,setosa
4.9,-3.0,1250,setosa
7.0,3.2,4700.25,versicolor
6.4,0.2,45,virginica
"""
X = np.float32([[5.1, 3.5, 1400.5], [4.9, -3, 1250], [7, 3.2, 4700.25], [6.4, 0.2, 45]])
Y = ["setosa", "setosa", "versicolor", "virginica"]
LINES = CLEAN.splitlines()
pytestmark = pytest.mark.filterwarnings("ignore:The values of", "ignore:.* is left out")


def by_line(change):
    return "\n".join(change(at, line) for at, line in enumerate(LINES))


@pytest.fixture(scope="module")
def model():
    return ortlab.toys.mlp([3, 3])


def read(folder, text, model, **options):
    (path := folder / "Data.CSV").write_bytes(text if isinstance(text, bytes) else text.encode())
    return ortlab.read_data(path, model, holdout=0, **options)


SAVED_AS = {
    "clean": CLEAN,
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "german": CLEAN.replace(",", ";").replace(".", ",").replace("1250", "1.250"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", " , "),
    "title": "Flowers, measured in May\n,,,\n\n" + CLEAN + ",,,\n\n",
    "no header": "\n".join(LINES[1:]),
    "index": by_line(lambda at, line: f"{at - 1 if at else ''},{line}"),
    "id": by_line(lambda at, line: f"{at or 'Id'},{line}"),
    "target first": by_line(lambda at, line: ",".join(np.roll(line.split(","), 1))),
    "trailing comma": CLEAN.replace("\n", ",\n"),
    "thousands": CLEAN.replace("1400.5", '"1,400.5"').replace("1250", '"1,250"'),
    "counted header": CLEAN.replace(LINES[0], "0,1,2,3"),
}


@pytest.mark.filterwarnings("ignore:The target is taken to be 'species'")
@pytest.mark.parametrize("form", SAVED_AS)
def test_a_csv_file_as_people_save_it(form, model, tmp_path):
    (x, y), validation = read(tmp_path, SAVED_AS[form], model)
    np.testing.assert_array_equal(x, X)
    assert y.tolist() == Y and validation is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("4.9", ""), "line 3: the column 'length' has no value"),
        (CLEAN.replace("4.9", "about 5"), "line 3: the column 'length' holds 'about 5'"),
        (CLEAN.replace("4.9,", ""), "line 3: it has 3 cells"),
        (CLEAN.replace("1250,setosa", "1250,Setosa"), "line 3: .*'Setosa', and earlier 'setosa'"),
        (CLEAN.replace("width", "length"), "more than one column named 'length'"),
        (CLEAN.replace("4.9", '"4.9'), "line 5: it has 1 cells"),
        ("a;b;c;y\n1,234;2;3;0\n5,678;2;3;1", "line 2: .*'1,234', which can be read in two ways"),
        ("a,b,y\n1,2,0\n3,4,1", "2 values in each row .* takes 3"),
        (LINES[0], "has no rows"),
    ],
)
def test_a_faulty_file_is_refused_with_the_place(text, message, model, tmp_path):
    with pytest.raises(ortlab.Error, match=message):
        read(tmp_path, text, model)


def test_options_settle_what_is_in_doubt(model, tmp_path):
    text = "a;b;c;d;y\n1,234;2;3;4;0\n5,678;2;3;4;1"
    for mark, first in ((",", 1.234), (".", 1234)):
        (x, y), _ = read(tmp_path, text, model, decimal=mark, columns=["D", "a", "b"], target="Y")
        assert x[0].tolist() == pytest.approx([4, first, 2]) and y.tolist() == [0, 1]


def test_a_second_file_keeps_the_order_of_columns_and_classes(tmp_path):
    session = ortlab.Session(ortlab.toys.mlp([3, 3]))
    session.fit(first := read(tmp_path, CLEAN, session.model)[0])
    second = "Weight,LENGTH,width,species\n45,6.4,0.2,virginica"
    alone = session.evaluate(read(tmp_path, second, session.model)[0])["loss"]
    assert alone == pytest.approx(session.report(first).losses[3], rel=1e-5)


@pytest.mark.parametrize("classes", [["1", "2", "3"], ["1", "2", "other"]])
def test_a_file_that_lacks_a_class_does_not_shift_the_others(classes, tmp_path):
    model = ortlab.toys.mlp([1, 3])
    read(tmp_path, "a,y\n" + "".join(f"1,{name}\n" for name in classes), model)
    (_, y), _ = read(tmp_path, "a,y\n1,2\n1,1\n", model)
    assert model.classes == classes and y.tolist() == ["2", "1"]


@pytest.mark.parametrize(
    ("labels", "width", "expected"),
    [
        ("0 1 2", 3, [0, 1, 2]),
        ("0.0 1.0 2.0", 3, [0, 1, 2]),
        ("1 2 3", 3, ["1", "2", "3"]),
        ("0 1 2", 2, [0, 1, 2]),
        ("1 2 30", 1, [1.0, 2.0, 30.0]),
    ],
)
def test_numbers_are_indices_names_or_values(labels, width, expected, tmp_path):
    text = "a,y\n" + "\n".join(f"1,{label}" for label in labels.split())
    (_, y), _ = read(tmp_path, text, ortlab.toys.mlp([1, width]))
    assert repr(y.tolist()) == repr(expected)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 40), min_size=3, max_size=3), st.floats(0.05, 0.5), st.integers(0, 9))
def test_the_split_is_whole_seeded_and_even_by_class(model, sizes, holdout, seed):
    labels = np.repeat([0, 1, 2], sizes)
    data = np.arange(len(labels), dtype=np.float32).repeat(3).reshape(-1, 3), labels
    (x, y), (held_x, held_y) = ortlab.read_data(data, model, holdout=holdout, seed=seed)
    rows = np.concatenate([x[:, 0], held_x[:, 0]]).astype(int)
    assert sorted(rows) == list(range(len(labels))) and labels[rows].tolist() == [*y, *held_y]
    assert len(held_y) == max(round(holdout * len(labels)), 1)
    assert np.abs(np.bincount(held_y, minlength=3) - holdout * np.array(sizes)).max() <= 2
    assert set(y) == {0, 1, 2} or len(y) < 3
    np.testing.assert_array_equal(ortlab.read_data(data, model, holdout=holdout, seed=seed)[0][0], x)


def test_parquet_and_frames(model, tmp_path):
    pandas, _ = pytest.importorskip("pandas"), pytest.importorskip("pyarrow")
    frame = pandas.DataFrame(X, columns=list("abc"), index=[7, 3, 9, 1]).assign(kind=pandas.Categorical(Y))
    frame.to_parquet(tmp_path / "flat.parquet")
    pandas.DataFrame({"label": Y, "vector": list(X)}).to_parquet(tmp_path / "lists.parquet")
    for source in (frame, tmp_path / "flat.parquet", tmp_path / "lists.parquet"):
        (x, y), _ = ortlab.read_data(source, model, holdout=0)
        assert (x == X).all() and y.tolist() == Y


def test_columns_go_to_the_inputs_of_their_name(tmp_path):
    text = """g (float[n, 1] b_cm, float[n, 1] a) => (float[n, 2] y) {
        c = Concat<axis=1>(a, b_cm)  y = Mul(c, w) }"""
    (x, y), _ = read(tmp_path, "y,A,spare,b (cm)\n0,1,9,2\n1,3,9,4", ortlab.load(graph(text, w=normal(2))))
    assert {name: each.tolist() for name, each in x.items()} == {"b_cm": [[2], [4]], "a": [[1], [3]]}
    assert y.tolist() == [0, 1]


def image_model(shape):
    text = f"""g (float[n, {shape}] x) => (float[n, 2] y) {{
        f = Flatten(x)  m = ReduceMean(f, axes)  y = Mul(m, w) }}"""
    return ortlab.load(graph(text, w=normal(2), axes=np.array([1])))


def test_npz_with_its_own_split_and_no_pickles(tmp_path):
    x, y, model = normal(9, 4, 4), np.arange(9) % 2, image_model("1, 4, 4")
    np.savez(tmp_path / "a.npz", x_train=x[:6], y_train=y[:6], x_test=x[6:], y_test=y[6:])
    train, validation = ortlab.read_data(tmp_path / "a.npz", model)
    assert (train[0] == x[:6, None]).all() and (validation[0] == x[6:, None]).all()
    np.savez(tmp_path / "b.npz", y, x.reshape(9, 16))
    assert (ortlab.read_data(tmp_path / "b.npz", model, holdout=0)[0][0] == x[:, None]).all()
    np.savez(tmp_path / "c.npz", x=x, y=np.array([{}] * 9))
    with pytest.raises(ortlab.FileError, match="arrays of numbers or text"):
        ortlab.read_data(tmp_path / "c.npz", model)


@pytest.fixture
def photos(tmp_path):
    images = {
        "cat/a.PNG": Image.new("RGB", (12, 6), (255, 0, 51)),
        "cat/more/b.png": Image.new("RGBA", (5, 5), (0, 0, 0, 0)),
        "dog/a.png": Image.fromarray(np.full((7, 9), 257 * 51, np.uint16)),
        ".ipynb_checkpoints/a.png": Image.new("L", (4, 4)),
    }
    for name, image in images.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(tmp_path / name)
    (tmp_path / "dog/._a.png").write_bytes(b"resource fork")
    return tmp_path


def test_images_of_any_mode_take_the_models_layout(photos):
    colours = np.array([[1, 0, 0.2], [1, 1, 1], [0.2, 0.2, 0.2]])
    (x, y), _ = ortlab.read_data(photos, image_model("3, 4, 6"), holdout=0)
    assert x.shape == (3, 3, 4, 6) and y.tolist() == ["cat", "cat", "dog"]
    np.testing.assert_allclose(x[:, :, 0, 0], colours, atol=1e-6)
    (x, _), _ = ortlab.read_data(photos, image_model("h, w, 3"), holdout=0, size=5, normalize="imagenet")
    assert x.shape == (3, 5, 5, 3)
    np.testing.assert_allclose(
        x[:, 0, 0], (colours - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225], atol=1e-5
    )


def test_a_photo_is_turned_upright_and_a_broken_one_is_named(photos):
    lying, exif = Image.fromarray(np.uint8([[255, 0], [255, 0]])), Image.Exif()
    exif[0x0112] = 6
    lying.save(photos / "dog/z.png", exif=exif)
    (x, _), _ = ortlab.read_data(photos, model := image_model("1, 2, 2"), holdout=0)
    assert x[-1, 0].tolist() == [[1, 1], [0, 0]]
    (photos / "dog/cut.jpg").write_bytes(b"\xff\xd8\xff")
    with pytest.raises(ortlab.FileError, match=r"cut\.jpg"):
        ortlab.read_data(photos, model)
