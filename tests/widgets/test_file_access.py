"""With a root, no message from the page reaches outside it. An upload stays in its folder."""

import io
import zipfile

import onnx
import pytest
from PIL import Image

import ortlab
from ortlab.apps import file_access
from ortlab.widgets import ExtensionManager, Workbench
from support import mlp, mlp_graph, points
from widgets.clicking import click, part, write_points

SECRET = "123456"


@pytest.fixture
def root(tmp_path, monkeypatch):
    served, private = tmp_path / "served", tmp_path / "private"
    for folder in (served / "photos/a", served / "photos/b", served / "near", private):
        folder.mkdir(parents=True)
    write_points(served)
    for path in (private / "pay.csv", served / ".keys.csv"):
        path.write_text(f"name,salary\nann,{SECRET}\nbob,200\n")
    for path in (private / "scan.png", served / "photos/a/0.png"):
        Image.new("RGB", (8, 8)).save(path)
    (private / "config.json").write_text(f'{{"id2label": {{"0": "{SECRET}", "1": "b", "2": "c"}}}}')
    (served / "link").symlink_to(private), (served / "pay.csv").symlink_to(private / "pay.csv")
    (served / "photos/b/0.png").symlink_to(private / "scan.png")
    (served / "near/config.json").symlink_to(private / "config.json")
    onnx.save(mlp_graph(), served / "near/model.onnx")
    (served / "list.csv").write_text("file,label\nphotos/a/0.png,a\n../private/scan.png,b\n")
    onnx.save(
        mlp_graph(), private / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0
    )
    (served / "m.onnx").write_bytes((private / "m.onnx").read_bytes())
    (served / "m.data").symlink_to(private / "m.data")
    monkeypatch.chdir(served)
    return served


@pytest.mark.parametrize(
    "path",
    [
        "{private}/pay.csv",
        "../private/pay.csv",
        "link/pay.csv",
        "pay.csv",
        ".keys.csv",
        "photos",
        "list.csv",
        "near",
        "near/model.onnx",
        "m.onnx",
    ],
)
def test_nothing_outside_is_read(root, path):
    setup = part(Workbench(root=root), "setup")
    assert "outside" in click(setup, "choose", path=path.format(private=root.parent / "private"))
    assert setup.state["stage"] == "start" and SECRET not in str(setup.state)


def test_nothing_outside_is_listed(root):
    setup = part(Workbench(root=root), "setup")
    for path in ("..", "link", str(root.parent), "photos/../.."):
        assert "outside" in click(setup, "browse", path=path)
    listed = [name for name, *_ in setup.state["folder"]["rows"]]
    assert "points.csv" in listed and not {"link", "pay.csv"} & set(listed)


def test_only_a_folder_with_pictures_or_a_model_is_offered_as_such(tmp_path):
    for path in ("notes/old/a.txt", "pets/train/cat/a.JPG", "tuned/config.json"):
        (tmp_path / path).parent.mkdir(parents=True)
        (tmp_path / path).touch()
    rows = part(Workbench(root=tmp_path), "setup").state["folder"]["rows"]
    assert {row[1]: row[-1] for row in rows} == {"notes": None, "pets": "images", "tuned": "model"}


def test_voila_gets_the_notebooks_folder_and_a_person_keeps_their_reach(root, monkeypatch):
    assert not click(part(Workbench(), "setup"), "browse", path="..")
    monkeypatch.setenv("SERVER_SOFTWARE", "voila/0.5")
    assert "outside" in click(part(Workbench(), "setup"), "browse", path="..")
    assert "notebook's own code" in click(ExtensionManager(), "register", library="onnxruntime_extensions")


def test_a_visitor_gets_no_variable_library_or_other_download(root, monkeypatch):
    monkeypatch.setattr("ortlab.widgets.front_end.variables", lambda: {"salaries": points()})
    assert part(Workbench(), "setup").state["variables"]
    bench = Workbench(root=root)
    setup = part(bench, "setup")
    assert not setup.state["variables"] and "no variable" in click(setup, "variable", name="salaries")
    assert "only the models that it lists" in click(setup, "choose", path="hf://org/name")
    assert "none of" in click(setup, "upload", b"{}", name="run.ipynb", first=True, last=True)
    click(setup, "example"), click(setup, "use")
    assert "notebook's own code" in click(bench.extensions, "register", library="onnxruntime_extensions")


def test_nothing_is_written_outside_or_replaced(root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path / "private")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    bench = Workbench(ortlab.Session(mlp()), points(), root=root)
    for name in ("../private/new", "link/new", str(tmp_path / "private/m"), "narrow", "m"):
        overwrite = [str(root / f"{name}.onnx")]
        assert click(part(bench, "save"), "save", name=name, kinds=["model"], overwrite=overwrite)
    assert not click(part(bench, "save"), "save", name="new", kinds=["model"])
    click(part(bench, "code"), "export", how="download")
    after = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    assert before.items() < after.items() and root / "new.onnx" in after
    assert all(path.is_relative_to(root) for path in after.keys() - before.keys())


def zipped(*names, content=None):
    Image.new("RGB", (8, 8)).save(picture := io.BytesIO(), "png")
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(name, content or picture.getvalue())
    return file.getvalue()


def upload(content):
    setup = part(Workbench(), "setup")
    return setup, click(setup, "upload", content, name="pets.zip", first=True, last=True)


def test_a_zip_unpacks_to_its_classes(in_empty_folder):
    setup, error = upload(zipped("pets/cat/1.png", "pets/möwe/1.png", "pets/run.py", "__MACOSX/pets/._1.png"))
    assert not error and "2 classes: cat (1), möwe (1)" in setup.state["preview"]["summary"]
    assert sorted(path.name for path in in_empty_folder.rglob("*.*")) == ["1.png", "1.png", "pets.zip"]


@pytest.mark.parametrize(
    "name", ["../out.png", "a/../../out.png", "{folder}/out.png", "..\\out.png", "C:/out.png"]
)
def test_a_zip_cannot_write_outside_its_folder(in_empty_folder, name):
    assert "leads out" in upload(zipped("cat/1.png", name.format(folder=in_empty_folder)))[1]
    assert not list(in_empty_folder.rglob("*.png"))


def test_a_zip_past_the_limit_or_damaged_is_refused(in_empty_folder, monkeypatch):
    monkeypatch.setattr(file_access, "MOST_UPLOAD_BYTES", 10_000)
    assert "holds over" in upload(zipped("a/1.png", "b/1.png", content=bytes(6000)))[1]
    assert "is over" in upload(bytes(10_001))[1]
    assert "Cannot unpack" in upload(zipped("a/1.png")[:-30])[1]
    assert [path.suffix for path in (in_empty_folder / "uploads").iterdir()] == [".zip", ".zip"]
