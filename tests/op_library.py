"""Compiles op_library.c against the runtime's headers, which come from conda-forge."""

import functools
import os
import shutil
import subprocess
from pathlib import Path

import pytest


def compiler(folder):
    conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if not conda or not shutil.which("cc"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            "This needs cc, and micromamba, mamba or conda."
        )
    options = ["--yes", "--quiet", "--no-deps", "--override-channels", "--channel", "conda-forge"]
    subprocess.run(
        [conda, "create", *options, "--prefix", folder / "headers", "onnxruntime-cpp=1.16.3=*cpu"], check=True
    )
    header = next((folder / "headers").rglob("onnxruntime_c_api.h"))

    @functools.cache
    def build(name, *macros):
        path, source = folder / f"lib{name}.so", Path(__file__).with_suffix(".c")
        subprocess.run(
            [
                "cc",
                "-shared",
                "-fPIC",
                f"-I{header.parent}",
                *(f"-D{each}" for each in macros),
                source,
                "-o",
                path,
            ],
            check=True,
        )
        return path

    return build
