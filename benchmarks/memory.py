"""Memory over a long run, and for a model of 3 GB. That one needs 7 GB of disk and 8 GB of memory.

python benchmarks/memory.py
"""

import multiprocessing
import tempfile
from pathlib import Path

import numpy as np
from graphs import write_wide_stack
from measuring import megabytes, peak_megabytes


def long_run():
    import ortlab

    random, sizes = np.random.default_rng(0), []
    data = random.standard_normal((6400, 784), np.float32), random.integers(10, size=6400)
    session = ortlab.Session(ortlab.toys.mlp([784, 500, 100, 10], "relu"))
    for toggle in range(100):
        session.model.train_only(["*", "head.*", "hidden1.*", "*.bias"][toggle % 4])
        session.fit(data, progress=False)
        sizes.append(megabytes())
    quarters = ", ".join(f"{max(sizes[at : at + 25]):.0f}" for at in range(0, 100, 25))
    print(f"{len(session.history.loss):,} steps and 100 toggles. The most in each quarter: {quarters} MB.")


def with_onnx(path):
    import onnx

    onnx.load(path)
    print(f"onnx.load: {peak_megabytes():.0f} MB.")


def inspect(path):
    import ortlab

    model = ortlab.load(path)
    repr(model), model._repr_mimebundle_(), ortlab.widgets.ParameterTable(model)
    view = ortlab.widgets.GraphView(model, training=True)
    view.training = False
    for name in model.parameters:
        view.select(name)
    print(f"Summary, graph, table and every histogram: {peak_megabytes():.0f} MB.")


def tune(path):
    import ortlab

    model = ortlab.load(path).replace_head(4).add_lora("layers.4?.*")
    session, x = ortlab.Session(model), np.random.default_rng(0).standard_normal((16, 4096), np.float32)
    losses = session.fit((x, np.arange(16) % 4), epochs=10, progress=False).loss
    expected = session.predict(x)
    model.save(path.with_name("tuned.onnx"))
    peak = peak_megabytes()
    del model, session
    np.testing.assert_allclose(ortlab.Predictor(path.with_name("tuned.onnx"))(x), expected, atol=1e-3)
    print(
        f"A new head and adapters, trained (loss {losses[0]:.2f} to {losses[-1]:.2f}) and saved: {peak:.0f} "
        "MB."
    )


def alone(function, *arguments):
    process = multiprocessing.get_context("spawn").Process(target=function, args=arguments)
    process.start()
    process.join()


if __name__ == "__main__":
    alone(long_run)
    with tempfile.TemporaryDirectory() as folder:
        wide = write_wide_stack(Path(folder), gigabytes=3)
        print(f"Peaks for a model of {wide.with_suffix('.data').stat().st_size / 2**20:.0f} MB:", flush=True)
        for function in (with_onnx, inspect, tune):
            alone(function, wide)
