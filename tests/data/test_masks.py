"""A folder of pictures with a folder of masks."""

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps

import ortlab
from support import graph, normal, run_plain


def backbone():
    text = """g (float[n, 3, h, w] x) => (float[n, 10] logits) {
        a = Conv<pads=[1, 1, 1, 1]>(x, w1, b1)  r = Relu(a)
        p = GlobalAveragePool(r)  f = Flatten(p)  logits = Gemm<transB=1>(f, w2, b2) }"""
    return ortlab.load(
        graph(text, w1=normal(8, 3, 3, 3) / 4, b1=normal(8) / 4, w2=normal(10, 8), b2=normal(10))
    )


def shapes(pictures, masks, count=4, values=(0, 1, 2), mode="L", ending="", noise=0):
    """A red disc and a green box on black. Each class is bright in the channel before its number."""
    for folder in (pictures, masks):
        folder.mkdir(parents=True, exist_ok=True)
    for at in range(count):
        random, classes = np.random.default_rng(at), Image.new("L", (48, 36))
        (x, y), (u, v) = random.integers(2, 20, (2, 2)).tolist()
        ImageDraw.Draw(classes).ellipse([x, y, x + 14, y + 14], 1)
        ImageDraw.Draw(classes).rectangle([u + 14, v, u + 26, v + 12], 2)
        pixels = np.array([[0, 0, 0], [255, 0, 0], [0, 255, 0]])[np.asarray(classes)]
        pixels = np.clip(pixels + random.normal(0, noise, pixels.shape), 0, 255)
        Image.fromarray(pixels.astype(np.uint8)).save(pictures / f"{at}.bmp")
        mask = Image.fromarray(np.uint8(values)[np.asarray(classes)])
        if mode == "P":
            mask.putpalette([200, 0, 0, 0, 0, 0, 9, 9, 9] + [7] * 759)
        mask.save(masks / f"{at}{ending}.png")


def segmenter(classes=3):
    return backbone().replace_head(classes, pool=False)


def classes_in(pixels):
    return (pixels[:, 0] > 0.5) + 2 * (pixels[:, 1] > 0.5)


@pytest.mark.parametrize(
    ("values", "mode", "classes"),
    [
        ((0, 1, 2), "P", (0, 1, 2)),
        ((0, 1, 255), "P", (0, 1, -100)),
        ((1, 2, 3), "L", (0, 1, 2)),
        ((0, 128, 255), "L", (0, 1, 2)),
        ((0, 255, 255), "L", (0, 1, 1)),
        (((0, 0, 0), (0, 0, 128), (128, 0, 0)), "RGB", (0, 1, 2)),
    ],
)
def test_masks_in_their_usual_codings(values, mode, classes, tmp_path):
    shapes(tmp_path / "imgs", tmp_path / "Masks", values=values, mode=mode, ending="_mask")
    (x, y), _ = ortlab.read_data(tmp_path, segmenter(), holdout=0, size=48)
    assert y.shape == (4, 48, 48) and set(np.unique(y)) == set(classes)
    assert np.mean(np.array(classes)[classes_in(x[:]) % 3] == y) > 0.98


@pytest.mark.parametrize(
    "augment", [["crop", "flip", "rotate", "color"], lambda *both: tuple(map(ImageOps.flip, both))]
)
def test_a_mask_moves_with_its_picture_and_is_never_interpolated(augment, tmp_path):
    shapes(tmp_path / "a", tmp_path / "b", 8, values=(0, 100, 200))
    (x, y), _ = ortlab.read_data(tmp_path / "a", segmenter(), tmp_path / "b", 0, size=64, augment=augment)
    pixels, masks = x.preparation.with_target(x.pick(slice(0, 8), (0, 0)), y.items)
    assert np.mean(classes_in(pixels) == masks) > 0.97 > np.mean(masks == y) + 0.05


def test_splits_and_a_later_folder_keep_the_classes(tmp_path):
    model = segmenter()
    shapes(tmp_path / "a/images/train", tmp_path / "a/masks/train", 3, values=(0, 100, 200))
    shapes(tmp_path / "a/images/val", tmp_path / "a/masks/val", 2, values=(0, 100, 200))
    assert [len(part[1]) for part in ortlab.read_data(tmp_path / "a", model)] == [3, 2]
    model.save(tmp_path / "m.onnx")
    shapes(tmp_path / "b/training/images", tmp_path / "b/training/labels", values=(0, 200, 200))
    (_, y), _ = ortlab.read_data(tmp_path / "b", ortlab.load(tmp_path / "m.onnx"))
    assert set(np.unique(y)) == {0, 2}
    shapes(tmp_path / "c/images", tmp_path / "c/masks", values=(0, 7, 200))
    with pytest.raises(ortlab.DataError, match="holds the value 7"):
        ortlab.read_data(tmp_path / "c", model)


def test_what_does_not_fit_is_named(tmp_path):
    shapes(tmp_path / "images", tmp_path / "masks")
    with pytest.raises(ortlab.DataError, match="pool=False"):
        ortlab.read_data(tmp_path, backbone())
    with pytest.raises(ortlab.DataError, match=r"replace_head\(3"):
        ortlab.read_data(tmp_path, segmenter(2))
    with pytest.raises(ortlab.UsageError, match=r"\(image, mask\)"):
        ortlab.read_data(tmp_path, segmenter(), augment=ImageOps.flip)
    Image.new("L", (36, 48)).save(tmp_path / "masks/2.png")
    with pytest.raises(ortlab.DataError, match=r"2\.png' is 36 by 48"):
        ortlab.read_data(tmp_path, segmenter())
    (tmp_path / "masks/2.png").unlink()
    with pytest.raises(ortlab.DataError, match=r"2\.bmp' has no mask"):
        ortlab.read_data(tmp_path, segmenter())


@pytest.mark.slow
def test_a_classifier_learns_to_segment_and_saves_a_plain_file(tmp_path):
    shapes(tmp_path / "images", tmp_path / "masks", 24, noise=60)

    model = backbone().replace_head(["ground", "disc", "box"], pool=False)
    train, held = ortlab.read_data(tmp_path, model, augment=["crop", "flip"])
    session = ortlab.Session(model, ["cross_entropy", ortlab.losses.Dice()], ortlab.optim.Adam(0.05))
    before = session.evaluate(held)["iou"]
    session.fit(train, held, epochs=6, batch_size=4)
    model.save(tmp_path / "m.onnx")

    (scores,) = run_plain(tmp_path / "m.onnx", x=held[0][:])
    np.testing.assert_allclose(scores, session.predict(held[0]), atol=1e-4)
    found, right = scores.argmax(1), held[1][:]
    iou = np.mean(
        [((found == c) & (right == c)).sum() / ((found == c) | (right == c)).sum() for c in range(3)]
    )
    assert before < 0.4 and iou > 0.8
    assert session.evaluate(held)["iou"] == pytest.approx(iou)
