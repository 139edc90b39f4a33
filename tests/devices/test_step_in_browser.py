"""The exported step in Chromium, on the current onnxruntime-web, served on loopback."""

import numpy as np
import pytest
from sklearn.datasets import load_digits

import ortlab
from chromium_driver import served, unpack_from_npm
from support import assert_close, graph, normal, weights

TRAIN = """async ([batches, all, proxy]) => {
    const ort = await import("./package/dist/ort.wasm.min.mjs");
    const { Trainer } = await import("./step/trainer.js");
    ort.env.wasm.proxy = proxy;
    const images = (values) => new ort.Tensor("float32", values, [values.length / 64, 64]);
    const trainer = await Trainer.open(ort, "./step");
    const steps = batches.map(([x, y]) => trainer.step({ x: images(x), target: new ort.Tensor("int64", y) }));
    const x = images(all);
    const [losses] = await Promise.all([Promise.all(steps), trainer.predict({ x })]);
    await trainer.step({ x }).catch(() => {});  // It lacks its target.
    const { logits } = await trainer.predict({ x });
    return [losses, Array.from(logits.data), Array.from(trainer.save())];
}"""


def digits_session():
    text = """g (float[n, 64] x) => (float[n, 10] logits) {
        a = Gemm(x, w1, b1)  r = Relu(a)  h, kept = Dropout(r, rate, on)  logits = MatMul(h, w2) }"""
    stored = {"w1": normal(64, 32) / 8, "b1": normal(32) / 8, "w2": normal(32, 10) / 6}
    model = ortlab.load(graph(text, rate=np.float32(0.1), on=np.array(True), **stored))
    return ortlab.Session(model, optimizer=ortlab.optim.AdamW(0.01, clip_norm=1))


@pytest.mark.slow
def test_the_digits_train_in_a_browser_and_come_back(tmp_path):
    unpack_from_npm("onnxruntime-web", tmp_path)
    x, y = load_digits(return_X_y=True)
    x = (x / 16).astype(np.float32)
    batches = [(x[at::28], y[at::28]) for at in range(28)] * 2
    session, twin = digits_session(), digits_session()
    session.export_step(tmp_path / "step")

    with served(tmp_path) as (page, home):
        page.goto(home)
        given = [[[a.ravel().tolist(), b.tolist()] for a, b in batches], x.ravel().tolist()]
        losses, logits, state = page.evaluate(TRAIN, [*given, False])
        page.reload()
        assert page.evaluate(TRAIN, [*given, True]) == [losses, logits, state]  # In a worker.

    np.testing.assert_allclose(losses, [twin.step(*batch) for batch in batches], atol=1e-4)
    (tmp_path / "step/state.safetensors").write_bytes(bytes(state))
    session.import_step(tmp_path / "step")
    assert_close(weights(session.model), weights(twin.model), 1e-4)
    np.testing.assert_allclose(np.reshape(logits, (-1, 10)), session.predict(x), atol=1e-4)
    assert session.evaluate((x, y))["accuracy"] > 0.85
    assert session.step(x, y) == pytest.approx(twin.step(x, y), abs=1e-4)
