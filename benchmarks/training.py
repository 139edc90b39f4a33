"""A full training step through the public API, beside torch, torch.compile and stock ONNX Runtime.

python benchmarks/training.py [rows of workloads.py, head, toggle]

Each way runs in a process of its own, so that its memory can be told, and the processes take turns.
"plain" is ortlab on plain onnxruntime, after `pip install --no-deps --target .venv-plain onnxruntime`.
"""

import contextlib
import functools
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from measuring import HERE, peak_megabytes

THREADS, ROUNDS, TURN = 2, 11, 0.3
WAYS = ("ortlab", "plain", "ORTModule", "torch", "compiled")
WITH_STOCK = ("tiny", "mlp", "cnn", "resnet", "transformer", "minilm")
MINILM_FILE = ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
HEAD_SAMPLES, HEAD_EPOCHS = 1024, 10


def adapted_minilm():
    from huggingface_hub import hf_hub_download

    import ortlab

    model = ortlab.load(hf_hub_download(*MINILM_FILE))
    return model.replace_head(10).add_lora("*.query.weight", "*.value.weight")


def prepare(name, folder):
    """Writes the batch, the model for ortlab, and the artifacts that stock ONNX Runtime makes for itself."""
    import onnx
    import torch
    import workloads

    import ortlab

    module, inputs, labels = workloads.make("resnet" if name == "head" else name)
    if name == "head":
        module.eval().requires_grad_(False).fc.requires_grad_(True)
        inputs, labels = (torch.randn(HEAD_SAMPLES, 3, 64, 64),), torch.randint(10, (HEAD_SAMPLES,))
    np.savez(folder / "batch.npz", *inputs, labels)
    row = "resnet" if name == "head" else name
    model = (
        adapted_minilm() if name == "minilm" else workloads.exported(row, module, inputs, folder / "m.onnx")
    )
    for own in model.trainable if name == "minilm" else ():
        twin = module.get_parameter(own if own.startswith("head") else f"bert.{own}")
        twin.data = torch.from_numpy(model.parameters[own].value)
    torch.save(module.state_dict(), folder / "state.pt")
    ortlab.Session(model).save(folder / "session")
    if name not in WITH_STOCK:
        return
    mode = (
        torch.onnx.TrainingMode.TRAINING
        if module.training and name != "minilm"
        else torch.onnx.TrainingMode.EVAL
    )
    # From opset 17 on torch writes LayerNormalization, whose gradient stock ONNX Runtime fails to build.
    torch.onnx.export(
        module,
        inputs,
        folder / "stock.onnx",
        dynamo=False,
        opset_version=16,
        training=mode,
        do_constant_folding=False,
    )
    from onnxruntime.training import artifacts

    graph = onnx.load(folder / "stock.onnx")
    learning = {own for own, each in module.named_parameters() if each.requires_grad}
    names = [tensor.name for tensor in graph.graph.initializer]
    with contextlib.chdir(folder):
        artifacts.generate_artifacts(
            graph,
            [own for own in names if own in learning],
            [own for own in names if own not in learning],
            artifacts.LossType.CrossEntropyLoss,
            artifacts.OptimType.AdamW,
        )
        optimizer = onnx.load("optimizer_model.onnx")
        optimizer.ir_version = 10
        for entry in optimizer.opset_import:
            entry.version = min(entry.version, 21)
        onnx.save(optimizer, "optimizer_model.onnx")


def ortlab_step(name, folder, inputs, labels):
    import ortlab

    session = ortlab.Session.load(folder / "session", threads=THREADS)
    given = inputs[0] if len(inputs) == 1 else tuple(inputs)
    if name == "head":
        return lambda: session.fit((given, labels), batch_size=16, shuffle=False, progress=False).loss[-1]
    return lambda: session.step(given, labels)


