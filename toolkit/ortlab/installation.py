"""Checks that the training runtime is in place, and says how to mend it."""

import importlib.metadata
import platform
import subprocess
import sys
from dataclasses import dataclass

RUNTIME_VERSION = "1.19.2"
PYTHONS = ((3, 11), (3, 12))
TRAINING_WHEELS = ("onnxruntime-training-cpu", "onnxruntime-training")
# Each of these unpacks into the same `onnxruntime` folder as the training wheel.
INFERENCE_WHEELS = (
    "onnxruntime",
    "onnxruntime-gpu",
    "onnxruntime-directml",
    "onnxruntime-openvino",
    "onnxruntime-silicon",
)
_PROBE = (
    "import sys; sys.modules['onnxruntime.training'] = None; import onnxruntime as o; "
    "o.InferenceSession, o.capi._pybind_state.save_checkpoint"
)


@dataclass(frozen=True, repr=False)
class Report:
    """What `doctor` found. `problems` holds one piece of advice for each fault."""

    problems: tuple[str, ...]
    facts: tuple[str, ...]

    @property
    def ok(self) -> bool:
        return not self.problems

    def __repr__(self) -> str:
        return "\n".join([*self.facts, "", "\n\n".join(self.problems) or "Ready to train."])


def doctor() -> Report:
    """Check the installation. The report shows each fault with the command that mends it."""
    facts = [f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"]
    for package in (*TRAINING_WHEELS, *INFERENCE_WHEELS, "onnx", "numpy", "torch", "jupyterlab"):
        if version := _version(package):
            facts.append(f"{package} {version}")
    problems = _known_problems()
    if not problems:
        # In a child, because a damaged binary can take the process down, and because this process
        # may hold a runtime that was loaded before the files changed.
        probe = subprocess.run([sys.executable, "-P", "-c", _PROBE], capture_output=True, text=True)
        if probe.returncode:
            problems = [_damaged((probe.stderr.strip().splitlines() or ["it crashed"])[-1])]
    return Report(tuple(problems), tuple(facts))


def advice(cause: object) -> str:
    """What to say in place of the error that importing the runtime raised."""
    return "\n\n".join(_known_problems() or [_damaged(cause)])


def _known_problems() -> list[str]:
    problems = []
    if sys.version_info[:2] not in PYTHONS:
        problems.append(
            f"This is Python {sys.version_info[0]}.{sys.version_info[1]}, but onnxruntime-training "
            f"{RUNTIME_VERSION}, its last release, has wheels for 3.11 and 3.12 only. "
            "Make an environment with one of those; `python lab.py` does so."
        )
    if platform.system() == "Linux" and platform.machine() != "x86_64":
        problems.append(
            f"onnxruntime-training has no wheel for Linux on {platform.machine()}. Use Linux on "
            "x86-64 (in Docker: --platform linux/amd64), macOS or Windows."
        )
    if problems:
        return problems
    if intruders := [wheel for wheel in INFERENCE_WHEELS if _version(wheel)]:
        return [
            f"The inference wheel '{intruders[0]}' is installed. It shares a folder with the "
            "training wheel and overwrites it; packages such as optimum-onnx pull it in. Run both "
            f"of these, then restart the kernel:\n    pip uninstall -y {' '.join(intruders)}\n"
            f"    {_reinstall()}"
        ]
    if RUNTIME_VERSION not in [(_version(wheel) or "").split("+")[0] for wheel in TRAINING_WHEELS]:
        return [
            f"The training runtime {RUNTIME_VERSION} is not installed. Run this, then restart the "
            f"kernel:\n    pip install {TRAINING_WHEELS[0]}=={RUNTIME_VERSION}"
        ]
    return []


def _damaged(cause: object) -> str:
    return (
        f"The training runtime does not load ({cause}). Installing or removing plain onnxruntime "
        f"leaves it so. Run this, then restart the kernel:\n    {_reinstall()}"
    )


def _reinstall() -> str:
    wheel = next((wheel for wheel in TRAINING_WHEELS if _version(wheel)), TRAINING_WHEELS[0])
    return f"pip install --force-reinstall --no-deps {wheel}=={RUNTIME_VERSION}"


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
