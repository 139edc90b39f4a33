import random
import threading
import time

import numpy as np
import pytest

import ortlab
from ortlab.widgets import Workbench
from support import assert_same, graph, mlp, normal, points, weights
from widgets.clicking import click


def clicks_on(bench):
    controls = bench.children[0]
    return [
        *(
            lambda action=action: click(controls, action)
            for action in "start start start pause step stop reset".split()
        ),
        lambda: click(bench.table, "set", names=["w1", "b2"], learn=False),
        lambda: click(bench.table, "set", names=["w1"], learn=True),
        lambda: click(bench.table, "preset", name="head", blocks=1),
        lambda: click(bench.graph, "switch", name="training", value=True),
        lambda: click(bench.graph, "switch", name="overlay", value="gradients"),
        lambda: click(bench.picker, "kind", kind="SGD"),
        lambda: click(bench.picker, "kind", kind="Adam"),
        lambda: click(bench.picker, "field", name="lr", text="0.02"),
        lambda: click(bench.picker, "schedule", schedule="Cosine"),
    ]


def settle(session):
    for thread in threading.enumerate():
        if thread.name == "ortlab reset":
            thread.join()
    session.stop()


@pytest.mark.parametrize("seed", range(4))
def test_the_code_repeats_random_clicks_exactly(seed):
    session, chance = ortlab.Session(mlp(dropout=True)), random.Random(seed)
    bench = Workbench(session, points(), points(9), epochs=[3, 10**6][seed % 2], batch_size=20)
    for at, action in enumerate(chance.choices(clicks_on(bench), k=50)):
        action()
        time.sleep(chance.random() * 0.01)
        if at == 30:
            settle(session)
            session.model.replace_head(3) if seed < 2 else session.model.add_lora("w1")
    settle(session)
    click(bench.children[0], "step")
    session.advance(3)
    session.stop()
    twin = ortlab.Session(mlp(dropout=True))
    exec(bench.code, {"ortlab": ortlab, "session": twin, "data": points(), "validation": points(9)})
    assert_same(weights(twin.model), weights(session.model))
    assert twin.history.loss == session.history.loss and twin.model.trainable == session.model.trainable


def test_a_plain_run_reads_as_fit():
    session = ortlab.Session(ortlab.toys.mlp([4, 5, 5, 3]))
    bench = Workbench(session, points(), epochs=2)
    session.model.freeze("hidden1.*", "hidden2.bias")
    click(bench.children[0], "start")
    session.wait()
    assert bench.code.splitlines()[1:] == [
        "model.train_only('hidden2.weight', 'head.*')",
        "session.optimizer = ortlab.optim.AdamW(lr=0.001)",
        "session.fit(data, epochs=2, batch_size=32)",
    ]


def test_random_clicks_and_reads_from_two_threads(tmp_path):
    session, errors = ortlab.Session(mlp(dropout=True)), []
    bench = Workbench(session, points(), points(9), epochs=10**6)
    reads = [
        lambda: session.evaluate(points()),
        lambda: session.predict(points()[0]),
        lambda: session.save(tmp_path / "s"),
        lambda: (bench.code, repr(session.model), session.history.to_frame(), bench.graph.select("w2")),
    ]

    def fire(seed):
        try:
            for action in random.Random(seed).choices(clicks_on(bench) + reads, k=200):
                action()
                time.sleep(0.002)
        except BaseException as error:
            errors.append(error)

    threads = [threading.Thread(target=fire, args=(seed,), daemon=True) for seed in (1, 2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(120)
    assert not any(thread.is_alive() for thread in threads) and not errors
    settle(session)
    session.wait()
    assert all(np.isfinite(value).all() for value in weights(session.model).values())
    assert bench.table.trainable == session.model.trainable


def test_speed_and_time_left(monkeypatch):
    session, now = ortlab.Session(mlp()), [0.0]
    monkeypatch.setattr("ortlab.widgets.run_controls.time", type("Clock", (), {"monotonic": lambda: now[0]}))
    controls, seen = Workbench(session, points()).children[0], []

    def tick(session):
        controls._throttle.now()
        seen.append(controls.state)
        now[0] += 4

    session.fit(points(), epochs=5, batch_size=48, callbacks=tick)
    assert (seen[2]["speed"], seen[2]["left"], seen[2]["done"]) == (0.25, 8, 0.6)


def test_an_encoder_opens_at_the_fine_tuning_tab():
    source = graph(
        "g (int64[n, t] i) => (float[n, t, 6] y) { e = Gather(table, i)  y = Tanh(e) }", table=normal(9, 6)
    )
    session = ortlab.Session(ortlab.load(source))
    bench = Workbench(session, (np.arange(9).reshape(9, 1).repeat(2, 1), np.arange(9) % 4), epochs=1)
    assert bench._tabs["tools"] == "Fine-tune"
    tuner = bench._parts["tuner"]
    click(tuner, "head", classes=tuner.state["classes"])
    click(bench.children[0], "start")
    assert len(session.wait().loss) == 1 and session.model.outputs == {"logits": ("n", 4)}
