"""Time from a file to the end of the first step: for MiniLM, and for graphs of growing size.
Also the time that showing a large model takes.

python benchmarks/preparation.py
"""

import statistics

import numpy as np
import onnx
import onnxruntime
from graphs import nameless_transformer
from huggingface_hub import hf_hub_download
from measuring import seconds
from onnx import TensorProto, helper, numpy_helper

import ortlab


def residual_stack(nodes):
    """Blocks of five nodes, each with its own weight and bias."""
    random, made, tensors = np.random.default_rng(0), [], []
    for at in range(nodes // 5):
        for name, shape in ((f"w{at}", (8, 8)), (f"b{at}", (8,))):
            tensors.append(numpy_helper.from_array(random.normal(0, 0.1, shape).astype(np.float32), name))
        made += [
            helper.make_node("MatMul", [f"x{at}", f"w{at}"], [f"m{at}"]),
            helper.make_node("Add", [f"m{at}", f"b{at}"], [f"a{at}"]),
            helper.make_node("Relu", [f"a{at}"], [f"r{at}"]),
            helper.make_node("Add", [f"r{at}", f"x{at}"], [f"s{at}"]),
            helper.make_node("Tanh", [f"s{at}"], [f"x{at + 1}"]),
        ]
    first, last = (
        helper.make_tensor_value_info(f"x{at}", TensorProto.FLOAT, ["batch", 8]) for at in (0, nodes // 5)
    )
    graph = helper.make_graph(made, "stack", [first], [last], tensors)
    return helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10
    ).SerializeToString()


def report(name, source, feeds, target, nodes):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    runs = [
        (
            seconds(lambda: ortlab.Session(ortlab.load(source), "mse").step(feeds, target)),
            seconds(lambda: onnxruntime.InferenceSession(source, options).run(None, feeds)),
        )
        for _ in range(3)
    ]
    ours, peer = map(statistics.median, zip(*runs, strict=True))
    print(f"| {name} | {ours:.2f} s | {1000 * ours / nodes:.2f} ms | {ours / peer:.1f} |", flush=True)


if __name__ == "__main__":
    print(
        "| Model | File to first step | For each node | Times an InferenceSession's first run "
        "|\n|---|---|---|---|"
    )
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    ids = np.ones((3, 16), np.int64)
    tokens = {"input_ids": ids, "attention_mask": ids, "token_type_ids": ids}
    report("all-MiniLM-L6-v2", path, tokens, np.zeros((3, 16, 384)), len(onnx.load(path).graph.node))
    x = np.ones((4, 8), np.float32)
    for nodes in (1_000, 2_500, 5_000, 10_000):
        report(f"{nodes:,} nodes", residual_stack(nodes), {"x0": x}, x, nodes)
    source = nameless_transformer(10_030).SerializeToString()
    loading = statistics.median(seconds(lambda: ortlab.load(source)) for _ in range(3))
    showing = statistics.median(seconds(ortlab.load(source).__repr__) for _ in range(3))
    print(f"\n`repr(model)` of 10,030 nodes: {showing:.2f} s, or {showing / loading:.2f} of its loading.")
