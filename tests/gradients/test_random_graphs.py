"""Random graphs with broadcasts, free dimensions and shared values, against finite differences."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

from differences import disagreement, gradients, in_float64
from support import normal

FULL = (2, 3, 4)
shapes = st.builds(
    lambda keep, rank: tuple(n if k else 1 for n, k in zip(FULL, keep, strict=True))[3 - rank :],
    st.tuples(*[st.booleans()] * 3),
    st.integers(0, 3),
)


class Composer:
    """Every value broadcasts against FULL, so that any two can meet."""

    def __init__(self, draw):
        self.draw, self.nodes, self.shapes, self.constants = draw, [], {}, []

    def add(self, op, *inputs, outputs=1, **attributes):
        names = [f"v{len(self.nodes)}_{at}" for at in range(outputs)]
        inputs = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        self.nodes.append(helper.make_node(op, inputs, names, **attributes))
        return names[0] if outputs == 1 else names

    def constant(self, value):
        self.constants.append(numpy_helper.from_array(np.asarray(value), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def grow(self):
        draw, add = self.draw, self.add
        a, b, c = (draw(st.sampled_from(list(self.shapes)[::-1])) for _ in range(3))
        shape, both = self.shapes[a], np.broadcast_shapes(self.shapes[a], self.shapes[b])
        axis = draw(st.integers(-len(shape), len(shape) - 1)) if shape else None
        kinds = ["binary", "binary", "unary", "divide", "where", "expand", "flatten"]
        kind = draw(
            st.sampled_from(kinds + ["reduce", "softmax", "flip", "gather", "concat", "matmul"] * bool(shape))
        )
        if kind == "binary":
            value, shape = add(draw(st.sampled_from(["Add", "Sub", "Mul", "Sum", "Max", "Min"])), a, b), both
        elif kind == "unary":
            value = add(draw(st.sampled_from(["Tanh", "Sin", "Neg", "Softplus", "Identity", "Atan"])), a)
        elif kind == "divide":
            value, shape = add("Div", a, add("Add", add("Mul", b, b), np.float32(1))), both
        elif kind == "where":
            value = add("Where", add("Greater", c, np.float32(0.123)), a, b)
            shape = np.broadcast_shapes(both, self.shapes[c])
        elif kind == "expand":
            value, shape = add("Expand", a, add("Shape", b)), both
        elif kind == "flatten":
            value = add("Reshape", add("Cos", add("Reshape", a, [-1])), add("Shape", a))
        elif kind == "reduce":
            value = add(
                draw(st.sampled_from(["ReduceSum", "ReduceMean", "ReduceMax", "ReduceLogSumExp"])), a, [axis]
            )
            shape = np.zeros(shape).sum(axis, keepdims=True).shape
        elif kind == "softmax":
            value = add("Softmax", a, axis=axis)
        elif kind == "flip":
            value = add("Slice", a, [-1], [-99], [axis], [-1])
        elif kind == "gather":
            value = add(
                "Gather",
                a,
                draw(
                    st.lists(
                        st.integers(-shape[axis], shape[axis] - 1), min_size=shape[axis], max_size=shape[axis]
                    )
                ),
                axis=axis,
            )
        elif kind == "concat":
            value = add(
                "Split", add("Concat", add("Sin", a), a, axis=axis), axis=axis, num_outputs=2, outputs=2
            )[draw(st.integers(0, 1))]
        else:
            column, row = add("Unsqueeze", a, [-1]), add("Unsqueeze", add("Expand", b, [1]), [-2])
            value = add(
                "Unsqueeze", add("ReduceMean", add("MatMul", column, row), [-1, -2], keepdims=0), [-1]
            )
            shape = (*both[:-1], 1)
        self.shapes[value] = tuple(shape)
        return value


@settings(max_examples=400)
@given(st.data())
@pytest.mark.slow
def test_gradients_agree_with_finite_differences(data):
    composer = Composer(data.draw)
    learning, free, ports = ["w0", "w1", "w2"], ["x0", "x1"], []
    for name in learning + free:
        shape = composer.shapes[name] = data.draw(shapes)
        # Names say nothing: one name may stand for different sizes, and different names for one.
        names = [
            data.draw(st.sampled_from([size, None, "a", "b"] if axis else [None, name]))
            for axis, size in enumerate(shape)
        ]
        ports.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, names if name in free else shape))
    feeds = {name: normal(*composer.shapes[name], seed=seed) for seed, name in enumerate(learning + free)}
    made = [composer.grow() for _ in range(data.draw(st.integers(2, 10)))]
    outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in made[-2:]]
    graph = helper.make_graph(composer.nodes, "random", ports, outputs, composer.constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)

    cotangents = {name: normal(*composer.shapes[name], seed=7) for name in made[-2:]}
    _, _, found = gradients(model, feeds, learning, cotangents, free)
    for name in learning:
        assert disagreement(in_float64(model), feeds, name, found[name], cotangents, [1e-6], 1e-4) is None
