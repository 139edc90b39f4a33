"""The op libraries that are registered in this process."""

import json
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ortlab.base.errors import ExtensionError, listing
from ortlab.runtime import library_trial

PATIENCE = 60  # Seconds for a trial.


class Library(NamedTuple):
    """An op library that `ortlab.extensions.register` has loaded.

    Attributes:
        name: The name of its package or its file.
        path: The shared library's path.
        operators: The names of its operators, by domain.
    """

    name: str
    path: str
    operators: Mapping[str, tuple[str, ...]]

    def __repr__(self) -> str:
        return f"Library({self.name!r}, domains {listing(self.operators)})"


REGISTERED: dict[str, Library] = {}  # By path.


def examine(name: str, path: Path, runtime: str) -> Library:
    """Try a library in child processes, alone and then beside those registered. `runtime` is the version."""
    listed = _trial(name, "list", runtime, str(path))
    if listed.get("fault") == "unloadable":
        raise ExtensionError(
            f"'{name}' is not a shared library that this machine can load: {listed['detail']}"
        )
    if listed.get("fault") == "no entry point":
        raise ExtensionError(
            f"'{name}' is a shared library, but has no RegisterCustomOps, ONNX Runtime's entry point."
        )
    if listed.get("fault") == "newer":
        raise ExtensionError(
            f"'{name}' was built for a newer runtime (API {listed['detail']}). Build it against the headers "
            f"of ONNX Runtime {runtime.rpartition('.')[0]} or older."
        )
    operators = {domain: tuple(ops) for domain, ops in listed.get("operators", {}).items()}
    for other in REGISTERED.values():
        if shared := sorted(operators.keys() & other.operators.keys()):
            raise ExtensionError(
                f"'{name}' and '{other.name}' both define the domain {listing(shared)}, and the runtime "
                f"takes each domain once. Remove one: ortlab.extensions.remove({other.name!r})."
            )
    loaded = _trial(name, "load", *REGISTERED, str(path))
    if loaded.get("fault"):
        raise ExtensionError(f"The runtime refuses '{name}': {loaded['detail']}")
    if not loaded.get("loaded"):
        raise ExtensionError(f"'{name}' crashed the process that tried it, so it was not registered.")
    if not any(operators.values()):
        raise ExtensionError(f"'{name}' registers no operator.")
    return Library(name, str(path), operators)


def _trial(name: str, *arguments: str) -> dict[str, Any]:
    """The child's last report. A child that crashed may have made none."""
    try:
        child = subprocess.run(
            [sys.executable, "-P", library_trial.__file__, *arguments],
            capture_output=True,
            stdin=subprocess.DEVNULL,
            timeout=PATIENCE,
        )
    except subprocess.TimeoutExpired as error:
        raise ExtensionError(f"'{name}' did not finish loading in {PATIENCE} seconds.") from error
    lines = [
        line
        for line in child.stdout.decode(errors="replace").splitlines()
        if line.startswith(library_trial.MARK)
    ]
    return dict(json.loads(lines[-1].removeprefix(library_trial.MARK))) if lines else {}
