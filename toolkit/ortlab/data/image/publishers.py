"""Reads how a model's publisher prepared pictures, and writes that down for other libraries."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from ortlab.base.errors import DataError, UsageError, warn
from ortlab.data.image.preparation import FILTERS, NORMALIZINGS, ImagePreparation
from ortlab.graph.signature import Port

# The families of `transformers` in which a size of one number is the shorter side. In others it is both.
_SHORTER_SIDE = frozenset(
    "bit clip chineseclip convnext levit mobilenetv1 mobilenetv2 mobilevit poolformer vithybrid".split()
)
_UNSUPPORTED = ("do_pad", "keep_aspect_ratio", "do_thumbnail", "do_image_splitting")
_RANGES = {
    "nominalrange_0_255": NORMALIZINGS["0..255"],
    "normalized_0_1": NORMALIZINGS["0..1"],
    "normalized_1_1": NORMALIZINGS["-1..1"],
    "nominalrange_16_235": ((-16 / 219,), (1 / 219,)),
}


def from_published(config: Mapping[str, Any], port: Port) -> ImagePreparation | None:
    """For a `preprocessor_config.json`, or timm's `pretrained_cfg`.

    Settings that cannot be followed give a warning and None, since the model still runs on arrays.
    """
    try:
        plain = ImagePreparation.for_port(port)
        settings = _of_timm(config) if "input_size" in config else _of_transformers(config)
        stated = dataclasses.replace(plain, on_white=False, **settings)
        fixed = ImagePreparation.for_port(port, free_side=1)
        return stated.with_size(
            stated.height if fixed.height == 1 else fixed.height,
            stated.width if fixed.width == 1 else fixed.width,
        )
    except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as error:
        why = str(error).rstrip(".") if isinstance(error, DataError | UsageError) else f"{error!r:.80}"
        warn(f"The model's image settings cannot be followed: {why}. Give it pictures as prepared arrays.")
        return None


def from_metadata(metadata: Mapping[str, str], port: Port) -> ImagePreparation | None:
    """For ONNX's own image metadata, and for a classifier from Ultralytics. The keys are in lower case."""
    pixels = metadata.get("image.bitmappixelformat", "").lower()
    extent = metadata.get("image.nominalpixelrange", "nominalrange_0_255" if pixels else "normalized_0_1")
    side = re.search("[0-9]{1,4}", metadata.get("imgsz", ""))
    try:
        plain = ImagePreparation.for_port(port, *map(int, [side[0]] if side else []))
    except (DataError, UsageError):
        return None  # The input is no picture after all.
    if extent.lower() not in _RANGES or pixels not in ("", "gray8", "rgb8", "bgr8", "rgba8", "bgra8"):
        warn(f"The model's image metadata cannot be followed: {pixels!r:.30}, {extent!r:.30}.")
        return None
    mean, std = _RANGES[extent.lower()]
    return dataclasses.replace(plain, mean=mean, std=std, bgr=pixels.startswith("bgr"))


