"""Reads a table or a file of texts for a model that has a tokenizer."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ortlab.base.arrays import Array
from ortlab.data.splitting import Split, split_rows
from ortlab.data.table import Table, targets
from ortlab.data.text import TextPreparation
from ortlab.data.text.columns import read_texts, text_columns
from ortlab.model.state import ModelState
from ortlab.reading import tables

Parts = tuple[Split, Split | None]


def read_passages(preparation: TextPreparation, path: Path, holdout: float) -> Parts:
    """The last passages are held out, since neighbours share their subject."""
    passages = preparation.samples(path)
    kept = len(split_rows(np.zeros(len(passages)), holdout, 0)[0])
    return Split((passages[:kept], None)), Split((passages[kept:], None)) if passages[kept:] else None


def read_table(
    model: ModelState,
    preparation: TextPreparation,
    table: Table,
    target: Any,
    text: Any,
    holdout: float,
    seed: int,
    scale: bool | None,
) -> Parts:
    """A language model's texts are their own target, and an embedder's pairs each other's."""
    is_paired = "sentence_embedding" in model.outputs and isinstance(text, list | tuple) and len(text) == 2
    if target is None and (preparation.causal or is_paired):
        names = text_columns(table, (), text)
        first, *second = (read_texts(table, [name]) for name in names)
        return _parts(first, second[0] if second else None, names, holdout, seed)
    if target is None and text is not None:
        others = {
            name: each for name, each in table.columns.items() if name not in text_columns(table, (), text)
        }
        target = targets.target_columns(
            Table(table.source, others or table.columns, named=table.named),
            None,
            tables.interface_of(model),
        )
    if preparation.tags:
        (name, *_) = targets.target_columns(table, target, tables.interface_of(model))
        names = text_columns(table, [name], text)
        tags = (cell.split() if isinstance(cell, str) else list(cell) for cell in table.columns[name])
        return _parts(read_texts(table, names), np.fromiter(tags, object, table.rows), names, holdout, seed)

    def reader(table: Table, allowed: list[str], kept: Array) -> tuple[list[str], Callable[[Array], Any]]:
        others = [name for name in table.columns if name not in allowed]
        names = text_columns(table, others, text, preparation.columns)
        model.preprocessor.preparation = preparation.with_columns(names)
        texts = read_texts(table, names)
        return names, lambda rows: texts[rows].tolist()

    return tables.read_for(model, table, target, None, holdout, seed, scale, reader)


def _parts(inputs: Array, target: Array | None, names: list[str], holdout: float, seed: int) -> Parts:
    def split(rows: Array) -> Split:
        made = Split((inputs[rows].tolist(), None if target is None else target[rows].tolist()))
        made.columns = names
        return made

    kept, held = split_rows(inputs, holdout, seed, by_class=False)
    return split(kept), split(held) if len(held) else None
