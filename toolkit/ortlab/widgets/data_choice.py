"""Data that has been picked but not yet used: its options, a preview, and the call that reads it."""

import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from ortlab.api import matching, reading
from ortlab.api.model import Model
from ortlab.apps.script import call_code
from ortlab.base.errors import Error, UsageError
from ortlab.base.tables import shown
from ortlab.data import image_files
from ortlab.data.table_files import Table
from ortlab.inspection.samples import depict
from ortlab.widgets import choosing
from ortlab.widgets.results import as_page

_ROWS, _IMAGES, _MOST_COLUMNS = 5, 10, 60
_USUAL: dict[str, Any] = {
    "target": None,
    "holdout": 0.2,
    "columns": None,
    "decimal": None,
    "resize": "crop",
    "normalize": "0..1",
    "size": None,
}


class DataChoice:
    """`code` is the Python for `given`, or None for what only the notebook has."""

    def __init__(self, title: str, given: Any, code: str | None, model: Model) -> None:
        self.title, self._given, self._code, self._model = title, given, code, model
        self.options = dict(_USUAL)
        self._source = self._open()

    def set(self, name: str, value: Any) -> None:
        if name == "holdout":
            if not isinstance(value, int | float) or not 0 <= value <= 90:
                raise UsageError("The share held out must be from 0 to 90%.")
            value /= 100
        self.options[name] = value
        if name == "target":
            self.options["columns"] = None
        if name == "decimal":
            self._source = self._open()

    def read(self) -> tuple[Any, Any, str | None]:
        """The training data, the validation data, and the line that reads them."""
        if self._source is None:
            return self._given, None, None
        options = {name: each for name, each in self.options.items() if each != _USUAL[name]}
        source = self._source
        if self._needs_a_target_variable():
            if (name := options.pop("target", None)) is None:
                raise UsageError("Choose the variable that holds the target.")
            source = (self._given, choosing.variable(name))
        elif isinstance(name := options.get("target"), str) and name.startswith("variable "):
            source, _ = (
                self._with_target(choosing.variable(name.removeprefix("variable "))),
                options.pop("target"),
            )
        data, validation = reading.read_data(source, self._model, **options)
        line = (
            self._code
            and f"data, validation = {call_code('ortlab.read_data', self._code, 'model', **options)}"
        )
        return data, validation, line

    def preview(self) -> dict[str, Any]:
        """What can be shown, and under `fault` why the data cannot be used yet."""
        view: dict[str, Any] = {
            "title": shown(self.title, 80),
            "options": self.options,
            "fault": "",
            "kind": "batches",
        }
        try:
            if isinstance(self._source, Path):
                view["kind"] = "images"
                self._preview_images(self._source, view)
            elif self._source is not None:
                self._preview_arrays(view)
        except Error as error:
            view["fault"] = str(error)
        return view

    def _open(self) -> Any:
        if choosing.is_batches(self._given):
            return None
        return (
            self._given
            if self._needs_a_target_variable()
            else reading.open_source(self._given, self.options["decimal"])
        )

    def _needs_a_target_variable(self) -> bool:
        return choosing.is_array(self._given)

    def _with_target(self, target: Any) -> Table:
        table, target = self._source, np.asarray(target)
        if target.shape != (table.rows,):
            raise UsageError(
                f"That variable has shape {list(target.shape)}, and the table has {table.rows} rows."
            )
        return Table(table.source, table.columns | {"target": target})

    def _preview_arrays(self, view: dict[str, Any]) -> None:
        source, view["kind"] = self._source, "arrays"
        rows = (
            source.rows
            if isinstance(source, Table)
            else len(source)
            if self._needs_a_target_variable()
            else None
        )
        others = [
            name
            for name, each in choosing.variables().items()
            if choosing.is_array(each) and each is not self._given and len(each) == rows
        ]
        if isinstance(source, Table):
            names = list(source.columns)
            listed = names if len(names) <= _MOST_COLUMNS else [*names[: _MOST_COLUMNS - 5], *names[-5:]]
            cells = [[shown(_cell(each), 40) for each in source.columns[name][:_ROWS]] for name in listed]
            from_variables = [f"variable {name}" for name in others] * (self._code is None)
            view |= {
                "kind": "table",
                "names": listed,
                "cells": cells,
                "targets": names[-2000:] + from_variables,
            }
            view |= {
                "all_listed": len(listed) == len(names),
                "ask_decimal": source.lines is not None
                and (source.decimal is None or self.options["decimal"] is not None),
            }
            view["target"] = self.options["target"]
            with warnings.catch_warnings(action="ignore"):  # The page shows the guess.
                view["target"] = view["target"] or matching.usual_target(source, self._model)
            if view["target"] not in (names[-1], matching.named_target(names)):
                self.options["target"] = view["target"]
        elif rows is not None:
            self.options["target"] = self.options["target"] or next(
                iter(sorted(others, key=lambda name: choosing.variable(name).ndim)), None
            )
            view |= {"targets": others, "target": self.options["target"]}
        elif not isinstance(self._given, tuple):
            view |= {"targets": list(source), "target": self.options["target"]}
        data, validation, _ = self.read()
        view["target"] = view.get("target") or data.target
        view["used"], view["ask_decimal"] = data.columns, self.options["decimal"] is not None
        view["summary"] = _summary(data[1], validation[1] if validation else data[1][:0])
        inputs = data[0] if isinstance(data[0], dict) else {"": data[0]}
        rows_shown = range(min(_IMAGES, len(data[1])))
        samples = [depict({name: np.asarray(each[at]) for name, each in inputs.items()}) for at in rows_shown]
        if view["kind"] != "table" or samples[0].pixels is not None:
            pairs = list(zip(samples, data[1], strict=False))[
                : _ROWS if samples[0].pixels is None else _IMAGES
            ]
            view["samples"] = [{"caption": shown(_cell(label), 30)} | as_page(each) for each, label in pairs]

    def _preview_images(self, folder: Path, view: dict[str, Any]) -> None:
        """Only a few are read, so that a change of an option shows at once."""
        options = self.options
        view |= {"resizings": image_files.RESIZINGS, "normalizings": list(image_files.NORMALIZINGS)}
        found = reading.images_in(folder, self._model, options["holdout"], 0, options["size"])
        layout, chosen = found.layout, found.kept[:: max(len(found.kept) // _IMAGES, 1)][:_IMAGES]
        free = not all(
            isinstance(size, int) for size in (matching.input_ports(self._model)[0].shape or [0, None])[1:]
        )
        view |= {
            "side": layout.height,
            "size_is_free": free,
            "layout": f"{layout.width} by {layout.height} pixels" + ", grey" * (layout.channels == 1),
        }
        view["summary"] = _summary(found.labels[found.kept], found.labels[found.held])
        paths = [found.paths[at] for at in chosen]
        image_files.read_images(paths[:1], layout, options["resize"], options["normalize"])
        upright = layout._replace(channels_first=False, shape=layout[:3])
        images = image_files.read_images(paths, upright, options["resize"], "0..1")
        pairs = zip(images, found.labels[chosen], strict=True)
        view["samples"] = [
            {"caption": shown(str(label), 30)} | as_page(depict({"": each})) for each, label in pairs
        ]


def _cell(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float | np.floating) else str(value)


def _summary(target: Any, held_target: Any) -> str:
    text = f"{len(target):,} samples to train on, and {len(held_target):,} held out."
    whole = np.concatenate([target, held_target])
    if whole.dtype.kind == "f":
        return f"{text} The target runs from {whole.min():.4g} to {whole.max():.4g}."
    if whole.ndim > 1:
        return text
    counts = sorted(
        Counter(whole.tolist()).items(),
        key=lambda pair: (len(str(pair[0])) * str(pair[0]).isdecimal(), str(pair[0])),
    )
    listed = ", ".join(f"{shown(str(name), 24)} ({count:,})" for name, count in counts[:12])
    return f"{text} {len(counts):,} classes: {listed}{', …' * (len(counts) > 12)}."
