"""What a loss in torch costs beside the built-in one, and what a toggle back costs.

python benchmarks/losses.py [rows of workloads.py, toggle] [--cpu-time]
"""

import functools
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import workloads
from huggingface_hub import hf_hub_download

import ortlab

ROUNDS = 12


def timed(call):
    clock = time.process_time if "--cpu-time" in sys.argv else time.perf_counter
    started = clock()
    call()
    return clock() - started


def torch_loss(name):
    module, inputs, labels = workloads.make(name)
    with tempfile.TemporaryDirectory() as folder:
        model = workloads.exported(name, module, inputs, Path(folder, "model.onnx"))
    batch = tuple(each.numpy() for each in inputs), labels.numpy()
    sessions = [ortlab.Session(model.copy(), loss) for loss in (None, torch.nn.functional.cross_entropy)]
    rounds = [[timed(functools.partial(each.step, *batch)) for each in sessions] for _ in range(ROUNDS)]
    built_in, in_torch = map(statistics.median, zip(*rounds[2:], strict=True))
    print(
        f"| {workloads.WORK[name].title} | {1000 * built_in:.1f} ms | {in_torch / built_in:.2f} |", flush=True
    )


def toggle():
    """The extra time of the step after a toggle, in starts of an InferenceSession."""
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    ids = np.random.default_rng(0).integers(1000, 9000, (8, 32))
    tokens = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    session = ortlab.Session(ortlab.load(path).replace_head(2))
    step = functools.partial(session.step, tokens, np.arange(8) % 2)
    start = min(timed(lambda: onnxruntime.InferenceSession(path)) for _ in range(3))
    session.model.train_only("head.*"), step()
    print("\n| MiniLM, a toggle to | Extra starts of an InferenceSession |\n|---|---|")
    for title, patterns in [
        ("the last layer", ["*layer.5.*", "head.*"]),
        ("all", ["*"]),
        ("the last layer, again", ["*layer.5.*", "head.*"]),
        ("all, again", ["*"]),
    ]:
        session.model.train_only(*patterns)
        first, *later = (timed(step) for _ in range(4))
        print(f"| {title} | {(first - statistics.median(later)) / start:.2f} |", flush=True)


if __name__ == "__main__":
    chosen = [name for name in sys.argv[1:] if name != "--cpu-time"] or ["resnet", "toggle"]
    if rows := [name for name in chosen if name != "toggle"]:
        print("| Model | A step with CrossEntropy | Times that, with losses.Torch |\n|---|---|---|")
        for name in rows:
            torch_loss(name)
    if "toggle" in chosen:
        toggle()
