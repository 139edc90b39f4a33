"""Cutting padding changes no gradient, and is done only where that is proved."""

import functools
import itertools
import signal
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ortlab
from interrupting import interrupted
from ortlab import losses
from ortlab.step import feature_cache, padding, shards
from support import assert_close, assert_same, export, graph, normal

MASKS = {
    "added": "open = Sub(one, m)  low = Mul(open, lowest)\n"
    "bias = Unsqueeze(low, axis1)  hidden = Add(s, bias)",
    "chosen": "b = Cast<to=9>(attention_mask)  keys = Unsqueeze(b, axis1)  hidden = Where(keys, s, lowest)",
    "ignored": "hidden = Identity(s)",
    "too mild": "open = Sub(m, one)  bias = Unsqueeze(open, axis1)  hidden = Add(s, bias)",
    "on the queries": "b = Cast<to=9>(attention_mask)  rows = Unsqueeze(b, axis2)\n"
    "hidden = Where(rows, s, lowest)",
}
POOLINGS = {
    "first": "pooled = Gather<axis=1>(h, zero)",
    "masked mean": """w = Unsqueeze(m, axis2)  kept = Mul(h, w)  total = ReduceSum<keepdims=0>(kept, axis1)
        count = ReduceSum<keepdims=0>(w, axis1)  pooled = Div(total, count)""",
    "each token": "pooled = Identity(h)",
    "plain mean": "pooled = ReduceMean<keepdims=0>(h, axis1)",
    "last": "back = Neg(one_int)  pooled = Gather<axis=1>(h, back)",
    "over the length": """w = Unsqueeze(m, axis2)  kept = Mul(h, w)
        total = ReduceSum<keepdims=0>(kept, axis1)  n = Cast<to=1>(length)  pooled = Div(total, n)""",
    "backwards": "after = CumSum<reverse=1>(h, one_int)  pooled = Gather<axis=1>(after, zero)",
    "across the batch": "own = Gather<axis=1>(h, zero)  mean = ReduceMean(own, axis0)\n"
    "pooled = Sub(own, mean)",
}


@functools.cache
def encoder(mask, pooling):
    shape = "[n, t, 3]" if pooling == "each token" else "[n, 3]"
    text = f"""g (int64[n, t] input_ids, int64[n, t] attention_mask) => (float{shape} logits) {{
        m = Cast<to=1>(attention_mask)  length = Shape<start=1>(input_ids)
        words = Gather(table, input_ids)  places = Slice(positions, axis0, length, axis0)
        x = Add(words, places)
        q = MatMul(x, query)  k = Transpose<perm=[0, 2, 1]>(x)  s = MatMul(q, k)
        {MASKS[mask]}
        attention = Softmax(hidden)  mixed = MatMul(attention, x)  h = Tanh(mixed)
        {POOLINGS[pooling]}
        logits = MatMul(pooled, head) }}"""
    numbers = {"one": np.float32(1), "lowest": np.float32(-1e4), "zero": np.int64(0), "one_int": np.int64(1)}
    axes = {f"axis{at}": np.array([at]) for at in range(3)}
    learned = {
        "table": normal(20, 8),
        "positions": normal(16, 8),
        "query": normal(8, 8) / 4,
        "head": normal(8, 3),
    }
    return ortlab.load(graph(text, **numbers, **axes, **learned))


def texts(lengths, width, by_token=False, classes=3):
    rng = np.random.default_rng(lengths)
    mask = (np.arange(width) < np.array(lengths)[:, None]).astype(np.int64)
    labels = rng.integers(0, classes, mask.shape if by_token else len(mask))
    inputs = {"input_ids": rng.integers(3, 20, mask.shape), "attention_mask": mask}
    return inputs, np.where(mask, labels, -100) if by_token else labels


def compare(model, inputs, target, loss=None, threads=1):
    """Checks the step against the uncut one, and returns the lengths that parts were run at."""
    with mock.patch.object(shards.Sharding, "of", return_value=None):
        whole = ortlab.Session(model.copy(), loss, threads=1)
        expected = whole.gradients(inputs, target), whole.step(inputs, target)
    session = ortlab.Session(model.copy(), loss, threads=threads)
    with (
        mock.patch.multiple(padding, _PER_WEIGHT=1, _PER_GRADIENT=0, _PER_NODE=0),
        mock.patch.object(shards, "LEAST_WORK", 1),
        mock.patch.object(padding.Texts, "confirmed", return_value=True),  # The proof must stand alone.
        mock.patch.object(padding.Texts, "cut", autospec=True, side_effect=padding.Texts.cut) as cut,
    ):
        assert_close(session.gradients(inputs, target), expected[0], 1e-5)
        assert session.step(inputs, target) == pytest.approx(expected[1], rel=1e-5, abs=1e-6)
    return {call.args[2].length for call in cut.call_args_list}


