"""Gives the full package the slim one's version and requirements, so that each bound stands once.

It cannot simply depend on `ortlab-core`: pip would look for that name in an index, not in this checkout.
"""

import tomllib
from pathlib import Path
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface


class WithCore(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        core = tomllib.loads(Path(self.root, "toolkit/pyproject.toml").read_text("utf-8"))["project"]
        extras = core["optional-dependencies"]
        metadata["version"], metadata["requires-python"] = core["version"], core["requires-python"]
        metadata["dependencies"] = [*core["dependencies"], *extras["torch"], *self.config["dependencies"]]
        metadata["optional-dependencies"] = extras | self.config["optional-dependencies"]
