"""MiniLM on real short texts: beside `transformers.Trainer`, and on two ranks beside one.

python benchmarks/short_texts.py [trainer] [ranks] [--messages FILE] [--count 512] [--batch 32]
    [--rounds 3] [--threads 2]

FILE has a label, a tab and a text on each line, as the SMS Spam Collection does. Without it, the texts are
the opening paragraphs of SciPy's docstrings. The peer needs `pip install accelerate peft`.
"""

import argparse
import importlib
import inspect
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import ortlab

OURS, THEIRS = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx", "sentence-transformers/all-MiniLM-L6-v2"


def labelled_texts(options):
    if options.messages:
        lines = Path(options.messages).read_text("utf-8").splitlines()
        pairs = [line.split("\t", 1) for line in lines if "\t" in line]
    else:
        modules = [
            importlib.import_module(f"scipy.{name}") for name in ("linalg", "signal", "stats", "special")
        ]
        docs = [
            (each.__name__, inspect.getdoc(getattr(each, name))) for each in modules for name in each.__all__
        ]
        pairs = [(label, text.split("\n\n")[0]) for label, text in docs if text]
    chosen = np.random.default_rng(0).permutation(len(pairs))[: options.count]
    return [pairs[at][1] for at in chosen], np.unique([pairs[at][0] for at in chosen], return_inverse=True)[1]


def our_epoch(texts, labels, lora, options, **settings):
    model = ortlab.load(OURS).replace_head(int(labels.max()) + 1)
    model = model.add_lora("*.query.weight", "*.value.weight") if lora else model.unfreeze()
    session = ortlab.Session(model, optimizer=ortlab.optim.AdamW(5e-5, clip_norm=1), **settings)
    return lambda: session.fit((texts, labels), batch_size=options.batch, progress=False)


def their_epoch(texts, labels, lora, options, folder, **settings):
    """Its texts are tokenized beforehand, and ours as part of the epoch."""
    import peft
    import torch
    import transformers

    torch.set_num_threads(options.threads)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(THEIRS)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        THEIRS, num_labels=int(labels.max()) + 1
    )
    if lora:
        model = peft.get_peft_model(
            model, peft.LoraConfig(task_type="SEQ_CLS", target_modules=["query", "value"])
        )
    samples = [
        {**tokenizer(text, truncation=True), "labels": int(y)} for text, y in zip(texts, labels, strict=True)
    ]
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=options.batch,
        num_train_epochs=1,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
        **settings,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=samples, processing_class=tokenizer)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer.train


def timed(epoch):
    started, used = time.perf_counter(), time.process_time()
    epoch()
    return time.perf_counter() - started, time.process_time() - used


def report_trainer(options):
    texts, labels = labelled_texts(options)
    print("| MiniLM | ortlab, s | Ratio to Trainer | To it grouped by length | Both, in CPU time |")
    print("|---" * 5 + "|")
    for title, lora in [("LoRA", True), ("All weights", False)]:
        with tempfile.TemporaryDirectory() as folder:
            given = texts, labels, lora, options
            ways = [
                our_epoch(*given, threads=options.threads),
                their_epoch(*given, folder),
                their_epoch(*given, folder, train_sampling_strategy="group_by_length"),
            ]
            times = np.array([[timed(epoch) for epoch in ways] for _ in range(options.rounds)])
        (plain, plain_cpu), (grouped, grouped_cpu) = np.median(times[:, 1:] / times[:, :1], 0)
        cells = f"{np.median(times[:, 0, 0]):.1f} | {plain:.2f} | {grouped:.2f}"
        print(f"| {title} | {cells} | {plain_cpu:.2f}, {grouped_cpu:.2f} |", flush=True)


def as_rank(options):
    epoch = our_epoch(*labelled_texts(options), True, options, threads=1, distributed=True)
    epoch()
    wall, used = timed(epoch)
    if os.environ["RANK"] == "0":
        print(wall, used)


def report_ranks(options):
    def seconds(ranks):
        launch = f"torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node {ranks}"
        own = [each for each in sys.argv[1:] if each not in ("trainer", "ranks")]
        command = [sys.executable, "-m", *launch.split(), __file__, "rank", *own]
        printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
        return np.array(printed.split()[-2:], float)

    wall, used = zip(*(seconds(1) / seconds(2) for _ in range(options.rounds)), strict=True)
    print(
        f"\nMiniLM with LoRA: two ranks of one thread reach {statistics.median(wall):.2f} times one. "
        f"In rank 0's CPU time, {statistics.median(used):.2f}."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("reports", nargs="*", default=["trainer", "ranks"])
    parser.add_argument("--messages")
    for name, default in {"count": 512, "batch": 32, "rounds": 3, "threads": 2}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args()
    for name in given.reports:
        {"trainer": report_trainer, "ranks": report_ranks, "rank": as_rank}[name](given)
