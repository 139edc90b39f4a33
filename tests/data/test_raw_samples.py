"""Raw samples in any container give the run that a tuple of two lists gives."""

import pandas as pd
import pytest

import ortlab
from text_models import encoder_folder

TEXTS, LABELS = ["the cat sat", "dogs ran", "a mat", "the dog ran on a mat"] * 2, [*"abba"] * 2


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return encoder_folder(tmp_path_factory.mktemp("encoder"))


class Samples:
    def __init__(self, items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, row):
        return self.items[row]


def losses(model, data):
    return ortlab.Session(model.copy(), threads=1).fit(data, batch_size=4, shuffle=False).loss


def test_texts_with_labels(folder):
    model, pairs = ortlab.load(folder).replace_head(["a", "b"]), list(zip(TEXTS, LABELS, strict=True))
    rows = [{"id": "x", "text": text, "label": label} for text, label in pairs]
    batches = [(TEXTS[:4], LABELS[:4]), {"text": TEXTS[4:], "labels": LABELS[4:]}]
    expected = losses(model, (TEXTS, LABELS))
    for data in (pairs, rows, pd.DataFrame(rows), Samples(pairs), Samples(rows), batches, batches[::-1]):
        assert losses(model, data) == expected
    with pytest.raises(ortlab.DataError, match="'a', 'b' could each be"):
        losses(model, {"a": TEXTS, "b": TEXTS, "label": LABELS})


def test_queries_passages_and_negatives(folder):
    model, columns = ortlab.load(folder).add_pooling("mean"), (TEXTS, TEXTS[::-1], TEXTS[1:] + TEXTS[:1])
    rows, expected = list(zip(*columns, strict=True)), losses(model, columns)
    for data in (rows, Samples(rows), dict(zip("qpn", columns, strict=True))):
        assert losses(model, data) == expected
    q, p, n = (column[:4] for column in columns)
    for arguments in (((q, p, n),), (q, (p, n)), ((q, p), n)):
        assert ortlab.Session(model.copy(), threads=1).step(*arguments) == expected[0]
