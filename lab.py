"""Sets up .venv/ if it is missing or stale, and opens JupyterLab on the course's start page.

python lab.py [arguments for JupyterLab]
python lab.py test [--all] [arguments for pytest]
python lab.py setup
"""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
HOME = ROOT / ".venv"
STAMP = HOME / "ortlab-stamp"
WITH_TRAINING_WHEEL = ("3.12", "3.11")
OTHERS = ("3.13", "3.14")


def find_python() -> "list[str]":
    """One that the training wheel exists for, if there is any. The others get plain onnxruntime."""
    version = "import sys; print('%d.%d' % sys.version_info[:2])"
    for wanted in (WITH_TRAINING_WHEEL, OTHERS):
        for command in [[sys.executable]] + [c for v in wanted for c in ([f"python{v}"], ["py", f"-{v}"])]:
            if shutil.which(command[0]):
                found = subprocess.run([*command, "-c", version], capture_output=True, text=True)
                if found.stdout.strip() in wanted:
                    return command
    if sys.version_info >= (3, 11):  # noqa: UP036 (this script also starts on older ones)
        return [sys.executable]
    sys.exit(
        "ortlab needs Python 3.11 or later. Install one, or micromamba, mamba or conda, and run this again."
    )


def home_python() -> str:
    places = [HOME / "bin/python", HOME / "Scripts/python.exe", HOME / "python.exe"]
    return str(next((place for place in places if place.exists()), places[0]))


def set_up() -> None:
    recipe = b"".join(
        (ROOT / name).read_bytes() for name in ("environment.yml", "pyproject.toml", "toolkit/pyproject.toml")
    )
    wanted = hashlib.sha256(recipe + bytes(ROOT)).hexdigest()  # An environment does not survive a move.
    if STAMP.exists() and STAMP.read_text() == wanted and Path(home_python()).exists():
        return
    if (
        HOME.exists()
        and any(HOME.iterdir())
        and not any((HOME / name).exists() for name in (STAMP.name, "conda-meta", "pyvenv.cfg"))
    ):
        sys.exit(f"{HOME} is not an environment. Move it away, and run this again.")
    conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if conda:
        create = [conda, "env", "create", "--yes", "--prefix", str(HOME), "--file", "environment.yml"]
    else:
        create = [*find_python(), "-m", "venv", str(HOME)]
    print(f"Building the environment in {HOME}. This takes a few minutes.", flush=True)
    shutil.rmtree(HOME, ignore_errors=True)
    if subprocess.call(create, cwd=ROOT) or (
        not conda and subprocess.call([home_python(), "-m", "pip", "install", "-e", ".[test]"], cwd=ROOT)
    ):
        sys.exit("The environment could not be built; the cause is above. Run this again to retry.")
    STAMP.write_text(wanted)


def main(arguments: "list[str]") -> None:
    set_up()
    if arguments == ["setup"]:
        return
    if arguments[:1] == ["test"]:
        given = [each for each in arguments[1:] if each != "--all"]
        chosen = [] if "--all" in arguments else ["-m", "not slow"]
        command = ["pytest", "--numprocesses=2", "--dist=loadscope", *chosen, *given]
    else:
        command = ["jupyterlab", "--LabApp.default_url=/lab/tree/notebooks/00_index.ipynb", *arguments]
    python = home_python()
    folders = [str(Path(python).parent), str(HOME / "Library/bin"), os.environ.get("PATH", "")]
    os.environ["PATH"] = os.pathsep.join(folders)
    os.chdir(ROOT)
    if os.name == "nt":  # Windows has no exec that keeps the console.
        sys.exit(subprocess.call([python, "-m", *command]))
    os.execv(python, [python, "-m", *command])


if __name__ == "__main__":
    main(sys.argv[1:])