def torch_step(name, folder, inputs, labels, way):
    import torch
    import workloads

    torch.set_num_threads(THREADS)
    module = workloads.make("resnet" if name == "head" else name)[0]
    module.load_state_dict(torch.load(folder / "state.pt"))
    if name == "head":
        module.eval().requires_grad_(False).fc.requires_grad_(True)
    optimizer = torch.optim.AdamW([each for each in module.parameters() if each.requires_grad], fused=True)
    forward = torch.compile(module) if way == "compiled" else module
    if way == "ORTModule":
        import ortlab

        forward = ortlab.ORTModule(module)
    tensors = [torch.from_numpy(each) for each in (*inputs, labels)]
    batches = list(zip(*(each.split(16) for each in tensors), strict=True)) if name == "head" else [tensors]

    def step():
        for *x, y in batches:
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(forward(*x), y)
            loss.backward()
            optimizer.step()
        return loss.item()

    return step


def stock_step(name, folder, inputs, labels):
    import onnxruntime
    from onnxruntime.training import api

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = THREADS, 3
    state = api.CheckpointState.load_checkpoint(folder / "checkpoint")
    module = api.Module(folder / "training_model.onnx", state, session_options=options)
    optimizer = api.Optimizer(folder / "optimizer_model.onnx", module)

    def step():
        module.lazy_reset_grad()
        loss = module(*inputs, labels)
        optimizer.step()
        return float(loss)

    return step


def serve(way, name, folder, pipe):
    *inputs, labels = np.load(folder / "batch.npz").values()
    if way == "plain":
        sys.path.insert(0, str(HERE.parent / ".venv-plain"))
        from ortlab.runtime.api import TRAINING_WHEEL

        assert not TRAINING_WHEEL, __doc__
    make = {"ortlab": ortlab_step, "plain": ortlab_step, "stock": stock_step}
    step = make.get(way, functools.partial(torch_step, way=way))(name, folder, inputs, labels)
    while seconds := pipe.recv():
        times, losses, end = [], [], time.perf_counter() + seconds
        while time.perf_counter() < end or not times:
            started = time.perf_counter()
            losses.append(step())
            times.append(time.perf_counter() - started)
        pipe.send((statistics.median(times), losses[0], peak_megabytes()))


def quietly(function, *arguments):
    """The exporter and stock ONNX Runtime print much, partly from C++."""
    with (arguments[-1 if function is prepare else -2] / "log").open("a") as log:
        os.dup2(log.fileno(), 1), os.dup2(log.fileno(), 2)
        function(*arguments)


@contextlib.contextmanager
def contenders(name, ways):
    """Gives `turn(way, seconds)`, which returns the median time, the first loss and the peak memory."""
    context, pipes, processes = multiprocessing.get_context("spawn"), {}, []

    def turn(way, seconds=1e-9):
        time.sleep(0.1)  # The last one's threads stop spinning.
        pipes[way].send(seconds)
        return pipes[way].recv()

    with tempfile.TemporaryDirectory() as place:
        folder = Path(place)
        try:
            (making := context.Process(target=quietly, args=(prepare, name, folder))).start()
            making.join()
            for way in ways:
                pipes[way], theirs = context.Pipe()
                processes.append(context.Process(target=quietly, args=(serve, way, name, folder, theirs)))
                processes[-1].start()
                theirs.close()
            yield turn
        except (EOFError, OSError):
            sys.exit((folder / "log").read_text()[-3000:])
        finally:
            for pipe in pipes.values():
                pipe.close()
            for process in processes:
                process.join(30)
                process.kill()


def check(losses):
    """The first loss shows the same model, and the second the same update. Stock AdamW has other defaults."""
    for way, own in losses.items():
        np.testing.assert_allclose(own[0], losses["torch"][0], rtol=1e-3, err_msg=way)
        if way != "stock":  # Adam's first update is the gradient's sign, which magnifies rounding.
            np.testing.assert_allclose(own[1], losses["torch"][1], rtol=1e-2, err_msg=way)


