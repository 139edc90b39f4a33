"""Test accuracy of an MLP 256-128-100 on Fashion-MNIST, beside the same loop in torch.

python benchmarks/fashion_mnist.py [folder]

The data set is by Han Xiao, Kashif Rasul and Roland Vollgraf. Debian has it as `dataset-fashion-mnist`.
"""

import gzip
import sys
from pathlib import Path

import numpy as np
import torch
from measuring import seconds
from workloads import mlp

import ortlab

EPOCHS, BATCH, RATE = 10, 128, 2e-3


def read(folder, part):
    images, labels = (
        np.frombuffer(
            gzip.decompress((folder / f"{part}-{kind}-ubyte.gz").read_bytes()), np.uint8, offset=header
        )
        for kind, header in (("images-idx3", 16), ("labels-idx1", 8))
    )
    return images.reshape(-1, 784) / np.float32(255), labels.astype(np.int64)


def train_in_torch(module, x, y, schedule):
    optimizer, step = torch.optim.AdamW(module.parameters(), fused=True), 0
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(x)).split(BATCH):
            optimizer.param_groups[0]["lr"], step = schedule(step), step + 1
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(module(x[rows]), y[rows]).backward()
            optimizer.step()


if __name__ == "__main__":
    folder = Path(sys.argv[1] if sys.argv[1:] else "/usr/share/datasets/fashion-mnist")
    train, test = read(folder, "train"), read(folder, "t10k")
    torch.manual_seed(0)
    module = mlp(784, 256, 128, 100, 10)
    schedule = ortlab.schedules.Cosine(RATE, EPOCHS * -(-len(train[1]) // BATCH))
    session = ortlab.Session(ortlab.from_torch(module, train[0][:2]), optimizer=ortlab.optim.AdamW(schedule))
    ours = seconds(lambda: session.fit(train, epochs=EPOCHS, batch_size=BATCH, progress=False))
    theirs = seconds(lambda: train_in_torch(module, *map(torch.from_numpy, train), schedule))
    accuracy = (module(torch.from_numpy(test[0])).argmax(1).numpy() == test[1]).mean()
    print(
        f"ortlab: {session.evaluate(test)['accuracy']:.3f} in {ours:.1f} s. torch: {accuracy:.3f} in "
        f"{theirs:.1f} s."
    )
