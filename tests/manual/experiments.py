from concurrent.futures import ThreadPoolExecutor


def given(monkeypatch):
    """tests/experiments starts a real cluster."""
    monkeypatch.setattr("dask.distributed.Client", lambda address: ThreadPoolExecutor(1))
