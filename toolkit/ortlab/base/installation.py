"""Tells which ONNX Runtime is in place, and how to mend one that does not load."""

from __future__ import annotations

import importlib.metadata
import platform
import subprocess
import sys
from dataclasses import dataclass

TRAINING_VERSION = "1.19.2"
TRAINING_WHEELS = ("onnxruntime-training-cpu", "onnxruntime-training")
# Each of these unpacks into the same `onnxruntime` folder as the training wheel.
PLAIN_WHEELS = (
    "onnxruntime",
    "onnxruntime-gpu",
    "onnxruntime-directml",
    "onnxruntime-openvino",
    "onnxruntime-silicon",
)
TO_TRAINING_WHEEL = (
    "On Python 3.11 or 3.12, except on Arm Linux, make an environment with "
    f"{TRAINING_WHEELS[0]}=={TRAINING_VERSION} in its place; `python lab.py` does so."
)
_OPTIONAL = ("torch", "onnxruntime-extensions", "onnxruntime-ep-webgpu", "jupyterlab")
_PROBE = """
import sys
sys.modules["onnxruntime.training"] = None
import onnxruntime
from onnxruntime.capi import _pybind_state as native
from onnx.parser import parse_model
graph = parse_model('<ir_version: 10, opset_import: ["": 21]> g (float x) => (float y) { y = Neg(x) }')
session = onnxruntime.InferenceSession(graph.SerializeToString(), providers=["CPUExecutionProvider"])
session.io_binding().bind_output("y")
print("onnxruntime-training" if hasattr(native, "save_checkpoint") else "plain onnxruntime")
print(onnxruntime.__version__)
"""


@dataclass(frozen=True, repr=False)
class InstallationReport:
    """What `ortlab.doctor` found. It shows as text.

    Attributes:
        problems: For each fault, what is wrong and the commands that fix it.
        facts: The versions of Python and of the packages, and the runtime in use.
    """

    problems: tuple[str, ...]
    facts: tuple[str, ...]

    @property
    def ok(self) -> bool:
        """Whether no fault was found."""
        return not self.problems

    def __repr__(self) -> str:
        return "\n".join([*self.facts, "", "\n\n".join(self.problems) or "Ready to train."])


def doctor() -> InstallationReport:
    """Check the installation. This works even when ONNX Runtime does not import.

    Returns:
        An `InstallationReport`. It names the runtime in use, and each fault with its remedy.

    Example:
        >>> ortlab.doctor().ok
        True
    """
    facts = [f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"]
    for package in (*TRAINING_WHEELS, *PLAIN_WHEELS, "onnx", "numpy", *_OPTIONAL):
        if version := _version(package):
            facts.append(f"{package} {version}")
    # In a child, because a damaged binary can take the process down, and because this process
    # may hold a runtime that was loaded before the files changed.
    probe = subprocess.run([sys.executable, "-P", "-c", _PROBE], capture_output=True, text=True)
    if probe.returncode:
        return InstallationReport(
            (advice((probe.stderr.strip().splitlines() or ["it crashed"])[-1]),), tuple(facts)
        )
    facts.append(f"In use: {' '.join(probe.stdout.splitlines()[-2:])}")
    if len(_wheels()) > 1:
        facts.append("Several runtimes share one folder. Removing any of them breaks the one in use.")
    return InstallationReport((), tuple(facts))


def advice(cause: object) -> str:
    """What to say in place of the error that importing the runtime raised."""
    if not (wheels := _wheels()):
        return (
            f"ONNX Runtime is not installed ({cause}). Run this, then restart the kernel:\n"
            "    pip install onnxruntime"
        )
    kept = wheels[-1]  # A plain wheel, if there is one: some other package asked for it.
    commands = [f"pip uninstall -y {' '.join(wheels)}", f"pip install {kept}=={_version(kept)}"]
    return (
        f"ONNX Runtime does not load ({cause}). Its wheels share one folder, so installing or removing one "
        "can break another. Run both of these, then restart the kernel:\n    " + "\n    ".join(commands)
    )


def _wheels() -> list[str]:
    return [wheel for wheel in (*TRAINING_WHEELS, *PLAIN_WHEELS) if _version(wheel)]


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
