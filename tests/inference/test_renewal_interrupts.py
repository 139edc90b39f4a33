"""An interrupt while a Predictor or a Generator follows a change of its model leaves nothing stale."""

import itertools

import numpy as np
import pytest

import ortlab
from interrupting import ends, interrupted
from support import graph

COUNTER = """g (int64[N, T] input_ids) => (float[N, T, 3] logits) {
    rows = Gather(table, input_ids)  logits = Mul(rows, sign) }"""


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("kind", ["Predictor", "Generator"])
def test_the_next_call_has_the_new_graph(kind):
    model = ortlab.load(graph(COUNTER, table=np.float32([[1, 2, 0]] * 3), sign=np.float32(1)))
    follower, ids, sign = getattr(ortlab, kind)(model), np.array([[0]]), model.parameters["sign"]

    assert sign.kind == "constant"  # So it is built into the graph.

    def best():
        if kind == "Predictor":
            return follower(ids).argmax()
        return follower.generate(ids, max_new_tokens=1, eos_token_id=None)[0, -1]

    for moment in itertools.count(0, 7):
        sign.value = -sign.value
        reached = interrupted(best, moment)
        assert ends(best, 10) and best() == (1 if sign.value > 0 else 2)
        if not reached:
            break
    assert moment > 100
