import numpy as np
import pytest

import ortlab
from support import graph, mlp, normal

TWO_BLOCKERS = """g (float[n, 4] x) => (float[n, 4] y) {
    a = MatMul(x, first)
    [packs] b = com.microsoft.Inverse(a)
    c = Add(a, b)
    d = MatMul(x, second)
    [inverts] e = com.microsoft.Inverse(square)
    f = MatMul(d, e)
    h = Add(c, f)
    y = MatMul(h, last)
}"""


def blocked():
    tensors = {
        name: normal(4, 4, seed=seed)
        for seed, name in enumerate(["first", "second", "square.weight", "last", "unused.weight"])
    }
    source = graph(TWO_BLOCKERS.replace("square", '"square.weight"'), **tensors)
    with pytest.warns(UserWarning, match="start frozen: 'first', 'square.weight'") as caught:
        model = ortlab.load(source)
    assert len(caught) == 1
    return model


def test_every_blocker_is_listed_at_once_with_what_it_cuts_off():
    diagnosis = blocked().diagnose()
    assert [(each.node, each.op, each.weights) for each in diagnosis.blockers] == [
        ("packs", "Inverse", ("first",)),
        ("inverts", "Inverse", ("square.weight",)),
    ]
    assert not diagnosis.ok and diagnosis.learnable == ("second", "last")
    assert "train only the layers after it" in repr(
        diagnosis
    ) and "No gradient reaches 'unused.weight'" in repr(diagnosis)


def test_a_weight_with_a_partly_blocked_gradient_stays_frozen_and_the_rest_trains():
    model = blocked()
    assert model.unfreeze().trainable == ["second", "last"]
    assert "'packs'" in model.parameters["first"].reason
    with pytest.raises(ortlab.ModelError, match="'first' cannot learn.*'packs'"):
        model.unfreeze("first")
    assert ortlab.Session(model, "mse").check_gradients(normal(3, 4), normal(3, 4, seed=1)).ok


def test_a_blocker_on_one_output_does_not_freeze_what_another_can_train():
    text = """g (float[4, 4] x) => (float[4, 4] clear, float[4, 4] behind) {
        clear = MatMul(x, weight)  [inverts] behind = com.microsoft.Inverse(clear)
    }"""
    model, x = ortlab.load(graph(text, weight=normal(4, 4))), normal(4, 4, seed=1)
    assert ortlab.Session(model, {"clear": "mse"}).check_gradients(x, x).ok
    with pytest.raises(ortlab.ModelError, match="'inverts' \\(Inverse\\).*Freeze 'weight'"):
        ortlab.Session(model, {"behind": "mse"}).step(x, x)


def test_dynamically_quantized_model():
    text = """g (float[n, 4] x) => (float[n, 3] y) {
        q, scale, zero = DynamicQuantizeLinear(x)
        both = Mul(scale, weight_scale)
        i = MatMulInteger(q, weight, zero)  f = Cast<to=1>(i)  r = Mul(f, both)  y = Add(r, bias)
    }"""
    model = ortlab.load(
        graph(text, weight=np.ones((4, 3), np.int8), weight_scale=np.abs(normal(3)), bias=normal(3))
    )
    assert model.trainable == ["bias"] and "This model is quantized" in repr(model.diagnose())


def test_a_sound_model():
    assert mlp().diagnose().ok and repr(mlp().diagnose()) == "4 of 4 weights can learn."
