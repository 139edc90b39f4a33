import pytest

from jupyterlab_driver import running_lab


@pytest.fixture(scope="session")
def lab(tmp_path_factory):
    with running_lab(tmp_path_factory.mktemp("lab")) as opened:
        yield opened
