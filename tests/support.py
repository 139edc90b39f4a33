"""Small models and comparisons that many tests share."""

import io
import warnings

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from onnx import numpy_helper

import ortlab


def graph(text, opset=20, **tensors):
    """A model from ONNX's text syntax, with arrays as its initializers."""
    imports = f'"": {opset}, "com.microsoft": 1, "local": 1, "ai.onnx.contrib": 1, "ortlab.test": 1'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]>\n{text}")
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(a), name) for name, a in tensors.items()
    )
    return model


def normal(*shape, seed=None):
    return np.asarray(
        np.random.default_rng(shape if seed is None else seed).standard_normal(shape), np.float32
    )


def mlp_graph(opset=20, dropout=False):
    hidden = "r = Relu(a)\n h, kept = Dropout(r, ratio, on)" if dropout else "h = Relu(a)"
    switches = {"ratio": np.float32(0.3), "on": np.array(True)} if dropout else {}
    return graph(
        f"""mlp (float[batch, 4] x) => (float[batch, 3] logits) {{
            a = Gemm<transB=1>(x, w1, b1)
            {hidden}
            logits = Gemm<transB=1>(h, w2, b2)
        }}""",
        opset,
        w1=normal(8, 4) / 2,
        b1=normal(8) / 2,
        w2=normal(3, 8) / 2,
        b2=normal(3) / 2,
        **switches,
    )


def mlp(**form):
    return ortlab.load(mlp_graph(**form))


def points(rows=48):
    x = normal(rows, 4)
    return x, (x @ normal(4, 3)).argmax(1)


class StopAt(ortlab.Callback):
    def __init__(self, step):
        self.step = step

    def on_step(self, session):
        if len(session.history.loss) == self.step:
            session.stop()


def weights(model):
    return {name: each.value for name, each in model.parameters.items() if each.kind != "constant"}


def assert_same(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name in ours:
        np.testing.assert_array_equal(ours[name], theirs[name], err_msg=name)


def assert_close(ours, theirs, tolerance):
    assert ours.keys() == theirs.keys()
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=tolerance, atol=tolerance, err_msg=name)


def run_plain(model, **feeds):
    """The outputs in an InferenceSession that ortlab has not touched."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options).run(None, feeds)


def torch_twin(model):
    """The torch version of `mlp`: its parameters by name, and its forward function."""
    import torch

    p = {name: torch.tensor(value, requires_grad=True) for name, value in weights(model).items()}
    return p, lambda x: torch.relu(torch.as_tensor(x) @ p["w1"].T + p["b1"]) @ p["w2"].T + p["b2"]


def detached(tensors):
    return {name: tensor.detach().numpy() for name, tensor in dict(tensors).items()}


def export(module, args, dynamo=False, free=(0,), **options):
    """What a user's own call of torch.onnx.export gives. `free` are the dynamic axes of each input."""
    import torch

    names = [f"in{at}" for at in range(len(args))]
    with warnings.catch_warnings(action="ignore"):
        if dynamo:
            shapes = tuple(dict.fromkeys(free, torch.export.Dim.AUTO) for _ in args) if free else None
            return torch.onnx.export(
                module, args, input_names=names, dynamic_shapes=shapes, verbose=False, **options
            ).model_proto
        file = io.BytesIO()
        axes = {name: {axis: f"axis{axis}" for axis in free} for name in names}
        torch.onnx.export(module, args, file, input_names=names, dynamic_axes=axes, dynamo=False, **options)
        return onnx.load_from_string(file.getvalue())
