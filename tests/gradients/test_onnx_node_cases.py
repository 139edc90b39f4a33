from node_suite import cases, outcome

REFUSED = {
    *("Adagrad", "Adam", "Momentum"),  # Optimizer steps.
    *("DequantizeLinear", "DynamicQuantizeLinear"),
    *("ArrayFeatureExtractor", "Binarizer", "DeformConv", "OptionalGetElement"),
}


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
