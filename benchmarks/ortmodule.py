"""One training step through ORTModule beside eager torch, and the wrapper's own share of a call.

python benchmarks/ortmodule.py
"""

import copy
import statistics
import time

import torch
from torch import nn

import ortlab
from ortlab.runtime.bound import BoundGraph


def mlp(*widths):
    pairs = zip(widths, widths[1:], strict=False)  # noqa: RUF007
    return nn.Sequential(*[layer for pair in pairs for layer in (nn.Linear(*pair), nn.ReLU())][:-1])


MODELS = {
    "MLP 2-16-16-10, batch 32": (mlp(2, 16, 16, 10), torch.randn(32, 2)),
    "MLP 784-500-10, batch 64": (mlp(784, 500, 10), torch.randn(64, 784)),
    "Transformer layer, width 128, 16 by 64 tokens": (
        nn.TransformerEncoderLayer(128, 4, 512, 0.0, batch_first=True),
        torch.randn(16, 64, 128),
    ),
}


def stepper(module, x):
    optimizer = torch.optim.AdamW(module.parameters(), fused=True)

    def step():
        optimizer.zero_grad()
        loss = module(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def medians(*functions):
    """In milliseconds. The functions take turns of a quarter of a second."""
    times = [[] for _ in functions]
    for _ in range(6):
        for function, own in zip(functions, times, strict=True):
            end = time.perf_counter() + 0.25
            while (started := time.perf_counter()) < end:
                function()
                own.append(time.perf_counter() - started)
    return [1000 * statistics.median(own) for own in times]


def overhead(module, x):
    """A forward call, less the time that it spends in the runtime."""
    wrapper, run, shares, inside = ortlab.ORTModule(module), BoundGraph._run, [], []

    def timed(*arguments):
        started = time.perf_counter()
        results = run(*arguments)
        inside.append(time.perf_counter() - started)
        return results

    BoundGraph._run = timed
    for _ in range(3000):
        started = time.perf_counter()
        wrapper(x)
        shares.append(time.perf_counter() - started - inside[-1])
    BoundGraph._run = run
    return 1000 * statistics.median(shares)


if __name__ == "__main__":
    print("| Model | torch | ORTModule | torch's time ÷ ours |\n|---|---|---|---|")
    for name, (module, x) in MODELS.items():
        theirs, ours = stepper(copy.deepcopy(module), x), stepper(ortlab.ORTModule(module), x)
        assert all(abs(theirs() - ours()) < 1e-4 for _ in range(3))
        eager, wrapped = medians(theirs, ours)
        print(f"| {name} | {eager:.2f} ms | {wrapped:.2f} ms | {eager / wrapped:.2f} |", flush=True)
    print(
        "\nOn the first model, the wrapper's own share of a forward call is "
        f"{overhead(*next(iter(MODELS.values()))):.2f} ms."
    )
