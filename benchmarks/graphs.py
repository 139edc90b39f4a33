"""Graphs without names, of any size, for the benchmarks."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper


def nameless_transformer(nodes, width=16):
    """Encoder layers of 34 nodes and 12 weights each, as an old exporter would write them."""
    random, made, tensors = np.random.default_rng(0), [], []

    def add(op, *inputs, **attributes):
        made.append(helper.make_node(op, inputs, [f"t{len(made)}"], **attributes))
        return made[-1].output[0]

    def stored(array):
        tensors.append(numpy_helper.from_array(np.asarray(array, np.float32), str(len(tensors))))
        return tensors[-1].name

    def weight(*shape):
        return stored(random.normal(0, 0.2, shape))

    def norm(x):
        centred = add("Sub", x, add("ReduceMean", x, axes=[-1]))
        variance = add("ReduceMean", add("Mul", centred, centred), axes=[-1])
        standard = add("Div", centred, add("Sqrt", add("Add", variance, tiny)))
        return add("Add", add("Mul", standard, weight(width)), weight(width))

    x, tiny = "x", stored(1e-5)
    for _ in range(nodes // 34):
        q, k, v = (add("MatMul", x, weight(width, width)) for _ in range(3))
        scores = add("Add", add("MatMul", q, add("Transpose", k, perm=[0, 2, 1])), "mask")
        mixed = add("MatMul", add("MatMul", add("Softmax", scores), v), weight(width, width))
        x = norm(add("Add", x, mixed))
        hidden = add("Relu", add("Add", add("MatMul", x, weight(width, 4 * width)), weight(4 * width)))
        x = norm(add("Add", x, add("Add", add("MatMul", hidden, weight(4 * width, width)), weight(width))))
    ports = [("x", ["batch", "time", width]), ("mask", ["batch", 1, "time"]), (x, ["batch", "time", width])]
    *inputs, output = (helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in ports)
    graph = helper.make_graph(made, "encoder", inputs, [output], tensors)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=10)


def write_wide_stack(folder, gigabytes):
    """Layers of 4096 by 4096 weights in external data, written one at a time."""
    random, width, nodes, tensors = np.random.default_rng(0), 4096, [], []
    with (folder / "wide.data").open("wb") as file:
        for at in range(round(gigabytes * 1e9 / (4 * width**2))):
            tensor = TensorProto(name=f"layers.{at}.weight", data_type=TensorProto.FLOAT, dims=[width, width])
            tensor.data_location = TensorProto.EXTERNAL
            for key, value in {
                "location": "wide.data",
                "offset": file.tell(),
                "length": 4 * width**2,
            }.items():
                tensor.external_data.add(key=key, value=str(value))
            ((random.random((width, width), np.float32) - 0.5) * np.float32((12 / width) ** 0.5)).tofile(file)
            tensors.append(tensor)
            nodes.append(
                helper.make_node("MatMul", [f"x{at}", tensor.name], [f"m{at}"], f"/layers.{at}/MatMul")
            )
            nodes.append(helper.make_node("Tanh", [f"m{at}"], [f"x{at + 1}"], f"/layers.{at}/Tanh"))
    first, last = (
        helper.make_tensor_value_info(f"x{at}", TensorProto.FLOAT, ["batch", width])
        for at in (0, len(tensors))
    )
    graph = helper.make_graph(nodes, "wide", [first], [last], tensors)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)
    (folder / "wide.onnx").write_bytes(model.SerializeToString())
    return folder / "wide.onnx"
