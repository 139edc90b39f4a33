"""The data of a Workbench, and whether samples that it holds out were trained on."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ortlab.data.image.photos import Photos


@dataclass(eq=False)
class DataSplit:
    """Data to train on, and data that is held out.

    Data that was chosen by click has a `title`, and the `line` of code that reads it if a file holds it.
    `source` then tells what it was read from, and `parting` has the options that decide who is held out.
    """

    data: Any
    validation: Any = None
    title: str = ""
    line: str | None = None
    source: object = None
    parting: object = None

    def is_same(self, other: "DataSplit") -> bool:
        """Whether both hold out the same samples, so that their scores can be compared."""
        if self.source is not None and self.source == other.source:
            return self.parting == other.parting
        return same_objects(self.validation, other.validation) or (
            bool(self.held_rows) and self.held_rows == other.held_rows
        )

    def was_trained_on(self, earlier: Iterable["DataSplit"]) -> bool:
        """Whether training on the `earlier` splits has seen samples that this one holds out."""
        if self.validation is None:
            return False
        for other in earlier:
            if same_objects(other.data, self.data):
                continue
            if self.source is not None and self.source == other.source:
                if self.parting != other.parting:
                    return True
            # A row that the data holds twice, once in each part, is no fault of the earlier training.
            elif (
                same_objects(other.data, self.validation)
                or (self.held_rows & other.trained_rows) - self.trained_rows
            ):
                return True
        return False

    @functools.cached_property
    def trained_rows(self) -> frozenset[int]:
        return _fingerprints(self.data)

    @functools.cached_property
    def held_rows(self) -> frozenset[int]:
        return _fingerprints(self.validation)


def same_objects(a: Any, b: Any) -> bool:
    """A cell may pass the same arrays in a new tuple."""
    if isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
        return all(map(same_objects, a, b))
    if isinstance(a, dict) and isinstance(b, dict) and a.keys() == b.keys():
        return all(same_objects(a[key], b[key]) for key in a)
    return a is b


def _fingerprints(data: Any) -> frozenset[int]:
    """A hash of each sample's inputs. There are none for a loader, whose samples cost a pass."""
    inputs = data[0] if isinstance(data, tuple) and data else data if isinstance(data, Mapping) else ()
    parts = (
        inputs.values() if isinstance(inputs, Mapping) else inputs if isinstance(inputs, tuple) else [inputs]
    )
    columns = []
    for part in parts:
        if isinstance(part, Photos):
            columns.append([hash(each) if isinstance(each, str) else id(each) for each in part.items])
        elif hasattr(part, "__array__") and np.ndim(part):
            array = np.asarray(part)
            as_text = array.dtype == object
            columns.append(
                [
                    hash(str(row.tolist() if array.ndim > 1 else row) if as_text else row.tobytes())
                    for row in array
                ]
            )
        elif isinstance(part, list):
            columns.append([hash(str(each)) for each in part])
    return frozenset(map(hash, zip(*columns, strict=False)))
