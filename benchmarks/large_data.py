"""`fit` and `predict` through a memory map, with the process's own memory capped at 1 GB. It needs Linux,
and as much free disk as the map is large.

python benchmarks/large_data.py [gigabytes]
"""

import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

WIDTH, BLOCK = 3072, 4096


def write(path, rows):
    """Random rows of two classes, which differ in their mean. Returns the labels."""
    random = np.random.default_rng(0)
    noise, labels = random.standard_normal((BLOCK, WIDTH), np.float32), random.integers(2, size=rows)
    with path.open("wb") as file:
        for at in range(0, rows, BLOCK):
            shifts = labels[at : at + BLOCK, None].astype(np.float32) / 10
            (noise[: len(shifts)] + shifts).tofile(file)
    return labels


def timed(function):
    wall, processor = time.perf_counter(), time.process_time()
    result = function()
    return result, f"{time.perf_counter() - wall:.1f} s ({time.process_time() - processor:.1f} s of CPU)"


def measure(x, labels):
    import ortlab

    session = ortlab.Session(ortlab.toys.mlp([WIDTH, 32, 2], "relu"), threads=1)
    _, fitting = timed(lambda: session.fit((x, labels), batch_size=128, progress=False))
    scores, predicting = timed(lambda: session.predict(x))
    accuracy = np.mean(scores.argmax(1) == labels)
    print(f"{x.nbytes / 1e9:.2f} GB: fit {fitting}, predict {predicting}, accuracy {accuracy:.3f}")


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (10**9, 10**9))
    rows = round(float(sys.argv[1] if len(sys.argv) > 1 else 5) * 1e9 / (4 * WIDTH))
    with tempfile.TemporaryDirectory() as folder:
        labels = write(path := Path(folder) / "x.f32", rows)
        for count in (rows // 10, rows):
            measure(np.memmap(path, np.float32, "r", shape=(count, WIDTH)), labels[:count])
