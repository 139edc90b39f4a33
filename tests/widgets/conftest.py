import os
import shutil

import pytest

from jupyterlab_driver import running_lab


@pytest.fixture(scope="session")
def lab(tmp_path_factory):
    if not (shutil.which("chromium") or shutil.which("chromium-browser")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on PATH.")
    with running_lab(tmp_path_factory.mktemp("lab")) as opened:
        yield opened
