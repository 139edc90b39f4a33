import os

import pytest
from hypothesis import HealthCheck, settings

from op_library import compiler

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # The tests themselves run in parallel.

SLOW_FIXTURES = {"lab", "build_library"}  # A browser, and headers that are downloaded.


@pytest.hookimpl(tryfirst=True)  # Before `-m` chooses.
def pytest_collection_modifyitems(items):
    for item in items:
        if SLOW_FIXTURES.intersection(getattr(item, "fixturenames", ())):
            item.add_marker(pytest.mark.slow)


def pytest_runtest_setup(item):
    from ortlab.runtime.api import TRAINING_WHEEL

    if item.get_closest_marker("training_wheel") and not TRAINING_WHEEL:
        pytest.skip("needs onnxruntime-training")


@pytest.fixture
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(scope="session")
def build_library(tmp_path_factory):
    return compiler(tmp_path_factory.mktemp("libraries"))


@pytest.fixture
def undoing_registrations():
    import ortlab
    from ortlab.base.config import DEFINED
    from ortlab.model import custom_ops

    rules, libraries = dict(DEFINED), ortlab.extensions.registered()
    operators = {*custom_ops.FORWARDS, *custom_ops.BACKWARDS}
    yield
    DEFINED.clear(), DEFINED.update(rules)
    for _, name in {*custom_ops.FORWARDS, *custom_ops.BACKWARDS} - operators:
        ortlab.extensions.remove(name)
    for library in ortlab.extensions.registered():
        if library not in libraries:
            ortlab.extensions.remove(library)