@settings(max_examples=20, deadline=None, derandomize=True)
@given(
    mask=st.sampled_from(["added", "chosen"]),
    pooling=st.sampled_from(["first", "masked mean", "each token"]),
    lengths=st.lists(st.integers(1, 12), min_size=1, max_size=9),
    spare=st.integers(1, 4),
    threads=st.integers(1, 3),
    penalized=st.booleans(),
)
def test_the_gradients_are_those_of_the_padded_batch(mask, pooling, lengths, spare, threads, penalized):
    loss = [losses.CrossEntropy(weight=[0.5, 1, 2]), *([losses.Penalty(l2=0.01)] if penalized else [])]
    batch = texts(lengths, max(lengths) + spare, pooling == "each token")
    cut_to = compare(encoder(mask, pooling), *batch, loss, threads)
    assert max(cut_to) == max(lengths) and cut_to <= set(lengths)


def test_short_texts_run_apart_from_long_ones():
    assert compare(encoder("added", "first"), *texts([2, 12, 2, 2, 12, 2], 12)) == {2, 12}


@pytest.mark.parametrize(("learning", "cuts"), [(("query", "head"), True), (("head",), False)])
def test_a_fit_cuts_unless_a_cache_of_the_frozen_part_saves_more(learning, cuts):
    session = ortlab.Session(encoder("added", "first").copy().train_only(*learning), threads=1)
    with (
        mock.patch.multiple(feature_cache, _LOOKUP=0, _LOOKUP_EACH=0),
        mock.patch.object(padding.Texts, "cut", autospec=True, side_effect=padding.Texts.cut) as cut,
    ):
        session.fit(texts([8, 7, 8, 9, 8, 7, 8, 8], 12))
    assert cut.called == cuts


@pytest.mark.parametrize(
    "form",
    [(mask, "first") for mask in list(MASKS)[2:]] + [("added", pooling) for pooling in list(POOLINGS)[3:]],
    ids=", ".join,
)
def test_a_model_that_padding_can_change_is_left_uncut(form):
    assert not compare(encoder(*form), *texts([2, 9, 3, 3], 12))


def test_a_batch_with_padding_in_front_or_with_labels_on_it_is_left_uncut():
    inputs, labels = texts([2, 9, 3, 3], 12, by_token=True)
    assert not compare(encoder("added", "each token"), inputs, np.maximum(labels, 0))
    assert not compare(
        encoder("added", "first"), {name: a[:, ::-1] for name, a in inputs.items()}, labels[:, 0]
    )


def test_scores_so_large_that_the_mask_fails_refute_the_proof():
    model = encoder("added", "first").copy()
    model.parameters["query"].value = model.parameters["query"].value * 1e6
    batch = texts([1, 9, 3, 3], 12)
    with mock.patch.object(shards.Sharding, "of", return_value=None):
        expected = ortlab.Session(model.copy(), threads=1).step(*batch)
    assert ortlab.Session(model, threads=1).step(*batch) == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
# Python drops an interrupt that comes while it closes a generator, and reports that.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupt_at_any_moment_leaves_the_next_parts_right(monkeypatch, request):
    request.addfinalizer(functools.partial(signal.signal, signal.SIGINT, signal.getsignal(signal.SIGINT)))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for name in ("_PER_WEIGHT", "_PER_GRADIENT", "_PER_NODE"):
        monkeypatch.setattr(padding, name, 0)
    session = ortlab.Session(encoder("added", "first").copy(), optimizer=ortlab.optim.SGD(0.0), threads=1)
    broken, following = texts([2, 9, 2], 12), texts([5, 3, 5, 3], 7)
    session.step(*broken)
    expected = session.gradients(*following)
    for moment in itertools.count():
        if not interrupted(lambda: session.step(*broken), moment):
            break
        assert_same(session.gradients(*following), expected)
    assert moment > 100


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Bert", "Roberta", "MPNet", "Llama", "Bert by dynamo"])
def test_exports_of_transformers_are_cut(name):
    import torch
    import transformers

    family, causal = name.split()[0], name == "Llama"
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}
    config = getattr(transformers, f"{family}Config")(vocab_size=20, num_labels=3, use_cache=False, **sizes)
    torch.manual_seed(0)
    inner = getattr(transformers, family + ("ForCausalLM" if causal else "ForSequenceClassification"))(config)

    class Scores(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = inner

        def forward(self, ids, mask):
            return self.inner(input_ids=ids, attention_mask=mask).logits

    inputs, labels = texts([2, 12, 3, 3, 7, 2], 14, by_token=causal)
    proto = export(Scores().eval(), tuple(map(torch.tensor, inputs.values())), "dynamo" in name, free=(0, 1))
    renamed = dict(zip(["in0", "in1"], inputs, strict=True))
    for entry in proto.graph.input:
        entry.name = renamed[entry.name]
    for node in proto.graph.node:
        node.input[:] = [renamed.get(each, each) for each in node.input]
    assert len(compare(ortlab.load(proto), inputs, labels, "causal_lm" if causal else None, threads=2)) > 1
