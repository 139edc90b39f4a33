import dataclasses

import numpy as np
import pytest
from node_suite import cases, outcome

from differences import disagreement
from ortlab.autodiff import rules

REFUSED = {
    *("Adagrad", "Adam", "Momentum"),  # Optimizer steps.
    *("Binarizer", "OptionalGetElement"),
}


@pytest.mark.slow
def test_each_operator_is_right_in_every_case_or_refused_by_name():
    right, faults = set(), []
    for op, own in cases().items():
        for case in own:
            verdict, detail = outcome(case)
            if (verdict != "refused" or f"({op})" not in detail) if op in REFUSED else verdict != "right":
                faults.append(f"{case.name}: {verdict}: {detail}")
        if op not in REFUSED:
            right.add(op)
    assert not faults, "\n".join(faults)
    assert len(right) >= 135


@pytest.mark.parametrize("op", ["HardSwish", "Mean", "LpNormalization"])
def test_the_suite_notices_a_rewrite_whose_result_is_off(op, monkeypatch):
    rule = rules.LOWERINGS[op]
    shifted = dataclasses.replace(rule, function=lambda *given, **form: rule.function(*given, **form) + 5)
    monkeypatch.setitem(rules.LOWERINGS, op, shifted)
    assert {outcome(case)[0] for case in cases()[op]} == {"wrong"}


def test_the_differences_notice_a_tiny_gradient_that_is_wrong():
    def problem(slope):
        feeds, cotangents = {"x": np.ones(3)}, {"y": np.ones(3)}
        return disagreement(
            lambda f: {"y": 1e-4 * f["x"]}, feeds, "x", np.full(3, slope), cotangents, [1e-6], 1e-3
        )

    assert problem(1e-4) is None and problem(0.0) and problem(2e-4)
