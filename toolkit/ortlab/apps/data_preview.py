"""What a Workbench shows of data before it is used. Nothing here changes the model."""

import base64
import io
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from ortlab.api.model import Model
from ortlab.api.table_models import from_table
from ortlab.apps import fitting
from ortlab.apps.data_choice import FROM_VARIABLE, DataChoice
from ortlab.base.errors import Error
from ortlab.base.tables import shown
from ortlab.data.image import decoding, folders
from ortlab.data.image.photos import Photos
from ortlab.data.table import Table, cells
from ortlab.data.table.preparation import CHOICES
from ortlab.inspection.samples import Sample, depict

_ROWS, _IMAGES, _MOST_COLUMNS = 4, 10, 60
SHOWN_ANYWAY = ("kinds=", "target=")  # Warnings of a decision that the preview has a control for.


def preview(choice: DataChoice, model: Model | None) -> dict[str, Any]:
    """What can be shown, and under `fault` why the data cannot be used yet."""
    view: dict[str, Any] = {"title": shown(choice.title, 80), "kind": choice.kind, "fault": ""}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            if isinstance(choice.source, Table):
                _table(choice, model, view)
            elif choice.kind == "arrays":
                names = list(choice.source) if not isinstance(choice.given, tuple) else []
                view["targets"] = choice.target_variables() if choice.needs_a_target_variable else names
                view["target"] = choice.target(model)
            if isinstance(choice.source, Path):
                _folder(choice.source, view)
            if model is not None and choice.source is not None:
                _as_read(choice, model.copy(), view)
            elif isinstance(choice.source, Table):
                _for_a_new_model(choice, view)
        except Error as error:
            view["fault"] = str(error)
    said = dict.fromkeys(str(each.message) for each in caught if issubclass(each.category, UserWarning))
    notes = [text for text in said if not any(mark in text for mark in SHOWN_ANYWAY)]
    asks = choice.options["decimal"] is not None or "decimal=" in " ".join([view["fault"], *notes])
    return view | {"options": choice.options, "sheets": choice.sheets, "notes": notes, "ask_decimal": asks}


def as_page(sample: Sample) -> dict[str, str]:
    if sample.pixels is None:
        return {"text": sample.text}
    from PIL import Image

    return {"image": as_address(Image.fromarray(np.ascontiguousarray(sample.pixels)))}


def as_address(image: Any) -> str:
    image.save(file := io.BytesIO(), "png")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def thumbnail(source: Any, side: int = 96) -> Any:
    image = decoding.decoded(source, side)
    if decoding.is_deep(image):
        from PIL import Image

        return Image.fromarray(depict({"": np.asarray(image, np.float32)}).pixels)  # type: ignore[arg-type]
    image = image.convert("RGBA")
    image.thumbnail((side, side))
    return image


def _table(choice: DataChoice, model: Model | None, view: dict[str, Any]) -> None:
    table, names = choice.source, list(choice.source.columns)
    listed = names if len(names) <= _MOST_COLUMNS else [*names[: _MOST_COLUMNS - 5], *names[-5:]]
    view["columns"] = [
        {"name": name, "cells": [shown(cell_text(each), 60) for each in table.columns[name][:_ROWS]]}
        for name in listed
    ]
    view["names"], view["texts"] = names[-2000:], choice.text_columns()
    view["targets"] = names[-2000:] + [FROM_VARIABLE + name for name in choice.target_variables()]
    view["target"], view["is_a_guess"] = choice.target(model), choice.doubts_the_target(model)


def _for_a_new_model(choice: DataChoice, view: dict[str, Any]) -> None:
    split = choice.read(None)
    view["summary"] = _summary(split.data, split.validation)
    if choice.kind == "images":
        return
    view |= {"choices": CHOICES, "kinds": choice.kinds, "makes_a_network": False}
    try:
        record = from_table(split.data, hidden=(), kinds=choice.kinds).core.preprocessor
    except Error:
        words = [
            name
            for name, each in choice.source.columns.items()
            if each.dtype == object and name != view["target"]
        ]
        if not words or choice.kinds:
            raise
        view["kind"], view["texts"] = "text", view["texts"] or words  # Short texts look like names.
        return
    assert record.preparation is not None and record.target is not None
    rows = {name: (kind, how) for name, kind, how in record.preparation.describe()}
    view["makes_a_network"], view["predicts"] = True, record.target.kind
    for column in view["columns"]:
        column["kind"], column["how"] = rows.get(column["name"], (None, ""))


def _folder(folder: Path, view: dict[str, Any]) -> None:
    """Only a few are opened, so that a change of an option shows at once."""
    found = folders.find_pictures(folder)
    chosen = range(0, len(found.paths), -(-len(found.paths) // _IMAGES))
    view["summary"] = f"{len(found.paths):,} pictures. {'' if found.masks else _classes(found.labels)}"
    view["samples"] = [
        {
            "caption": "" if found.masks else shown(found.labels[at], 30),
            "image": as_address(thumbnail(found.paths[at])),
        }
        for at in chosen
    ]


def _as_read(choice: DataChoice, model: Model, view: dict[str, Any]) -> None:
    split = choice.read(model)
    inputs, target = split.data
    view |= {"summary": _summary(split.data, split.validation), "used": split.data.columns}
    view["target"] = view.get("target") or split.data.target
    record = model.core.preprocessor
    view["has_record"] = record.preparation is not None
    view["reads_text"] = getattr(record.preparation, "kind", None) == "text"
    if isinstance(inputs, Photos):
        preparation = inputs.preparation
        shape = next(iter(model.inputs.values())) or (0, None)
        view["layout"] = "; ".join(f"{name} {value}" for name, value in preparation.describe())
        view["side"] = None if all(isinstance(size, int) for size in shape[1:]) else preparation.height
    elif isinstance(inputs, np.ndarray | dict) and not view["reads_text"]:
        arrays = inputs if isinstance(inputs, dict) else {"": inputs}
        rows = range(min(_IMAGES, len(target)))
        samples = [depict({name: np.asarray(each[at]) for name, each in arrays.items()}) for at in rows]
        if "columns" not in view or samples[0].pixels is not None:
            pairs = zip(samples[: _ROWS if samples[0].pixels is None else _IMAGES], target, strict=False)
            view["samples"] = [
                {"caption": shown(cell_text(label), 30)} | as_page(each) for each, label in pairs
            ]


def cell_text(value: Any) -> str:
    if isinstance(value, float | np.floating):
        return "" if np.isnan(value) else f"{value:.7g}"
    return str(value)[:200] if isinstance(value, list | np.ndarray) else cells.text_of(value)


def _summary(data: Any, validation: Any) -> str:
    parts = [each for each in (data, validation) if each is not None]
    counts = [len(each[-1]) for each in parts]
    text = f"{counts[0]:,} samples to train on, and {sum(counts[1:]):,} held out."
    whole = fitting.targets_of(*parts)
    if whole is None or whole.ndim > 1:
        return text
    if whole.dtype.kind == "f":
        return f"{text} The target runs from {whole.min():.4g} to {whole.max():.4g}."
    return f"{text} {_classes(whole.tolist())}"


def _classes(labels: list[Any]) -> str:
    counts = Counter(map(str, labels))
    names = sorted(counts, key=lambda name: (len(name) if name.isdecimal() else 0, name))
    listed = ", ".join(f"{shown(name, 24)} ({counts[name]:,})" for name in names[:12])
    return f"{len(names):,} classes: {listed}{', …' if names[12:] else '.'}"
