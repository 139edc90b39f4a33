"""What lesson 3 claims. notebooks/conftest.py calls these with its variables."""


def it_goes_from_guessing_to_knowing(table, before, after):
    assert len(table) == 344 and before < 0.6 and after > 0.95


def the_saved_file_names_the_penguin(answer):
    assert answer[0][0]["label"] == "Chinstrap"


def the_bill_counts_most(why):
    assert why.scores.idxmax() == "bill_length_mm"


def try_1(miss):
    assert miss < 300


def try_2(island_report):
    assert island_report.accuracy < 0.8
