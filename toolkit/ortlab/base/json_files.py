"""Settings files in JSON, as Hugging Face's libraries write them."""

import json
from pathlib import Path
from typing import Any

from ortlab.base import files
from ortlab.base.errors import FileError


def read_value(path: Path) -> Any:
    with files.reading(path) as file:
        try:
            return json.load(file)
        except (ValueError, RecursionError) as error:
            raise FileError(f"'{path}' is not valid JSON: {error}") from error


def read_object(path: Path) -> dict[str, Any]:
    if not isinstance(content := read_value(path), dict):
        raise FileError(f"'{path}' must hold a JSON object.")
    return content
