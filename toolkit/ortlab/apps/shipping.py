"""Writes a project's files for others: all from one step, and over no file unasked."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ortlab.api.comparison import compare
from ortlab.api.model import Model
from ortlab.apps.file_access import FileAccess
from ortlab.apps.project import Project
from ortlab.base import files
from ortlab.base.errors import Error, UsageError
from ortlab.training.history import History

ENDINGS = {
    "model": ".onnx",
    "int8": "-int8.onnx",
    "hub": "",
    "session": ".ortlab",
    "artifacts": "-device",
    "history": "-history.csv",
}


class Shipment(NamedTuple):
    """What `ship` did. `saved` has the path of each kind, and `comparison` is for the int8 file."""

    saved: dict[str, Path]
    faults: list[str]
    steps: int
    comparison: Any = None


def paths_for(access: FileAccess, name: str, kinds: Sequence[str]) -> dict[str, Path]:
    stem = name.strip().strip("\"'").removesuffix(".onnx").removesuffix(".ortlab")
    if not stem or stem.endswith(("/", "\\", ".")) or not kinds or not set(kinds) <= set(ENDINGS):
        raise UsageError("Type a name for the files, and tick at least one.")
    return {kind: access.locate(stem + ending) for kind, ending in ENDINGS.items() if kind in kinds}


def in_the_way(access: FileAccess, paths: Collection[Path]) -> list[str]:
    """The files that would be replaced. Under a root, that is an error."""
    beside = [Path(f"{path}.data") for path in paths if path.suffix == ".onnx"]  # A large model's weights.
    try:
        existing = [path for path in (*paths, *beside) if path.exists() or path.is_symlink()]
    except OSError as error:
        raise UsageError(f"That name cannot be used: {error.strerror}.") from error
    if existing and access.root:
        raise UsageError(f"This Workbench replaces no file, such as '{existing[0].name}'. Type another name.")
    return [str(path) for path in existing]


def is_ruined(project: Project) -> bool:
    return project.has_diverged or not project.has_finite_weights()


def ship(project: Project, paths: dict[str, Path]) -> Shipment:
    """A kind that fails leaves the others to be written."""
    saved, faults, comparison = {}, [], None
    with _between_steps(project):
        for kind, path in paths.items():
            try:
                files.make_folder(path.parent)
                if kind == "int8":
                    comparison = _write_int8(project, path)
                else:
                    _write(project, kind, path)
                saved[kind] = path
            except Error as error:
                faults.append(f"{path.name}: {error}")
        steps = project.steps
    project.events.emit("script")
    return Shipment(saved, faults, steps, comparison)


def history_of(project: Project) -> tuple[History | None, str]:
    """The history that is saved, and whose it is. After Reset or Return, the session's own is empty."""
    if project.session.history.loss:
        return project.session.history, ""
    run = project.origin or project.last_kept
    name = next((name for name, each in project.runs.runs.items() if each is run), "the last run")
    return (run.history, name) if run else (None, "")


def _write(project: Project, kind: str, path: Path) -> None:
    session, call = project.session, ""
    if kind == "model":
        session.model.save(path)
        call = "model.save"
    elif kind == "hub":
        session.model.save_pretrained(path)
        call = "model.save_pretrained"
    elif kind == "session":
        session.save(path)
        call = "session.save"
    elif kind == "artifacts":
        session.export_artifacts(path)
        call = "session.export_artifacts"
    elif (history := history_of(project)[0]) is None:
        raise UsageError("There is no history yet. Press Start first.")
    else:
        history.to_csv(path)
        call = "session.history.to_csv" if history is session.history else ""
    if call:
        project.journal.add(f"{call}({path.name!r})")


def _write_int8(project: Project, path: Path) -> Any:
    model, data, validation = (
        project.session.model,
        project.arguments["data"],
        project.arguments["validation"],
    )
    calibrates = _has_convolutions(model) and not isinstance(data, Iterator)
    small = model.quantize(data) if calibrates else model.quantize()
    small.save(path)
    project.journal.add(
        f"small = model.quantize({'data' if calibrates else ''})", f"small.save({path.name!r})"
    )
    scored, name = (data, "data") if validation is None else (validation, "validation")
    if isinstance(scored, Iterator):
        return None
    comparison = compare({"float": model, "int8": small}, scored)
    project.journal.add(f"print(ortlab.compare({{'float': model, 'int8': small}}, {name}))")
    return comparison


def _has_convolutions(model: Model) -> bool:
    """They gain only from static quantization."""
    return sum(node.op_type == "Conv" for node in model.core.contents.without_weights.graph.node) > 1


@contextlib.contextmanager
def _between_steps(project: Project) -> Iterator[None]:
    session = project.session
    was_running = session.status == "running"
    session.pause()
    try:
        yield
    finally:
        if was_running:
            session.resume()
