"""The time and memory that `read_data` takes for a large CSV file, beside `pandas.read_csv`.

    python benchmarks/csv_reading.py [megabytes]

Each measurement has a process of its own. Memory is the growth of its peak, with pandas already imported.
"""

import json
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import measuring
import numpy as np
import pandas as pd

import ortlab

ROWS = 2000


def tables():
    """Pixels and measurements for a model of the user's own, and a mixed table for `from_table`."""
    random = np.random.default_rng(0)
    label = random.integers(0, 3, ROWS)
    pixels = random.integers(0, 256, (ROWS, 784)) * (random.random((ROWS, 784)) < 0.2)
    mixed = {
        "age": random.integers(18, 90, ROWS),
        "income": np.where(random.random(ROWS) < 0.1, np.nan, random.lognormal(10, 1, ROWS).round(2)),
        "town": random.choice(["Oslo", "Lima", "São Paulo", "Washington, D.C."], ROWS),
        "member": random.choice(["yes", "no"], ROWS),
        "joined": np.datetime64("2020-01-01") + random.integers(0, 2000, ROWS),
    }
    mixed |= {f"score {at}": random.normal(size=ROWS).round(4) for at in range(5)}
    return {
        "pixels": pd.DataFrame(pixels).add_prefix("p").assign(label=label),
        "measurements": pd.DataFrame(random.normal(size=(ROWS, 20)).round(5))
        .add_prefix("x")
        .assign(label=label),
        "mixed": pd.DataFrame(mixed).assign(label=np.array(["low", "mid", "high"])[label]),
    }


def measure(path, reader):
    warnings.simplefilter("ignore")
    width = {"pixels": 784, "measurements": 20}.get(Path(path).stem)
    model, read_data = width and ortlab.toys.mlp([width, 3]), ortlab.read_data
    before, started = measuring.peak_megabytes(), time.process_time()
    pd.read_csv(path) if reader == "pandas" else read_data(path, model)
    print(json.dumps([time.process_time() - started, measuring.peak_megabytes() - before]))


def main(megabytes=100):
    print(f"{'file':14}{'MB':>5}{'pandas s':>10}{'ortlab s':>10}{'time':>7}{'memory':>8}")
    with tempfile.TemporaryDirectory() as folder:
        for name, frame in tables().items():
            path, rows = Path(folder) / f"{name}.csv", frame.to_csv(index=False, header=False).encode()
            path.write_bytes(
                ",".join(frame).encode() + b"\n" + rows * round(float(megabytes) * 2**20 / len(rows))
            )
            (peer, _), (own, memory) = (
                json.loads(subprocess.check_output([sys.executable, __file__, "--measure", path, reader]))
                for reader in ("pandas", "ortlab")
            )
            size = path.stat().st_size / 2**20
            print(
                f"{name:14}{size:5.0f}{peer:10.2f}{own:10.2f}{own / peer:6.1f}x{memory / size:7.1f}x",
                flush=True,
            )
            path.unlink()
    print("The aims are 3 times pandas' CPU time, and 5 times the file's size.")


if __name__ == "__main__":
    measure(*sys.argv[2:]) if sys.argv[1:2] == ["--measure"] else main(*sys.argv[1:])
