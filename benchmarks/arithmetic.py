"""How much multiplying a step needs, and how fast this machine can multiply."""

import math

import torch
from measuring import seconds
from onnx import TensorProto, helper
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

_SIDE = 1536


def _convolution_backward(
    dy, x, weight, _bias, _stride, _pad, _dilation, transposed, _extra, _groups, wanted, **_
):
    """Each gradient costs what the convolution does. torch's own count overlooks groups."""
    positions = math.prod((x if transposed else dy)[2:])
    return 2 * x[0] * positions * math.prod(weight) * sum(wanted[:2])


def of_step(module, inputs, labels):
    """The floating-point operations in the matrix products and convolutions, forward and backward."""
    counter = FlopCounterMode(
        display=False, custom_mapping={torch.ops.aten.convolution_backward: _convolution_backward}
    )
    # The fused kernels for attention and LSTM are not counted.
    with counter, sdpa_kernel(SDPBackend.MATH), torch.backends.mkldnn.flags(enabled=False):
        torch.nn.functional.cross_entropy(module(*inputs), labels).backward()
    return counter.get_total_flops()


def matrix_rate(threads):
    """Operations a second: the best of torch's and the runtime's tries at one large product."""
    import onnxruntime

    torch.set_num_threads(threads)
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [_SIDE, _SIDE]) for name in "xy")
    graph = helper.make_graph([helper.make_node("MatMul", ["x", "x"], ["y"])], "product", [x], [y])
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session, matrix = (
        onnxruntime.InferenceSession(model.SerializeToString(), options),
        torch.randn(_SIDE, _SIDE),
    )
    ways = (lambda: matrix @ matrix), (lambda: session.run(None, {"x": matrix.numpy()}))
    return 2 * _SIDE**3 / min(seconds(way) for way in ways for _ in range(20))
