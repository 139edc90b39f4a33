import ortlab


def given(monkeypatch):
    """tests/extensions builds real libraries. Here the reader's own is the installed one."""
    register = ortlab.extensions.register
    monkeypatch.setattr(ortlab.extensions, "register", lambda name: register("onnxruntime_extensions"))


def check(names):
    losses = names["session"].history.loss
    assert losses[-1] < losses[0]