def published(preparation: ImagePreparation) -> dict[str, Any]:
    """The content of a `preprocessor_config.json`, for `transformers` and transformers.js."""
    final = {"height": preparation.height, "width": preparation.width}
    height, width = preparation.scaled or (preparation.height, preparation.width)
    covers = preparation.resize == "crop"
    cuts = covers or (height, width) != (preparation.height, preparation.width)
    mean, std = (
        list(each) * (preparation.channels // len(each)) for each in (preparation.mean, preparation.std)
    )
    config = {
        "image_processor_type": "CLIPImageProcessor" if cuts else "ViTImageProcessor",
        "do_convert_rgb": preparation.channels == 3,
        "do_resize": True,
        "size": {"shortest_edge": max(height, width)} if covers else {"height": height, "width": width},
        "resample": FILTERS.index(preparation.resample),
        "do_center_crop": cuts,
        **({"crop_size": final} if cuts else {}),
        "do_rescale": True,
        "rescale_factor": 1 / 255,
        "do_normalize": True,
        "image_mean": mean,
        "image_std": std,
    }
    flips = preparation.bgr and preparation.channels > 1
    if flips:  # The one family that takes BGR. It scales, but does not normalize.
        del config["image_mean"], config["image_std"]
        config |= {"image_processor_type": "MobileViTImageProcessor", "do_flip_channel_order": True}
        config |= {"do_normalize": False, "rescale_factor": 1 / 255 / std[0]}
    lost = {
        "its order of axes": preparation.layout != "CHW",
        "its number of channels": preparation.channels != 3,
        "its levels of more than 8 bits": preparation.levels is not None,
        "its crop that is not square": covers and height != width,
        "its normalizing of BGR": flips and (any(mean) or len(set(std)) > 1),
    }
    if faults := [what for what, found in lost.items() if found]:
        warn(
            f"preprocessor_config.json cannot state {' or '.join(faults)}, so only ortlab prepares this "
            "model's pictures as in training."
        )
    return config


def _of_transformers(config: Mapping[str, Any]) -> dict[str, Any]:
    kind = config.get("image_processor_type") or config.get("feature_extractor_type") or ""
    family = re.sub("(imageprocessor|featureextractor).*", "", kind.lower())
    if used := [key for key in _UNSUPPORTED if config.get(key)]:
        raise UsageError(f"{used[0]} is not supported")
    if config.get("do_resize") is False:
        raise UsageError("they leave each picture at its own size")
    mean, std = _normalizing(config, family)
    flips = config.get("do_flip_channel_order", config.get("do_flip_channels", family == "mobilevit"))
    return _geometry(config, family) | {
        "resample": FILTERS[config.get("resample", 2)],
        "mean": mean[::-1] if flips else mean,
        "std": std[::-1] if flips else std,
        "bgr": bool(flips),
    }


def _geometry(config: Mapping[str, Any], family: str) -> dict[str, Any]:
    size, crop = config["size"], config.get("crop_size")
    if isinstance(size, dict):
        size = {key: side for key, side in size.items() if side is not None}
        if size.keys() not in ({"shortest_edge"}, {"height", "width"}):
            raise UsageError(f"a size by {' and '.join(sorted(size))} is not supported")
    covers = "shortest_edge" in size if isinstance(size, dict) else family in _SHORTER_SIDE
    scaled = _sides(size)
    final = _sides(crop) if crop and config.get("do_center_crop", family != "vit") else None
    if family == "convnext":
        final, covers = scaled, scaled[0] < 384
        scaled = _enlarged(scaled, config.get("crop_pct") or 224 / 256) if covers else scaled
    elif family == "poolformer":
        scaled = _enlarged(scaled, config.get("crop_pct", 0.9) or 1)
    elif family == "levit" and covers:
        scaled = _enlarged(scaled, 224 / 256)
    if covers and final is None:
        raise UsageError("they keep each picture's own shape")
    height, width = final or scaled
    return {"height": height, "width": width, "scaled": scaled, "resize": "crop" if covers else "stretch"}


def _normalizing(config: Mapping[str, Any], family: str) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """All that the processor does to a pixel, as one mean and deviation for pixels from 0 to 1."""
    factor = 255 * config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 255
    offset = 1 if config.get("rescale_offset") and config.get("do_rescale", True) else 0
    means, stds = [0.0], [1.0]
    if config.get("do_normalize", True) and family != "mobilevit":
        given = config.get("image_mean", 0.5), config.get("image_std", 0.5)
        means, stds = (each if isinstance(each, list) else [each] for each in given)
    if family == "efficientnet" and config.get("include_top", True):  # It divides by the deviation again.
        stds = [each**2 for each in stds]
    return tuple((each + offset) / factor for each in means), tuple(each / factor for each in stds)


def _of_timm(config: Mapping[str, Any]) -> dict[str, Any]:
    final, mode = _sides(config["input_size"][1:]), config.get("crop_mode", "center")
    if mode not in ("center", "squash"):
        raise UsageError(f"the crop_mode {mode!r:.20} is not supported")
    mean, std = NORMALIZINGS["imagenet"]
    return {
        "height": final[0],
        "width": final[1],
        "scaled": _enlarged(final, config.get("crop_pct") or 0.875),
        "resize": "crop" if mode == "center" else "stretch",
        "resample": config.get("interpolation", "bicubic"),
        "mean": tuple(map(float, config.get("mean", mean))),
        "std": tuple(map(float, config.get("std", std))),
    }


def _sides(size: Any) -> tuple[int, int]:
    if isinstance(size, dict):
        size = size.get("shortest_edge") or (size["height"], size["width"])
    height, width = size if isinstance(size, list | tuple) else (size, size)
    return height, width


def _enlarged(sides: tuple[int, int], share: float) -> tuple[int, int]:
    return int(sides[0] / share), int(sides[1] / share)
