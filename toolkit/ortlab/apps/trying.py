"""One sample through the model, before training and now."""

import io
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from ortlab.api.generator import Generator
from ortlab.api.predictor import Predictor
from ortlab.api.session import Session
from ortlab.apps import fitting
from ortlab.apps.data_preview import as_address, as_page, cell_text, thumbnail
from ortlab.apps.project import Project
from ortlab.apps.run_store import untrained
from ortlab.apps.snippets import usual_value
from ortlab.base.errors import DataError, UsageError
from ortlab.base.tables import shown
from ortlab.data import frames
from ortlab.data.image.photos import Photos
from ortlab.data.table import TablePreparation
from ortlab.inspection.samples import depict

MOST_CHARACTERS = 5000
_TOP, _NEW_TOKENS, _MOST_FIELDS, _MOST_WORDS = 5, 40, 100, 60


class Trial:
    """`kind` is what the user gives: "text", "prompt", "picture" or "row". For "arrays", nothing."""

    def __init__(self, project: Project) -> None:
        self._project, self._session = project, project.session
        self.sample: Any = None
        self.shown: dict[str, Any] = {}  # The sample for the page, with its `truth` if it is from the data.
        self._turns = itertools.count()
        self._runners: dict[str, tuple[object, Session, Any]] = {}

    @property
    def kind(self) -> str:
        preparation = self._session.model.core.preprocessor.preparation
        if preparation is None or preparation.kind == "table":
            return "row" if self.fields() else "arrays"
        return "picture" if preparation.kind == "image" else "prompt" if preparation.causal else "text"  # type: ignore[attr-defined]

    def fields(self) -> list[dict[str, Any]]:
        """A row's columns, each with its categories, and a usual value."""
        record = self._session.model.core.preprocessor
        if isinstance(record.preparation, TablePreparation):
            return [
                {
                    "name": each.name,
                    "options": getattr(each, "categories", []),
                    "usual": str(usual_value(each)),
                }
                for each in record.preparation.columns
            ]
        names = [name for port in self._session.model.inputs for name in record.columns.get(port, ())]
        if len(names) > _MOST_FIELDS or record.preparation is not None:
            return []
        return [{"name": name, "options": record.categories.get(name, []), "usual": ""} for name in names]

    def take_text(self, text: str) -> None:
        if len(text) > MOST_CHARACTERS:
            raise UsageError(f"Try takes up to {MOST_CHARACTERS:,} characters.")
        self.sample, self.shown = text if text.strip() else None, {}

    def take_row(self, row: Mapping[str, str]) -> None:
        self.sample, self.shown = {each["name"]: str(row.get(each["name"], "")) for each in self.fields()}, {}

    def take_picture(self, content: bytes) -> None:
        from PIL import Image

        try:
            (image := Image.open(io.BytesIO(content))).load()
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise DataError("That file is no picture that can be read. Try a JPEG or a PNG.") from error
        self.sample, self.shown = image, {"image": as_address(thumbnail(image, 160))}

    def take_from_data(self) -> None:
        """Another held-out sample, or else a training sample."""
        arguments = self._project.arguments
        data = arguments["validation"] or arguments["data"] if self.has_samples else None
        if data is None:
            raise UsageError("This data comes in batches, so no sample can be picked from it.")
        inputs, kind = data[0], self.kind
        count = len(next(iter(inputs.values())) if isinstance(inputs, Mapping) else inputs)
        at = int(np.random.default_rng(next(self._turns)).integers(count))
        target = fitting.targets_of(data)
        truth = {"truth": self._name_of(target[at])} if target is not None and target.ndim == 1 else {}
        page: dict[str, Any]
        if isinstance(inputs, Photos):
            sample, page = inputs.items[at], {"image": as_address(thumbnail(inputs.items[at], 160))}
        elif frames.is_frame(inputs):
            sample = {str(name): cell_text(cell) for name, cell in frames.as_pandas(inputs).iloc[at].items()}
            page = {"row": sample}
        elif kind in ("text", "prompt") and not isinstance(inputs, Mapping):
            sample = np.asarray(inputs, object)[at]
            sample, page = sample if isinstance(sample, str) else tuple(sample), {"text": str(sample)}
        else:
            arrays = (
                inputs if isinstance(inputs, Mapping) else {next(iter(self._session.model.inputs)): inputs}
            )
            sample = {name: np.asarray(each[at : at + 1]) for name, each in arrays.items()}
            names = [each["name"] for each in self.fields()]
            page = as_page(depict({name: each[0] for name, each in sample.items()}, names or None))
            if kind == "row" and len(names) == (values := np.concatenate([*sample.values()], None)).size:
                page = {"row": dict(zip(names, map(self._cell_of, names, values), strict=True))}
        self.sample, self.shown = sample, page | truth

    @property
    def has_samples(self) -> bool:
        arguments = self._project.arguments
        data = arguments["data"] if arguments["validation"] is None else arguments["validation"]
        return isinstance(data, tuple) and not isinstance(data[0], tuple)

    def answers(self) -> list[dict[str, Any]]:
        """That of the first weights, once the model has left them, and that of the present ones."""
        sample, steps = self.sample, self._project.steps
        now = {"title": f"After {steps:,} steps" if steps else "Now"} | self._answer("now", sample)
        if not (steps or self._project.origin):
            return [now]
        return [{"title": "Before training"} | self._answer("before", sample), now]

    def explanation(self) -> Any:
        return None if self.kind == "prompt" else self._session.explain(self._one(self.sample))

    def rest(self) -> None:
        """Frees the copy of the model, and the graphs."""
        self._runners = {}

    def _one(self, sample: Any) -> Any:
        """A row that is typed goes as a table does, unless the model has a record of its own for text."""
        typed = isinstance(sample, dict) and all(isinstance(cell, str) for cell in sample.values())
        record = self._session.model.core.preprocessor
        if not typed or record.preparation is not None:
            return sample
        import pandas

        return pandas.DataFrame(
            [
                {
                    name: cell if name in record.categories else _number(name, cell)
                    for name, cell in sample.items()
                }
            ]
        )

    def _answer(self, side: str, sample: Any) -> dict[str, Any]:
        live, kind = self._session, self.kind
        key = live.model.core.contents, live.model.classes, id(live.history) if side == "before" else None
        if side not in self._runners or self._runners[side][0] != key:
            session = live if side == "now" else untrained(live)
            self._runners[side] = key, session, (Generator if kind == "prompt" else Predictor)(session.model)
        _, session, runner = self._runners[side]
        if kind == "prompt":
            return {"text": runner.generate(sample, max_new_tokens=_NEW_TOKENS)}
        batch = self._one(sample) if isinstance(sample, dict) else [sample]
        if fitting.predicts_classes(session):
            entries = runner.classify(batch, top=_TOP)[0]
            if entries and "word" in entries[0]:
                words = runner.classify(batch, top=1)[0][:_MOST_WORDS]
                return {
                    "classes": [
                        [shown(f"{each['word']}: {each['label']}", 60), each["score"]] for each in words
                    ]
                }
            return {"classes": [[shown(each["label"], 60), each["score"]] for each in entries]}
        result = session.predict(batch)
        values = np.ravel(next(iter(result.values())) if isinstance(result, Mapping) else result)
        return {
            "value": ", ".join(_value_text(each) for each in values[:8].tolist())
            + (", …" if values.size > 8 else "")
        }

    def _name_of(self, label: Any) -> str:
        classes = self._session.model.classes
        is_index = isinstance(label, np.integer) and classes and 0 <= label < len(classes)
        return shown(str(classes[label]) if is_index else cell_text(label), 60)  # type: ignore[index]

    def _cell_of(self, name: str, value: Any) -> str:
        categories = self._session.model.core.preprocessor.categories.get(name)
        is_code = categories and not isinstance(value, str) and 0 <= value < len(categories)
        return categories[int(value)] if categories and is_code else cell_text(value)


def _value_text(value: float) -> str:
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e12 else f"{value:,.5g}"


def _number(name: str, cell: str) -> float:
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        raise DataError(f"'{name}' needs a number, not {cell[:40]!r}.") from None
