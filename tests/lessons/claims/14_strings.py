"""What lesson 14 claims. notebooks/conftest.py calls these with its variables."""


def the_tokenizer_is_missing_until_it_is_registered(diagnosis, model):
    assert diagnosis.missing and not model.diagnose().missing


def it_beats_the_baseline(accuracy, baseline):
    assert accuracy > max(0.8, baseline + 0.2)


def the_saved_file_reads_strings(answers, scores, session, questions):
    assert (
        answers == ["matplotlib", "sklearn", "pandas"]
        and abs(scores - session.predict(questions)).max() < 1e-4
    )


def try_1(both):
    assert abs(both[0] - both[1]).max() < 1e-5


def try_2(bent, texts_val, y_val):
    assert bent.evaluate((texts_val, y_val))["accuracy"] > 0.8
