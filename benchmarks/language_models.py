"""A LoRA step of SmolLM2-135M on 4 x 128 tokens: ortlab from the float and a 4-bit file, and PEFT on torch.

Each runs in a process of its own. FOLDER keeps the exported files for the next run. THREADS is for all.
Making the 4-bit file needs plain onnxruntime: the training wheel has no 4-bit quantizer.

python benchmarks/language_models.py [FOLDER [THREADS]]
"""

import gc
import multiprocessing
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from measuring import megabytes, peak_megabytes

NAME, TARGETS, STEPS = "HuggingFaceTB/SmolLM2-135M-Instruct", ["q_proj", "v_proj"], 4
IDS = np.random.default_rng(0).integers(49152, size=(4, 128))
BATCH = {"input_ids": IDS, "attention_mask": np.ones_like(IDS), "labels": IDS}


def module():
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)


def export(folder):
    from deployed_files import write_4_bit

    import ortlab

    if not (folder / "model.onnx").exists():
        ortlab.export_generator(module(), folder)
    write_4_bit(folder / "model.onnx", folder / "model_q4.onnx")


def report(name, step, idle):
    """`idle` is the memory after the imports."""
    first, wall, busy = step(), [], []
    for _ in range(STEPS):
        started = time.perf_counter(), time.process_time()
        step()
        wall.append(time.perf_counter() - started[0])
        busy.append(time.process_time() - started[1])
    print(
        f"{name}: {statistics.median(wall):.2f} s a step ({statistics.median(busy):.2f} s of CPU), a peak of "
        f"{peak_megabytes():.0f} MB, of which {idle:.0f} MB are imports. First loss {first:.4f}.",
        flush=True,
    )


def with_ortlab(path, threads):
    import ortlab

    ortlab.Session(ortlab.toys.mlp([1, 2]))
    idle = megabytes()
    model = ortlab.load(path).add_lora(*(f"*.{name}.weight" for name in TARGETS), rank=8, alpha=16)
    session = ortlab.Session(model, "causal_lm", ortlab.optim.AdamW(1e-4), threads=threads)
    session.step({name: each[:1, :2] for name, each in BATCH.items()})
    gc.collect()
    print(
        f"{path.name}: {megabytes() - idle:.0f} MB for the weights and the graphs, after a step on 2 tokens."
    )
    report(path.name, lambda: session.step(BATCH), idle)


def with_peft(threads):
    import peft
    import torch

    torch.set_num_threads(threads or torch.get_num_threads())
    idle, batch = megabytes(), {name: torch.from_numpy(each) for name, each in BATCH.items()}
    model = peft.get_peft_model(module(), peft.LoraConfig(r=8, lora_alpha=16, target_modules=TARGETS)).train()
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-4)

    def step():
        loss = model(**batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    report("PEFT", step, idle)


def apart(function, *arguments):
    process = multiprocessing.get_context("spawn").Process(target=function, args=arguments)
    process.start()
    process.join()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        home, count = (
            Path(sys.argv[1] if sys.argv[1:] else scratch),
            int(sys.argv[2]) if sys.argv[2:] else None,
        )
        if not (home / "model_q4.onnx").exists():
            apart(export, home)
        for file in ("model.onnx", "model_q4.onnx"):
            apart(with_ortlab, home / file, count)
        apart(with_peft, count)