def report_steps(name, rate):
    """Returns the faster torch's time over that of each of our three ways."""
    import arithmetic
    import workloads

    ways = (*WAYS, "stock") if name in WITH_STOCK else WAYS
    with contenders(name, ways) as turn:
        with ThreadPoolExecutor() as pool:  # The first steps export and compile, and are not timed.
            firsts = pool.map(lambda way: [turn(way)[1] for _ in range(2)], ways)
            check(dict(zip(ways, firsts, strict=True)))
        rounds = [{way: turn(way, TURN) for way in ways} for _ in range(ROUNDS)]
    times = {way: np.array([each[way][0] for each in rounds]) for way in ways}
    best = min(("torch", "compiled"), key=lambda way: np.median(times[way]))
    ratios = [np.median(times[best] / times[way]) for way in WAYS[:3]]
    low, high = np.percentile(times[best] / times["ortlab"], [25, 75])
    cells = [f"{1000 * np.median(times[way]):.3g}" for way in ("ortlab", "torch", "compiled")]
    cells += [f"**{ratios[0]:.2f}** ({low:.2f} to {high:.2f})", f"{ratios[1]:.2f}", f"{ratios[2]:.2f}"]
    cells.append(f"{np.median(times[best] / times['stock']):.2f}" if "stock" in ways else "")
    cells.append(f"{arithmetic.of_step(*workloads.make(name)) / np.median(times['ortlab']) / rate:.0%}")
    cells.append(" / ".join(f"{rounds[-1][way][2]:.0f}" for way in ("ortlab", "torch")))
    print(f"| {workloads.WORK[name].title} | {' | '.join(cells)} |", flush=True)
    return ratios


def report_table(names):
    import arithmetic

    rate = arithmetic.matrix_rate(THREADS)
    print(f"A large matrix product runs at {rate / 1e9:.0f} GFLOP/s.\n")
    print("| Work | ortlab | torch | compiled | Ratio | Plain | ORTModule | Stock | Of the rate | Peak MB |")
    print("|---" * 10 + "|")
    ratios = {name: report_steps(name, rate) for name in names}
    if counted := [own for name, own in ratios.items() if name != "tiny"]:
        ours, plain, wrapped = (statistics.geometric_mean(each) for each in zip(*counted, strict=True))
        means = f"**{ours:.2f}** | {plain:.2f} | {wrapped:.2f}"
        print(f"| Geometric mean, without the smallest | | | | {means} | | | |")


def report_head():
    ways = ("ortlab", "torch")
    with contenders("head", ways) as turn:
        epochs = [{way: turn(way) for way in ways} for _ in range(HEAD_EPOCHS)]
    check({way: [each[way][1] for each in epochs] for way in ways})
    ours, theirs = (np.array([each[way][0] for each in epochs]) for way in ways)
    memory = " / ".join(f"{epochs[-1][way][2]:.0f}" for way in ways)
    print(
        f"\nResNet-18, head only: {ours.sum():.2f} s against {theirs.sum():.2f} s, ratio "
        f"{theirs.sum() / ours.sum():.1f}. First epoch {theirs[0] / ours[0]:.2f}, later ones "
        f"{np.median(theirs[1:] / ours[1:]):.0f}. Peak MB {memory}."
    )


def report_toggle():
    import ortlab

    model, ids = adapted_minilm(), np.random.default_rng(0).integers(1000, 30000, (16, 64))
    session, batch = ortlab.Session(model, threads=THREADS), ((ids, ids * 0 + 1, ids * 0), np.arange(16) % 10)
    session.step(*batch)
    times = []
    for toggle in (
        model.unfreeze,
        lambda: model.freeze("embeddings.*"),
        lambda: model.freeze("*.layer.[0-3].*"),
    ):
        started = time.perf_counter()
        toggle()
        session.fit(batch, batch_size=16, progress=False)
        times.append(time.perf_counter() - started)
    print(f"\nMiniLM, from a toggle to the end of the next step: {min(times):.2f} to {max(times):.2f} s.")


if __name__ == "__main__":
    from workloads import WORK

    chosen = sys.argv[1:] or [*WORK, "head", "toggle"]
    if rows := [name for name in chosen if name not in ("head", "toggle")]:
        report_table(rows)
    if "head" in chosen:
        report_head()
    if "toggle" in chosen:
        report_toggle()
