"""WebGPU beside the CPU. Set ORTLAB_TEST_WEBGPU=1 where the provider runs, as .ci/run does."""

import dataclasses
import gc
import os
import subprocess
import sys

import numpy as np
import pytest
from networks import NETWORKS, network

import ortlab
from ortlab import optim
from ortlab.autodiff import rules
from ortlab.runtime.devices import Device
from support import assert_close, assert_same, mlp, points, weights

pytestmark = [
    pytest.mark.skipif(not os.environ.get("ORTLAB_TEST_WEBGPU"), reason="ORTLAB_TEST_WEBGPU is not set"),
    pytest.mark.filterwarnings("error:This step differs"),
]
X, Y = points(16)


def both(model=None, **settings):
    model = model or mlp(dropout=True)
    return [
        ortlab.Session(model.copy(), device=device, threads=1, **settings) for device in ("webgpu", "cpu")
    ]


def assert_alike(gpu, cpu, x=X, y=Y, steps=3):
    np.testing.assert_allclose(*([each.step(x, y) for _ in range(steps)] for each in (gpu, cpu)), atol=1e-4)
    assert_close(weights(gpu.model), weights(cpu.model), 1e-4)


def test_it_starts_after_a_graph_was_drawn():
    script = """import ortlab, pygraphviz
ortlab.Session(ortlab.toys.mlp([2, 2]), device="webgpu").step([[0, 1]], [0])"""
    fresh = {name: value for name, value in os.environ.items() if name != "NODEVICE_SELECT"}
    assert subprocess.run([sys.executable, "-c", script], env=fresh, timeout=300).returncode == 0


@pytest.mark.parametrize("name", NETWORKS)
def test_twenty_steps_give_the_cpus_losses(name):
    model, x, y = network(name)
    gpu, cpu = both(model, optimizer=optim.SGD(0.05, 0.9, clip_norm=1))
    assert_alike(gpu, cpu, x, y, 20)
    assert gpu.evaluate((x, y)) == pytest.approx(cpu.evaluate((x, y)), abs=1e-4)
    profile = gpu.profile(x, y, runs=1)
    assert bool(profile.on_cpu) == (name == "LSTM") == ("On the CPU" in repr(profile)), profile.on_cpu


@pytest.mark.parametrize(
    "rule", [optim.AdamW({"w*": 0.01, "*": 0.003}), optim.Lion(0.01), optim.Muon(0.01)], ids=repr
)
def test_rules(rule):
    assert_alike(*both(optimizer=rule))


def test_no_weight_crosses_to_the_host_or_back_during_steps(monkeypatch):
    gpu, cpu = both()
    gpu.step(X, Y), cpu.step(X, Y)
    crossed, read, write = [], Device.read, Device.write
    monkeypatch.setattr(Device, "read", lambda *given: crossed.append("down") or read(*given))
    monkeypatch.setattr(
        Device,
        "write",
        lambda *given: crossed.extend(["up"] * isinstance(given[1], np.ndarray)) or write(*given),
    )
    for session in (gpu, cpu):
        session.fit([(X, Y)] * 5, callbacks=AfterEachStep(lambda: crossed.append("end")), progress=False)
    assert crossed[:5] == ["end"] * 5
    np.testing.assert_allclose(gpu.predict(X), cpu.predict(X), atol=1e-4)
    assert crossed.count("down") == 4 and gpu.profile(X, Y, runs=1).on_cpu == {}


class AfterEachStep(ortlab.Callback):
    def __init__(self, function):
        self.on_step = lambda session: function()


def test_toggles_assignments_accumulation_and_reset():
    gpu, cpu = sessions = both(accumulate=2)
    for change in (
        lambda session: session.model.freeze("w1"),
        lambda session: setattr(session.model.parameters["w1"], "value", weights(mlp())["w1"] / 2),
        lambda session: ortlab.Session(session.model, optimizer=optim.SGD(0.1)).step(X, Y),
        lambda session: session.model.unfreeze(),
        lambda session: session.model.add_lora(rank=2),
        lambda session: session.reset(),
    ):
        for session in sessions:
            change(session)
        assert_alike(gpu, cpu)


def test_a_kernel_that_is_wrong_on_the_gpu_gets_a_warning(monkeypatch):
    wrong = dataclasses.replace(rules.ON_GPU["LogSoftmax"], function=lambda g, x, axis: 1.1 * x)
    monkeypatch.setitem(rules.ON_GPU, "LogSoftmax", wrong)
    with pytest.warns(UserWarning, match="differs between the GPU and the CPU.*'w1'"):
        both()[0].step(X, Y)


def test_the_views_norms():
    found = []
    for session in both():
        session.model.core.norm_readers.add(session)
        session.step(X, Y)
        found.append(session.model.core.update_norms)
    assert_close(*found, 1e-5)


def test_a_step_that_diverges_changes_nothing():
    gpu, cpu = both()
    assert_alike(gpu, cpu)
    before, gpu.lr = weights(gpu.model), 1e45
    with pytest.raises(ortlab.DivergedError):
        gpu.step(X, Y)
    gpu.lr = cpu.lr
    assert_same(weights(gpu.model), before)
    assert_alike(gpu, cpu)


def test_a_saved_session_goes_on_on_another_device(tmp_path):
    for session in (sessions := both(accumulate=2)):
        session.fit([(X, Y)] * 3)
        session.save(tmp_path / session.device)
    assert_alike(ortlab.Session.load(tmp_path / "cpu", device="webgpu"), sessions[1])
    assert_alike(sessions[0], ortlab.Session.load(tmp_path / "webgpu"))


def test_the_model_gets_its_weights_after_the_session_has_gone():
    gpu, cpu = both()
    gpu.step(X, Y), cpu.step(X, Y)
    model = gpu.model
    del gpu
    gc.collect()
    assert_close(weights(model), weights(cpu.model), 1e-5)


def test_a_predictor_follows_the_live_weights():
    gpu, cpu = both()
    predictor = ortlab.Predictor(gpu.model, device="webgpu")
    for _ in range(2):
        gpu.step(X, Y), cpu.step(X, Y)
        np.testing.assert_allclose(predictor(X), cpu.predict(X), atol=1e-4)
