import pytest

from ortlab import extensions


@pytest.fixture(autouse=True)
def nothing_stays_registered():
    yield
    for library in extensions.registered():
        extensions.remove(library)
