"""What there is to choose a model or data from: folders, the notebook's variables, and uploads."""

import itertools
import os
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from IPython.core.getipython import get_ipython

from ortlab.api.model import Model
from ortlab.api.session import Session
from ortlab.base import files
from ortlab.base.errors import FileError, UsageError
from ortlab.base.tables import bytes_text, shown

_MOST_LISTED = 500
_UPLOADS = "uploads"


def listing_of(folder: Path, suffixes: tuple[str, ...]) -> dict[str, Any]:
    """Rows of a name, a path and a size, which is None for a folder."""
    try:
        with os.scandir(folder) as found:
            entries = [
                each for each in itertools.islice(found, 50_000) if not each.name.startswith((".", "__"))
            ]
        folders = [each for each in entries if each.is_dir()]
        own = [each for each in entries if each.name.lower().endswith(suffixes) and each.is_file()]
        ordered = [
            *sorted(own, key=lambda each: each.name.lower()),
            *sorted(folders, key=lambda each: each.name.lower()),
        ]
        rows = [
            [shown(each.name, 60), each.path, None if each.is_dir() else bytes_text(each.stat().st_size)]
            for each in ordered[:_MOST_LISTED]
            if each.path.isprintable()
        ]
    except OSError as error:
        raise FileError(f"Cannot read '{folder}': {error.strerror}.") from error
    return {"path": str(folder), "parent": str(folder.parent), "rows": rows, "more": len(ordered) - len(rows)}


def variables() -> dict[str, Any]:
    shell: Any = get_ipython()
    if shell is None:
        return {}
    return {
        name: each
        for name, each in shell.user_ns.items()
        if name[:1] != "_" and name not in shell.user_ns_hidden
    }


def variable(name: str) -> Any:
    if name not in (known := variables()):
        raise UsageError(f"The notebook has no variable {name!r} any longer.")
    return known[name]


def model_variables() -> list[list[str]]:
    return [
        [name, type(each).__name__] for name, each in variables().items() if isinstance(each, Model | Session)
    ]


def data_variables() -> list[list[str]]:
    return [[name, text] for name, each in variables().items() if (text := _described(each))][:100]


def is_array(value: Any) -> bool:
    kinds = {each.__name__ for each in type(value).__mro__}
    return bool(kinds & {"ndarray", "Tensor", "Series"}) and value.ndim > 0


def is_frame(value: Any) -> bool:
    return type(value).__name__ == "DataFrame"


def is_batches(value: Any) -> bool:
    """Whether it goes to `fit` as it is."""
    kinds = {each.__name__ for each in type(value).__mro__}
    listed = (
        type(value) is list and value and isinstance(value[0], tuple) and value[0] and is_array(value[0][-1])
    )
    return bool(listed or kinds & {"DataLoader", "Dataset"})


def _described(value: Any) -> str:
    if is_array(value) or is_frame(value):
        return f"{'table' if is_frame(value) else 'array'} {list(value.shape)}"
    if isinstance(value, tuple) and len(value) == 2 and is_array(value[1]) and not np.isscalar(value[0]):
        return f"{len(value[1]):,} inputs and targets"
    if isinstance(value, Mapping) and 1 < len(value) < 20 and sum(map(is_array, value.values())) > 1:
        return "arrays by name"
    return type(value).__name__ if is_batches(value) else ""


class Upload:
    """A file that arrives in pieces. It gets its name, one that is free, only when it is whole."""

    def __init__(self, name: str) -> None:
        self._name = Path(shown(name, 120).replace("\\", "/")).name.lstrip(".") or "upload"
        files.make_folder(folder := Path(_UPLOADS).absolute())
        self._partial = folder / f".{secrets.token_hex(6)}.partial"

    def add(self, piece: Any) -> None:
        try:
            with self._partial.open("ab") as file:
                file.write(piece)
        except OSError as error:
            self.drop()
            raise FileError(f"Cannot store the upload: {error.strerror}.") from error

    def finish(self) -> Path:
        own = self._partial.with_name(self._name)
        others = (own.with_stem(f"{own.stem}-{number}") for number in itertools.count(2))
        return self._partial.rename(
            next(path for path in itertools.chain([own], others) if not path.exists())
        )

    def drop(self) -> None:
        self._partial.unlink(missing_ok=True)
