"""Bound inference beside InferenceSession.run, and generation beside transformers and Optimum.

python benchmarks/inference.py [the Python of an environment that has optimum-onnx]
"""

import itertools
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np
import onnx.parser
import onnxruntime
import transformers
from huggingface_hub import hf_hub_download
from preparation import residual_stack

import ortlab

NAME, PROMPT, NEW = "distilbert/distilgpt2", "The best way to learn is", 64
LENGTH = {"max_new_tokens": NEW, "min_new_tokens": NEW, "pad_token_id": 50256}
# Optimum installs plain onnxruntime, so it cannot share this environment.
OPTIMUM = f"""
import statistics, timeit, transformers
from optimum.onnxruntime import ORTModelForCausalLM
model = ORTModelForCausalLM.from_pretrained({NAME!r}, export=True)
tokens = transformers.AutoTokenizer.from_pretrained({NAME!r})({PROMPT!r}, return_tensors="pt")
print(statistics.median(timeit.repeat(lambda: model.generate(**tokens, **{LENGTH!r}), number=1, repeat=5)))
"""


def medians(functions, seconds, rest=0.0):
    """Turns of a tenth of a second. `rest` lets the last one's idle threads stop spinning."""
    times, end = [[] for _ in functions], time.perf_counter() + seconds
    for function, own in itertools.cycle(zip(functions, times, strict=True)):
        time.sleep(rest)
        turn = time.perf_counter() + 0.1
        while (started := time.perf_counter()) < turn:
            function()
            own.append(time.perf_counter() - started)
        if time.perf_counter() > end and own is times[-1]:
            return [statistics.median(own) for own in times]


def compare(name, source, feeds):
    plain, bound = onnxruntime.InferenceSession(source), ortlab.Predictor(source)
    np.testing.assert_array_equal(plain.run(None, feeds)[0], buffer := bound(feeds))
    theirs, ours, reusing = medians(
        [lambda: plain.run(None, feeds), lambda: bound(feeds), lambda: bound(feeds, out=buffer)], 4, rest=0.05
    )
    print(f"| {name} | {1000 * theirs:.3f} ms | {ours / theirs:.2f} | {reusing / theirs:.2f} |", flush=True)


def generation():
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME)
    tokens = transformers.AutoTokenizer.from_pretrained(NAME)(PROMPT, return_tensors="pt")
    with tempfile.TemporaryDirectory() as folder:
        ortlab.export_generator(model, folder)
        ways = {
            "transformers": model,
            "Generator": ortlab.Generator(folder),
            "Generator, unbound": ortlab.Generator(folder, False),
        }
    calls = [lambda way=way: way.generate(**tokens, **LENGTH).tolist() for way in ways.values()]
    assert calls[0]() == calls[1]() == calls[2]()
    seconds = dict(zip(ways, medians(calls, 10, rest=0.1), strict=True))
    if sys.argv[1:]:
        seconds["Optimum"] = float(
            subprocess.run(
                [sys.argv[1], "-c", OPTIMUM], capture_output=True, text=True, check=True
            ).stdout.split()[-1]
        )
    print("\n| distilgpt2 | Tokens a second | Times transformers' |\n|---|---|---|")
    for name, taken in seconds.items():
        print(f"| {name} | {NEW / taken:.0f} | {seconds['transformers'] / taken:.2f} |")


if __name__ == "__main__":
    print("| Model | `InferenceSession.run` | Bound, relative | With `out`, relative |\n|---|---|---|---|")
    compare("One layer of width 8", residual_stack(5), {"x0": np.ones((4, 8), np.float32)})
    relu = '<ir_version: 10, opset_import: ["": 20]> g (float[n] x) => (float[n] y) { y = Relu(x) }'
    compare(
        "Relu on 16 MB", onnx.parser.parse_model(relu).SerializeToString(), {"x": np.ones(2**22, np.float32)}
    )
    for shape in ((1, 16), (8, 128)):
        ids = np.ones(shape, np.int64)
        feeds = {"input_ids": ids, "attention_mask": ids, "token_type_ids": ids}
        compare(
            f"MiniLM, {shape[0]} by {shape[1]} tokens",
            hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
            feeds,
        )
    generation()
