"""Data that has been picked but not yet used: its options, and the call that reads it."""

import copy
import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ortlab.api import reading
from ortlab.api.model import Model
from ortlab.apps import variables
from ortlab.apps.data_split import DataSplit
from ortlab.apps.file_access import FileAccess
from ortlab.apps.script import call_code
from ortlab.base import files
from ortlab.base.errors import UsageError
from ortlab.data.image import folders
from ortlab.data.table import Table, roles, sources, targets
from ortlab.reading.tables import interface_of

FROM_VARIABLE = "variable "  # Before the name of a variable that holds a frame's target.
_USUAL: dict[str, Any] = dict.fromkeys(
    ("target", "columns", "decimal", "sheet", "text", "resize", "normalize", "size", "augment")
) | {"holdout": 0.2}


class DataChoice:
    """`code` is the Python for `given`, or None for what only the notebook has.

    `kinds` has the user's corrections of what a table's columns hold, for `from_table`.
    """

    def __init__(
        self,
        title: str,
        given: Any,
        code: str | None,
        access: FileAccess,
        get_variables: Callable[[], Mapping[str, Any]],
    ) -> None:
        self.title, self.given, self.code, self.get_variables = title, given, code, get_variables
        self.options, self.kinds, self._access = dict(_USUAL), dict[str, str](), access
        self.sheets = sources.sheet_names(given) if isinstance(given, Path) and given.is_file() else []
        self._open()

    def copy(self) -> "DataChoice":
        """`options` and `kinds` are replaced and never changed, so both can share them."""
        return copy.copy(self)

    @property
    def kind(self) -> str:
        """One of "table", "text", "images", "arrays" and "batches"."""
        if isinstance(self.source, Table):
            return "images" if self._has_pictures else "text" if self.text_columns() else "table"
        return "batches" if self.source is None else "images" if isinstance(self.source, Path) else "arrays"

    def text_columns(self) -> list[str]:
        return [name for name in self._sentences if name != self.options["target"]]

    def set(self, name: str, value: Any) -> None:
        """A value that cannot be read changes nothing."""
        if name not in _USUAL:
            raise UsageError(f"There is no option {name!r:.40}.")
        if name == "holdout":
            if not isinstance(value, int | float) or not 0 <= value <= 90:
                raise UsageError("The share held out must be from 0 to 90%.")
            value /= 100
        if (
            name == "target"
            and not isinstance(self.source, Table | dict)
            and not self.needs_a_target_variable
        ):
            raise UsageError("This data has no target to choose.")
        before, self.options = self.options, self.options | {name: value if value not in ("", []) else None}
        if name in ("target", "sheet"):
            self.options |= {"columns": None, "text": None}
        if name == "sheet":
            self.options["target"], self.kinds = None, {}
        if name in ("decimal", "sheet"):
            try:
                self._open()
            except BaseException:
                self.options = before
                raise

    def target(self, model: Model | None) -> Any:
        """The one that was chosen, or else the guess."""
        if self.options["target"] is None and isinstance(self.source, Table):
            return self._guess(model)[0]
        if self.options["target"] is None and self.needs_a_target_variable:
            return next(iter(self.target_variables()), None)
        return self.options["target"]

    def doubts_the_target(self, model: Model | None) -> bool:
        return self.options["target"] is None and bool(self._guess(model)[1])

    def target_variables(self) -> list[str]:
        """The notebook's arrays with one value for each sample, the flattest first."""
        if self.code is not None or not (isinstance(self.source, Table) or self.needs_a_target_variable):
            return []
        found = {
            name: each.ndim
            for name, each in self.get_variables().items()
            if variables.is_array(each) and each is not self.given and len(each) == len(self.given)
        }
        return sorted(found, key=found.__getitem__)

    @property
    def needs_a_target_variable(self) -> bool:
        return variables.is_array(self.given)

    def read(self, model: Model | None) -> DataSplit:
        """With no model, a table's columns as they are."""
        if self.source is None:
            return DataSplit(self.given, title=self.title)
        options, source = self.options | {"target": self.target(model)}, self.source
        parting = options["target"], options["holdout"], options["sheet"]
        options = {name: each for name, each in options.items() if each != _USUAL[name]}
        if model is None or getattr(model.core.preprocessor.preparation, "kind", None) != "text":
            options.pop("text", None)
        elif "text" not in options and self.text_columns()[1:]:
            options["text"] = self.text_columns()[0]
        if self.needs_a_target_variable or str(options.get("target")).startswith(FROM_VARIABLE):
            if (name := options.pop("target", None)) is None:
                raise UsageError("Choose the variable that holds the target.")
            source = self.given, variables.find(self.get_variables(), name.removeprefix(FROM_VARIABLE))
        elif self._has_pictures:
            source = self.given  # Its pictures lie beside the file.
        if self.kind == "images":
            self._check_pictures()
        data, validation = reading.read_data(source, model, **options)
        call = self.code and call_code(
            "ortlab.read_data", self.code, *(["model"] if model else []), **options
        )
        line = call and f"data, validation = {call}"
        return DataSplit(data, validation, self.title, line, self._identity, parting)

    def _guess(self, model: Model | None) -> tuple[str, str]:
        """A table's target, and why it may be another."""
        return targets.usual_target(self.source, interface_of(model.core) if model else None)

    def _open(self) -> None:
        given, self._has_pictures, self._sentences = self.given, False, list[str]()
        self.source: Any
        if variables.is_batches(given) or self.needs_a_target_variable:
            self.source = given if self.needs_a_target_variable else None
        else:
            self.source = reading.open_source(given, self.options["decimal"], self.options["sheet"])
        if isinstance(self.source, Table):
            self._has_pictures = bool(self._picture_columns())
            self._sentences = roles.sentence_columns(self.source)
        self._identity = _identity(given) if isinstance(given, Path) else self.code or id(given)
        self._check_pictures()

    def _picture_columns(self) -> list[list[str]]:
        columns = (each for each in self.source.columns.values() if each.dtype == object)
        return [
            [cell for cell in column if cell]
            for column in columns
            if isinstance(column[0], str)
            and any(folders.is_picture_name(cell.strip()) for cell in set(column))
        ]

    def _check_pictures(self) -> None:
        """Under a root, neither a link nor a name in a table may lead outside."""
        if self._access.root is None or not isinstance(self.given, Path):
            return
        if self.given.is_dir():
            self._access.check_folder(self.given)
        for names in self._picture_columns() if self._has_pictures else ():
            for name in names:
                self._access.locate(name.replace("\\", "/"), self.given.parent)
            for path in folders.locate(names, self.given.parent):
                self._access.locate(Path(path))


def _identity(path: Path) -> bytes:
    """By content, since a second upload of the same data gets another name."""
    if path.is_dir():
        pictures = [Path(each) for each in folders.pictures_in(path)]
        listed = [(str(each.relative_to(path)), each.stat().st_size) for each in pictures if each.is_file()]
        return hashlib.sha256(repr(listed).encode()).digest()
    with files.reading(path) as file:
        return bytes(hashlib.file_digest(file, "sha256").digest())  # type: ignore[call-overload]
