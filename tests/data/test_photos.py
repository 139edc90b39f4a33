"""Pictures. The oracle for their pixels is `transformers`' own image processors."""

import json
import pickle
import random
import shutil

import numpy as np
import onnx
import pytest
from PIL import Image

import ortlab
from ortlab.data import image
from ortlab.graph.signature import Port
from support import StopAt, assert_same, graph, normal, weights

COLOURS = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255)}
ANY_SIZE = Port("x", onnx.TensorProto.FLOAT, ("n", 3, "h", "w"))


def classifier(shape="3, h, w", **metadata):
    """It answers with the strongest channel."""
    text = f"""g (float[n, {shape}] x) => (float[n, 3] y) {{
        c = Conv(x, w)  p = GlobalMaxPool(c)  y = Flatten(p) }}"""
    proto = graph(text, w=np.eye(3, dtype=np.float32)[:, :, None, None])
    onnx.helper.set_model_props(proto, metadata)
    return ortlab.load(proto)


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def save(picture, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    picture.save(path)


def colours(folder, count=4):
    for name, colour in COLOURS.items():
        for at in range(count):
            save(
                Image.blend(Image.new("RGB", (20, 16), colour), noise(20, 16, at), 0.2),
                folder / name / f"{at}.png",
            )
    return folder


FAMILIES = {
    "ViT": {},
    "CLIP": {},
    "ConvNext": {"size": {"shortest_edge": 224}},
    "DeiT": {},
    "MobileViT": {"size": {"shortest_edge": 288}},
    "MobileNetV2": {},
    "EfficientNet": {},
    "Levit": {},
    "PoolFormer": {},
    "Segformer": {},
    "Siglip": {},
}


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_pixels_are_those_of_transformers_and_are_published_so(family):
    import skimage.data
    import transformers

    def pixels(processor, picture):
        return processor(picture, return_tensors="np")["pixel_values"]

    processor = getattr(transformers, f"{family}ImageProcessorPil")(**FAMILIES[family])
    preparation = image.from_published(json.loads(processor.to_json_string()), ANY_SIZE)
    config = image.published(preparation)
    again = getattr(transformers, config["image_processor_type"] + "Pil").from_dict(config)
    cat = Image.fromarray(skimage.data.chelsea())
    for picture in (cat, cat.rotate(90, expand=True), noise(97, 131), cat.convert("P")):
        ours, step = preparation([picture]), 1 / 255 / min(preparation.std)
        for theirs in (processor, again):
            np.testing.assert_allclose(
                ours, pixels(theirs, picture.convert("RGB")), atol=2.001 * step, rtol=0
            )


def test_older_and_timm_configs_and_one_that_cannot_be_followed():
    old = {
        "feature_extractor_type": "ConvNextFeatureExtractor",
        "size": 224,
        "crop_pct": 0.875,
        "resample": 3,
    }
    timm = {"input_size": [3, 224, 224], "crop_pct": 0.875, "mean": [0.5], "std": [0.5]}
    found = image.from_published(old, ANY_SIZE)
    assert found == image.from_published(timm, ANY_SIZE)
    assert (found.scaled, found.resize, found.shape) == ((256, 256), "crop", (3, 224, 224))
    assert image.from_published(old, ANY_SIZE._replace(shape=("n", 3, 112, 112))).scaled == (128, 128)
    for config in ({"size": {"shortest_edge": 800, "longest_edge": 1333}}, {"size": 10**9}, {"size": "big"}):
        with pytest.warns(UserWarning, match="cannot be followed"):
            assert image.from_published(config, ANY_SIZE) is None


def test_a_files_metadata_decides_channels_range_and_classes(tmp_path):
    names = "{0: 'blue', 1: 'green', 2: 'red'}"
    model = classifier("3, 8, 8", **{"Image.BitmapPixelFormat": "Bgr8", "names": names})
    red = Image.new("RGB", (9, 9), (255, 0, 51))
    np.testing.assert_allclose(ortlab.Session(model).predict(red), [[51, 0, 255]], atol=1e-3)
    train, _ = ortlab.read_data(colours(tmp_path), model, holdout=0)
    assert model.classes == ["blue", "green", "red"]
    model = classifier(names="{2: 'blue', 0: 'red', 1: 'green'}")
    train, _ = ortlab.read_data(tmp_path, model, holdout=0)
    assert ortlab.Session(model).evaluate(train)["accuracy"] == 1
    for other in ("{0: 'one'}", "__import__('os')", "[" * 9999):
        assert classifier(names=other).classes is None


def test_the_settings_go_with_the_weights(tmp_path):
    model, folder = classifier(), colours(tmp_path / "photos")
    ortlab.read_data(folder, model)
    train, _ = ortlab.read_data(folder, model, holdout=0, size=6, normalize=([0.2, 0.3, 0.4], 0.5))
    session = ortlab.Session(model)
    session.fit(train)
    model.save(tmp_path / "m.onnx")
    session.save(tmp_path / "s")
    paths, expected = sorted(folder.glob("*/*")), session.predict(np.asarray(train[0]))
    for later in (ortlab.load(tmp_path / "m.onnx"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(ortlab.read_data(folder, later, holdout=0)[0][0], train[0])
    for predict in (ortlab.Session.load(tmp_path / "s").predict, ortlab.Predictor(tmp_path / "m.onnx")):
        for given in (paths, np.array(list(map(str, paths))), [path.read_bytes() for path in paths]):
            np.testing.assert_allclose(predict(given), expected, atol=1e-6)
    with pytest.raises(ortlab.DataError, match="no record of how"):
        ortlab.Session(classifier()).predict(paths)


@pytest.mark.parametrize(
    ("dtype", "white"), [("f4", 1), ("f4", 255), ("i4", 255), ("u2", 4095), ("u2", 65535)]
)
def test_deep_pictures_keep_their_levels(dtype, white, tmp_path):
    ramp = (np.linspace(0, white, 256).reshape(16, 16) * [[[1]], [[0.1]]]).astype(dtype)
    for name, pixels in zip("ab", ramp, strict=True):
        save(Image.fromarray(pixels), tmp_path / name / "0.tif")
    (x, _), _ = ortlab.read_data(tmp_path, classifier(), holdout=0)
    np.testing.assert_allclose(x, np.stack([ramp / white] * 3, 1), atol=1e-6)


@pytest.mark.parametrize(
    ("train", "held"),
    [("Training", "Testing"), ("seg_train/seg_train", "seg_test/seg_test"), ("all/trainSet", "all/valSet")],
)
def test_split_folders_are_no_classes(train, held, tmp_path):
    colours(tmp_path / train, 3), colours(tmp_path / held, 1)
    (_, first), (_, second) = ortlab.read_data(tmp_path, classifier())
    assert list(first) == sorted([*COLOURS] * 3) and list(second) == sorted(COLOURS)


def test_a_train_is_a_class_too(tmp_path):
    for name in ("train/a.png", "freight train/old/a.png", "test card/a.png"):
        save(noise(4, 4), tmp_path / name)
    assert list(ortlab.read_data(tmp_path, classifier(), holdout=0)[0][1]) == [
        "freight train",
        "test card",
        "train",
    ]


@pytest.mark.slow
def test_a_table_of_file_names_and_a_data_set_of_images(tmp_path):
    import datasets

    model, folder = classifier(), colours(tmp_path / "photos", 2)
    paths = sorted(folder.glob("*/*"))
    rows = [f"{path.parent.name}\\{path.name},{path.parent.name}" for path in paths]
    (tmp_path / "t.csv").write_text("\n".join(["file,kind", *rows]))
    by_table, by_folder = (
        ortlab.read_data(each, model, holdout=0)[0] for each in (tmp_path / "t.csv", folder)
    )
    np.testing.assert_array_equal(by_table[0], by_folder[0])
    columns = {"image": list(map(str, paths)), "label": list(by_table[1]), "source": ["web"] * 6}
    dataset = datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())
    losses = [ortlab.Session(model.copy()).fit(each).loss for each in (by_table, by_folder, dataset, columns)]
    assert losses == [losses[0]] * 4
    paths[3].unlink()
    with pytest.raises(ortlab.FileError, match="1 of the 6 pictures"):
        ortlab.read_data(tmp_path / "t.csv", model)


def darken(picture):
    factor = random.random() * np.random.rand()
    return Image.eval(picture, lambda value: value * factor)


@pytest.mark.parametrize("augment", [["crop"], ["flip"], ["rotate"], ["color"], darken])
def test_augmentation_is_for_training_only_and_resumes_exactly(augment, tmp_path):
    folder = colours(tmp_path / "photos")

    def start(augment, rate):
        model = classifier()
        return ortlab.Session(model, optimizer=ortlab.optim.SGD(rate)), *ortlab.read_data(
            folder, model, augment=augment, size=8, holdout=0.25
        )

    if augment == ["flip"]:  # The classifier's maximum would not show it.
        (x, _), rows = start(augment, 0)[1], np.arange(9)
        seen = x.preparation(x.pick(rows, (0, 0)))
        mirrored = [np.array_equal(seen[row], x[row][..., ::-1]) for row in rows]
        assert 0 < sum(mirrored) < 9 and all(mirrored[row] or (seen[row] == x[row]).all() for row in rows)
        return
    (session, train, held), (plain, plain_train, _) = start(augment, 0), start(None, 0)
    state = random.getstate()
    epochs = session.fit(train, held, epochs=2, shuffle=False).epochs
    assert random.getstate() == state
    assert len({epochs[0]["loss"], epochs[1]["loss"], plain.fit(plain_train, shuffle=False).loss[0]}) == 3
    assert epochs[0]["val_loss"] == epochs[1]["val_loss"]
    assert session.evaluate(train) == plain.evaluate(plain_train)

    (broken, train, _), (unbroken, _, _) = start(augment, 0.1), start(augment, 0.1)
    broken.fit(train, epochs=2, batch_size=2, callbacks=StopAt(7))
    broken.save(tmp_path / "s")
    resumed = ortlab.Session.load(tmp_path / "s")
    assert resumed.fit(start(augment, 0)[1], batch_size=2) == unbroken.fit(train, epochs=2, batch_size=2)
    assert_same(weights(resumed.model), weights(unbroken.model))


def test_unread_photos_act_as_an_array(tmp_path):
    (x, _), _ = ortlab.read_data(colours(tmp_path), classifier(), holdout=0, size=5)
    array, mask = np.asarray(x), normal(12) > 0
    for index in (3, -1, np.s_[2:9:3, 1], np.s_[..., 0], [4, 0], mask, np.s_[[1, 2], :, [0, 3]], np.s_[:0]):
        np.testing.assert_array_equal(x[index], array[index])
    assert (x.shape, x.mean(), (2 * x).max()) == (array.shape, array.mean(), 2 * array.max())


def test_bad_options_and_a_cut_off_file_are_named(tmp_path):
    folder, model = colours(tmp_path), classifier()
    bad = [{"augment": ["blur"]}, {"normalize": (0.5, 0)}, {"normalize": (127, 58)}, {"resize": "pad"}]
    for options in bad:
        with pytest.raises(ortlab.UsageError, match=r"blur|above 0|by 255|pad"):
            ortlab.read_data(folder, model, **options)
    assert model.preprocessor is None
    with pytest.raises(ortlab.UsageError, match="must return a Pillow image"):
        ortlab.Session(model).fit(ortlab.read_data(folder, model, augment=np.asarray)[0])
    (folder / "red/2.png").write_bytes((folder / "red/2.png").read_bytes()[:200])
    with pytest.raises(ortlab.FileError, match=r"2\.png.*truncated"):
        ortlab.Session(model).fit(ortlab.read_data(folder, model, holdout=0)[0], batch_size=2)


def test_later_epochs_decode_only_what_the_cache_has_no_room_for(tmp_path, monkeypatch):
    model, decodings, decoded = classifier(), [], image.decoding.decoded
    monkeypatch.setattr(image.decoding, "decoded", lambda *given: decodings.append(1) or decoded(*given))
    monkeypatch.setattr(image.photos, "_MOST_CACHED", 10 * 3 * 8 * 8)
    train, _ = ortlab.read_data(colours(tmp_path / "photos"), model, holdout=0, size=8)
    arrays, session = (np.asarray(train[0]), train[1]), ortlab.Session(model.copy())
    shutil.rmtree(tmp_path / "photos")  # So small a folder is held in memory.
    assert session.fit(train, epochs=2, batch_size=5) == ortlab.Session(model).fit(
        arrays, epochs=2, batch_size=5
    )
    decodings.clear()
    train[0].preparation(train[0].pick(slice(0, 12)))
    assert len(decodings) == 2
