"""What lesson 3 claims. notebooks/conftest.py calls these with its variables."""


def it_goes_from_guessing_to_reading(model, before, after, y_val):
    assert model.summary().parameters == 2410 and len(y_val) == 450
    assert before < 0.2 and 0.94 < after < 0.98


def the_worst_samples_are_misread(report, y_val):
    assert (report.predictions != y_val)[report.worst(8)].all()


def the_saved_file_answers_alike(scores, session, x_val):
    assert abs(scores - session.predict(x_val[:10])).max() < 1e-4


def the_workbench_is_left_to_the_reader(fresh):
    assert len(fresh.history.loss) == 0


def try_1(head_only, x_val, y_val):
    assert 0.8 < head_only.evaluate((x_val, y_val))["accuracy"] < 0.93


def try_2(narrow, x_val, y_val):
    assert narrow.evaluate((x_val, y_val))["accuracy"] < 0.8
