"""Whole jobs in a few lines: each improves a held-out score, and saves a file that a plain session runs."""

import itertools

import numpy as np
import pytest
import torch
from scipy.optimize import linear_sum_assignment
from torch.nn import functional as F

import ortlab
from support import graph, normal, run_plain
from text_models import WORDS, encoder_folder


def assert_saves(session, path, inputs):
    session.model.save(path)
    ours = session.predict(inputs)
    for found, expected in zip(
        run_plain(path, **inputs), ours.values() if isinstance(ours, dict) else [ours], strict=True
    ):
        np.testing.assert_allclose(found, expected, atol=1e-4)


def translations(random, count):
    """Each passage has the words of its query in another language, whose words the model has to learn."""
    chosen = [random.choice(10, 3, replace=False) for _ in range(count)]
    return tuple([" ".join(WORDS[at + shift] for at in words) for words in chosen] for shift in (0, 10))


def test_an_embedder_learns_from_pairs_of_texts(tmp_path):
    random, folder = np.random.default_rng(0), encoder_folder(tmp_path / "model")
    pairs, held_out = translations(random, 320), translations(random, 64)

    model = ortlab.load(folder).add_pooling("mean")
    session = ortlab.Session(model, ortlab.losses.InBatchNegatives(), ortlab.optim.AdamW(0.03))
    before = session.evaluate(held_out)["accuracy"]
    after = session.fit(pairs, held_out, epochs=5).epochs[-1]["val_accuracy"]

    assert before < 0.2 and after > 0.75  # Some held-out passages have the same words, and so tie.
    report = session.report(held_out)
    assert all(sample.text == held_out[0][at] for at, sample in report._samples.items())
    ids = random.integers(5, 20, (3, 5))
    assert_saves(
        session,
        tmp_path / "tuned.onnx",
        {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0},
    )


def lines_of_text(random, count):
    """Pictures 6 high and 24 wide, with up to four of five glyphs at any distances."""
    glyphs, pictures, texts = np.random.default_rng(1).random((6, 6, 3)) > 0.5, [], []
    for _ in range(count):
        picture, text = random.normal(0, 0.1, (1, 6, 24)), random.integers(1, 6, random.integers(1, 5))
        for place, letter in zip(np.sort(random.choice(4, len(text), replace=False)), text, strict=True):
            at = 6 * place + random.integers(3)
            picture[0, :, at : at + 3] += glyphs[letter]
        pictures.append(picture), texts.append(text.tolist())
    return np.float32(pictures), texts


def ctc(scores, texts):
    steps, lengths = [scores.shape[1]] * len(texts), [len(text) for text in texts]
    return F.ctc_loss(scores.log_softmax(2).transpose(0, 1), torch.cat(texts), steps, lengths)


def read_rightly(scores, texts):
    read = ([letter for letter, _ in itertools.groupby(row) if letter] for row in scores.argmax(2).tolist())
    return np.mean([found == text.tolist() for found, text in zip(read, texts, strict=True)])


@pytest.mark.slow
def test_a_reader_learns_another_alphabet_with_ctc(tmp_path):
    random = np.random.default_rng(0)
    lines, held_out = lines_of_text(random, 320), lines_of_text(random, 64)
    text = """g (float[n, 1, 6, width] x) => (float[n, steps, 37] y) <int64[1] two = {2}> {
        h = Conv<pads=[0, 2, 0, 2]>(x, k, kb)  a = Relu(h)  c = Conv(a, w, b)
        s = Squeeze(c, two)  y = Transpose<perm=[0, 2, 1]>(s) }"""
    reader = graph(text, k=normal(32, 1, 6, 5) / 5, kb=normal(32) / 9, w=normal(37, 32, 1, 1), b=normal(37))

    model = ortlab.load(reader).replace_head(6).unfreeze()
    session = ortlab.Session(model, ctc, ortlab.optim.AdamW(0.03), metrics=[read_rightly])
    before = session.evaluate(held_out)["read_rightly"]
    after = session.fit(lines, held_out, epochs=15).epochs[-1]["val_read_rightly"]

    assert before < 0.2 and after > 0.8
    assert_saves(session, tmp_path / "tuned.onnx", {"x": held_out[0][:3]})


def scenes(random, count):
    """Pictures of 16 by 16 with up to three bright boxes, each as left, top, right and bottom."""
    pictures, targets = random.normal(0, 0.1, (count, 1, 16, 16)).astype(np.float32), []
    for picture in pictures:
        boxes = []
        for cell in random.choice(4, random.integers(4), replace=False):
            corner = 8 * np.array([cell % 2, cell // 2]) + random.integers(3, size=2)
            left, top, right, bottom = box = [*corner, *(corner + random.integers(3, 7, size=2))]
            picture[0, top:bottom, left:right] += 1
            boxes.append(box)
        targets.append(np.float32(boxes).reshape(-1, 4))
    return pictures, targets


def matching_loss(outputs, targets):
    total = 0
    for boxes, scores, true in zip(*outputs, targets, strict=True):
        ours, theirs = linear_sum_assignment(torch.cdist(boxes, true, p=1).detach())
        present = torch.zeros_like(scores).index_fill(0, torch.tensor(ours), 1)
        total += (boxes[ours] - true[theirs]).abs().sum() / 4 + F.binary_cross_entropy_with_logits(
            scores, present
        )
    return total / len(targets)


def box_f1(outputs, targets):
    """A box is found if each of its sides is within a pixel."""
    right = claimed = 0
    for boxes, scores, true in zip(*outputs, targets, strict=True):
        found = boxes[scores[:, 0] > 0]
        right += (np.abs(found[:, None] - true).max(2, initial=0) < 1).any(0).sum()
        claimed += len(found)
    return 2 * right / (claimed + sum(map(len, targets)))


@pytest.mark.slow
def test_a_detector_learns_with_boxes_that_are_matched_in_python(tmp_path):
    random = np.random.default_rng(0)
    pictures, held_out = scenes(random, 256), scenes(random, 64)
    text = """g (float[n, 1, 16, 16] x) => (float[n, 4, 4] boxes, float[n, 4, 1] scores)
        <int64[3] cells = {0, 0, 4}> {
        h = Conv<strides=[8, 8]>(x, k, kb)  a = Relu(h)  flat = Reshape(a, cells)
        features = Transpose<perm=[0, 2, 1]>(flat)  offsets = MatMul(features, w)
        boxes = Add(offsets, anchors)  s = MatMul(features, v)  scores = Add(s, b) }"""
    anchors = np.float32([[x + 1, y + 1, x + 6, y + 6] for y in (0, 8) for x in (0, 8)])
    layers = {
        "k": normal(48, 1, 8, 8) / 8,
        "kb": normal(48) / 9,
        "w": normal(48, 4) / 9,
        "v": normal(48, 1) / 9,
    }
    detector = graph(text, **layers, b=normal(1), anchors=anchors)

    loss = ortlab.losses.Torch(matching_loss, output=["boxes", "scores"])
    optimizer = ortlab.optim.AdamW(ortlab.schedules.Cosine(0.02, 160))
    session = ortlab.Session(ortlab.load(detector), loss, optimizer, metrics=[box_f1])
    before = session.evaluate(held_out)["box_f1"]
    after = session.fit(pictures, held_out, epochs=20).epochs[-1]["val_box_f1"]

    assert before < 0.2 and after > 0.8
    assert_saves(session, tmp_path / "tuned.onnx", {"x": held_out[0][:3]})
