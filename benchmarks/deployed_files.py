"""A head and LoRA on MiniLM's float, int8, 4-bit and fused files: held-out accuracy and saved size.

The task is the LoRA lesson's. The 4-bit and fused files are made with ONNX Runtime's own tools. Those
need plain onnxruntime: the training wheel has no 4-bit quantizer.

python benchmarks/deployed_files.py [float int8 4-bit fused fused-int8]
"""

import importlib
import inspect
import logging
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download
from measuring import seconds
from transformers import AutoTokenizer

import ortlab

PARTS = ["interpolate", "linalg", "ndimage", "optimize", "signal", "special", "stats"]


def task():
    """Which part of SciPy a docstring's first paragraph is from."""
    labelled = {}
    for label, part in enumerate(PARTS):
        module = importlib.import_module(f"scipy.{part}")
        for name in sorted(module.__all__):
            paragraphs = (inspect.getdoc(getattr(module, name, None)) or "").split("\n\n")
            if text := next((each for each in paragraphs if f"{name}(" not in each), ""):
                labelled[text] = label
    tokenizer = AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    tokens = tokenizer(
        list(labelled), padding="max_length", truncation=True, max_length=20, return_tensors="np"
    )
    labels, order = np.array(list(labelled.values())), np.random.default_rng(0).permutation(len(labelled))
    halves = np.split(order, [len(order) * 3 // 4])
    return [({name: each[rows] for name, each in tokens.items()}, labels[rows]) for rows in halves]


def write_4_bit(source, target):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    logging.disable(logging.WARNING)
    quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=32, is_symmetric=True)
    quantizer.process()
    quantizer.model.save_model_to_file(str(target))


def file_of(kind, folder):
    name = "model_quantized" if kind == "int8" else "model"
    source, target = hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx"), folder / f"{kind}.onnx"
    if kind == "4-bit":
        write_4_bit(source, target)
    elif kind.startswith("fused"):
        from onnxruntime.quantization import quantize_dynamic
        from onnxruntime.transformers.optimizer import optimize_model

        logging.disable(logging.WARNING)
        optimize_model(source, "bert", 12, 384, opt_level=0).save_model_to_file(str(target))
        if kind == "fused-int8":
            quantize_dynamic(target, target, extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT})
    return target if target.exists() else Path(source)


def tune(kind, data, held_out, folder):
    path, saved = file_of(kind, folder), folder / "tuned.onnx"
    patterns = ["*qkv_weight"] if kind.startswith("fused") else ["*.query.weight", "*.value.weight"]
    model = ortlab.load(path).replace_head(len(PARTS)).add_lora(*patterns, rank=8)
    session = ortlab.Session(model, optimizer=ortlab.optim.AdamW(ortlab.schedules.OneCycle(5e-3, steps=250)))
    took = seconds(lambda: session.fit(data, epochs=4, batch_size=16, progress=False))
    model.save(saved)
    plain = onnxruntime.InferenceSession(saved)
    types = {each.name: each.type[7:-1] for each in plain.get_inputs()}
    (scores,) = plain.run(None, {name: held_out[0][name].astype(dtype) for name, dtype in types.items()})
    print(
        f"{kind}: accuracy {session.evaluate(held_out)['accuracy']:.1%}, and in a plain session "
        f"{(scores.argmax(1) == held_out[1]).mean():.1%}. {path.stat().st_size / 1e6:.1f} MB, saved "
        f"{saved.stat().st_size / 1e6:.1f} MB. {took:.0f} s.",
        flush=True,
    )


if __name__ == "__main__":
    halves = task()
    with tempfile.TemporaryDirectory() as scratch:
        for chosen in sys.argv[1:] or ["float", "int8", "4-bit", "fused", "fused-int8"]:
            tune(chosen, *halves, Path(scratch))
