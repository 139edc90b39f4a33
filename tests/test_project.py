"""The package as it is installed, launched and documented."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import ortlab

ROOT = Path(__file__).parents[1]
MAIN_JOB = """
from support import *
assert "site-packages" in ortlab.__file__, ortlab.__file__
session = ortlab.Session(mlp(), optimizer=ortlab.optim.AdamW(0.05))
bench = ortlab.widgets.Workbench(session, points())
assert "export default" in bench.graph._esm and ".ortlab-graph" in bench.graph._css
assert "<svg" in bench.graph.svg
assert session.fit(points(), epochs=20).epochs[-1]["loss"] < 0.3
session.model.save("tuned.onnx")
session.export_artifacts("device")
"""


def python(code, **options):
    return subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, timeout=120, **options
    )


def test_import_is_light():
    loaded = python("import sys, ortlab; print(*sys.modules)").stdout.split()
    assert "ortlab" in loaded and not {"torch", "onnx", "onnxruntime", "numpy"} & set(loaded)


def test_every_public_name_exists_and_is_documented():
    docs = "".join(path.read_text() for path in ROOT.glob("docs/*.md"))
    for module in (ortlab, ortlab.optim, ortlab.losses, ortlab.schedules, ortlab.widgets, ortlab.extensions):
        assert [name for name in module.__all__ if getattr(module, name) and name not in docs] == []


def test_the_operator_table_is_current():
    assert (ROOT / "docs/operators.md").read_text() == runpy.run_path(ROOT / "docs/refresh.py")["operators"]()


def test_links_in_the_docs_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


def test_doctor_on_a_sound_installation():
    assert ortlab.doctor().ok and repr(ortlab.doctor()).endswith("Ready to train.")


def test_doctor_names_the_runtime_in_use():
    from ortlab.runtime.api import TRAINING_WHEEL, ort

    kind = "onnxruntime-training" if TRAINING_WHEEL else "plain onnxruntime"
    assert f"In use: {kind} {ort.__version__}" in ortlab.doctor().facts


def test_what_is_left_of_a_removed_runtime_is_explained_by_doctor_and_on_import(tmp_path):
    (tmp_path / "onnxruntime/capi").mkdir(parents=True)
    for name in ("__init__.py", "capi/_pybind_state.py"):
        (tmp_path / "onnxruntime" / name).touch()
    result = python(
        "import ortlab; print(ortlab.doctor()); ortlab.load('m.onnx')",
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])},
    )
    for text in (result.stdout, result.stderr.split("InstallationError: ")[-1]):
        assert "does not load" in text and "pip uninstall -y onnxruntime" in text


@pytest.mark.parametrize(
    ("version", "system", "machine", "training", "torch"),
    [
        ("3.12", "linux", "x86_64", True, True),
        ("3.11", "win32", "AMD64", True, True),
        ("3.12", "darwin", "arm64", True, True),
        ("3.12", "darwin", "x86_64", True, False),
        ("3.12", "linux", "aarch64", False, True),
        ("3.13", "linux", "x86_64", False, True),
        ("3.14", "darwin", "arm64", False, True),
    ],
)
def test_the_full_package_asks_for_one_runtime_that_exists(version, system, machine, training, torch):
    from hatchling.metadata.core import ProjectMetadata
    from hatchling.plugin.manager import PluginManager

    place = {"python_version": version, "sys_platform": system, "platform_machine": machine}
    wanted = ProjectMetadata(str(ROOT), PluginManager()).core.dependencies_complex.values()
    names = {each.name for each in wanted if not each.marker or each.marker.evaluate(place)}
    found = [name in names for name in ("onnxruntime-training-cpu", "onnxruntime", "torch")]
    assert found == [training, not training, torch]


@pytest.mark.parametrize("form", ["wheel", "git URL"])
@pytest.mark.slow
def test_installs_outside_the_checkout_and_runs_the_main_job(form, tmp_path):
    """The dependencies are borrowed from this environment; ortlab itself is not."""
    source = tmp_path / "source"
    shutil.copytree(ROOT / "toolkit", source / "toolkit", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "hatch_build.py", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    shutil.copy(ROOT / "tests/support.py", tmp_path)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    if form == "wheel":
        subprocess.run(
            [*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, source], check=True
        )
        (requirement,) = tmp_path.glob("*.whl")
    else:
        author = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
        for command in (["init", "-q"], ["add", "."], [*author, "commit", "-qm", "Copy"]):
            subprocess.run(["git", *command], cwd=source, check=True)
        requirement = f"git+{source.as_uri()}"
    target = tmp_path / "site-packages"
    subprocess.run(
        [*pip, "install", "--no-deps", "--no-build-isolation", "--target", target, requirement], check=True
    )
    shutil.rmtree(source / "toolkit")
    result = python(MAIN_JOB, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(target)})
    assert result.returncode == 0, result.stderr


@pytest.fixture
def launcher(tmp_path, monkeypatch):
    """lab.py in a copy of the project, with the programs that it starts recorded and not run."""
    (tmp_path / "toolkit").mkdir()
    for name in ("lab.py", "environment.yml", "pyproject.toml", "toolkit/pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path / name)
    calls = []

    def call(command, **_):
        calls.append(command)
        (tmp_path / ".venv/bin").mkdir(parents=True, exist_ok=True)
        (tmp_path / ".venv/bin/python").touch()

    monkeypatch.setattr(subprocess, "call", call)
    monkeypatch.setattr(os, "execv", lambda _, command: calls.append(command))
    monkeypatch.setenv("PATH", "")
    monkeypatch.chdir(tmp_path)
    return runpy.run_path(tmp_path / "lab.py")["main"], calls


def test_the_launcher_builds_once_passes_arguments_on_and_rebuilds_when_stale(launcher, tmp_path):
    main, calls = launcher
    main(["--port=9"]), main(["test", "-k", "x"])
    assert [command[2] for command in calls] == ["venv", "pip", "jupyterlab", "pytest"]
    assert calls[2][3:] == ["--LabApp.default_url=/lab/tree/notebooks/00_index.ipynb", "--port=9"] and calls[
        3
    ][-2:] == ["-k", "x"]
    (tmp_path / "environment.yml").write_text("changed")
    main(["setup"])
    assert [command[2] for command in calls[4:]] == ["venv", "pip"]


def test_the_launcher_prefers_conda_and_spares_a_folder_that_is_not_its_own(launcher, tmp_path, monkeypatch):
    main, calls = launcher
    monkeypatch.setattr(shutil, "which", lambda name: name if name == "mamba" else None)
    (tmp_path / ".venv").mkdir(), (tmp_path / ".venv/notes").touch()
    with pytest.raises(SystemExit, match="Move it away"):
        main(["setup"])
    (tmp_path / ".venv/notes").unlink()
    main(["setup"])
    assert [(command[0], command[-1]) for command in calls] == [("mamba", "environment.yml")]
