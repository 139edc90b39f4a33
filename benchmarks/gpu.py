"""A training step on WebGPU, beside the same machine's CPU and beside torch on CUDA.

python benchmarks/gpu.py [mlp cnn transformer resnet]

It needs plain onnxruntime, onnxruntime-ep-webgpu, and a CUDA build of torch.
"""

import statistics
import sys

import numpy as np
import torch
import workloads
from measuring import seconds

import ortlab

TIMES, STEPS = (1, 16), 10  # Each work's own batch, and one that is larger by this factor.


def torch_step(module, inputs, labels):
    optimizer = torch.optim.AdamW(module.cuda().parameters(), fused=True)

    def step():
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(module(inputs.cuda()), labels.cuda())
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def report(name, times):
    module, (inputs,), labels = workloads.make(name)
    model = ortlab.from_torch(module, inputs)
    inputs, labels = torch.cat([inputs] * times), torch.cat([labels] * times)
    sessions = [ortlab.Session(model.copy(), device=device) for device in ("webgpu", "cpu")]
    x, y = inputs.numpy(), labels.numpy()
    steps = [*(lambda own=own: own.step(x, y) for own in sessions), torch_step(module, inputs, labels)]
    first, second = ([step() for step in steps] for _ in range(2))
    np.testing.assert_allclose(first, first[-1], rtol=1e-3)
    np.testing.assert_allclose(second, second[-1], rtol=1e-2)
    gpu, cpu, peer = (1000 * statistics.median(seconds(step) for _ in range(STEPS)) for step in steps)
    work = workloads.WORK[name][0].split(",")[0]
    print(
        f"| {work} | {len(y)} | {gpu:.3g} | {cpu:.3g} | {peer:.3g} | {cpu / gpu:.2f} | {peer / gpu:.2f} |",
        flush=True,
    )


if __name__ == "__main__":
    torch.backends.cudnn.allow_tf32 = False  # Everyone computes in float32.
    print(
        "| Work | Batch | WebGPU | CPU | torch on CUDA | CPU ÷ WebGPU | torch ÷ WebGPU |\n" + "|---" * 7 + "|"
    )
    for chosen in sys.argv[1:] or ["mlp", "cnn", "transformer", "resnet"]:
        for factor in TIMES:
            report(chosen, factor)
