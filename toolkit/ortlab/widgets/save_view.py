"""Writes a session's files, and asks before it overwrites."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import traitlets

from ortlab.api.session import Session
from ortlab.base import files
from ortlab.base.errors import Error, UsageError
from ortlab.widgets.view import View, in_clicks, script, style

_ENDINGS = {"model": ".onnx", "session": ".ortlab", "artifacts": "-device", "history": "-history.csv"}


class SaveView(View):
    _esm = script("save")
    _css = style("workbench")
    state: Any = traitlets.Dict().tag(sync=True)

    def __init__(self, session: Session) -> None:
        self._session = session
        super().__init__()
        self._answer()

    def _changed(self, kind: str) -> None:
        """It follows nothing."""

    def _answer(self, **parts: Any) -> None:
        self.state = {"endings": _ENDINGS, "folder": str(Path.cwd()), "existing": [], "saved": []} | parts

    def _on_save(self, name: str, kinds: list[str], overwrite: list[str] | None = None) -> None:
        """`overwrite` has the paths that the user has agreed to lose."""
        self._answer()
        stem = name.strip().strip("\"'").removesuffix(".onnx").removesuffix(".ortlab")
        if not stem or stem.endswith(("/", "\\")) or not kinds:
            raise UsageError("Type a name for the files, and tick at least one.")
        paths = {kind: files.as_path(stem + _ENDINGS[kind]).absolute() for kind in kinds}
        beside = [Path(f"{paths['model']}.data")] if "model" in paths else []  # A large model's weights.
        try:
            existing = [str(path) for path in (*paths.values(), *beside) if path.exists()]
        except OSError as error:
            raise UsageError(f"That name cannot be used: {error.strerror}.") from error
        if not set(existing) <= set(overwrite or ()):
            self._answer(existing=existing)
            return
        session, saved, faults = self._session, [], []
        writers: dict[str, Callable[[Path], object]] = {
            "model": session.model.save,
            "session": session.save,
            "artifacts": session.export_artifacts,
            "history": session.history.to_csv,
        }
        with self._showing_warnings():
            for kind, path in paths.items():
                try:
                    files.make_folder(path.parent)
                    writers[kind](path)
                    saved.append(str(path))
                except Error as error:  # The others may still succeed.
                    faults.append(f"{path.name} was not saved. {in_clicks(str(error))}")
        self._answer(saved=saved, steps=len(session.history.loss))
        self.error = "\n".join(faults)

    def _on_cancel(self) -> None:
        self._answer()
