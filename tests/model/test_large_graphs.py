"""What a very large model shows as."""

import ortlab
from ortlab.inspection import summary


def test_a_very_large_model_shows_the_same_rows_without_its_costs(monkeypatch):
    model = ortlab.toys.mlp([2, 4, 3])
    whole = summary.at_a_glance(model.core)
    monkeypatch.setattr(summary, "_MOST_NODES_COSTED", 2)
    brief = summary.at_a_glance(model.core)
    assert [row[:-1] for row in brief.rows] == [row[:-1] for row in whole.rows]
    assert "Multiply-adds" in repr(whole) and "Multiply-adds" not in repr(brief) + brief._repr_html_()
