"""`ortlab.from_table`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from ortlab.api.model import Model
from ortlab.base.errors import UsageError, whole_number
from ortlab.base.resource_errors import guarded
from ortlab.base.typing import ArrayLike
from ortlab.data.table.network import network_for
from ortlab.graph import reading
from ortlab.model.contents import Contents

if TYPE_CHECKING:
    from pandas import DataFrame


@guarded
def from_table(
    train: tuple[DataFrame, ArrayLike | DataFrame],
    hidden: Sequence[int] = (128, 128),
    seed: int = 0,
    *,
    kinds: Mapping[str, str] | None = None,
) -> Model:
    """Make a new network that takes a table's raw columns: numbers in any units, categories, dates and gaps.

    The graph itself fills, scales and encodes them, by what these training rows hold. Ids and free text are
    left out. `model.preprocessor` shows what was decided for each column.

    Args:
        train: The training part from `read_data`, or a pair `(frame, target)`.
        hidden: The number of neurons in each hidden layer. With none, the model is linear.
        seed: The same seed gives the same weights.
        kinds: Corrects a decision, by column name: "number", "category", "yes/no", "date", "day-first date",
            "month-first date" or "unused". The target is a "number" or a "category".

    Returns:
        A `Model` with an input `[N, 1]` for each column that it uses, float32 or string. A missing value is
        NaN or "". Its output is `logits`, a score for each class, or `prediction`, in the target's units.

    Example:
        >>> import pandas as pd
        >>> flats = pd.DataFrame({"area": [30, 45, None, 80], "town": ["Oslo", "Lima", "Oslo", "Lima"]})
        >>> rent = [900.0, 400.0, 1500.0, 700.0]
        >>> model = ortlab.from_table((flats, rent))
        >>> model.inputs, model.outputs
        ({'area': ('batch', 1), 'town': ('batch', 1)}, {'prediction': ('batch', 1)})
        >>> history = ortlab.Session(model).fit((flats, rent), epochs=5)
    """
    if not isinstance(hidden, Sequence) or isinstance(hidden, str) or len(hidden) > 100:
        raise UsageError(f"hidden is a list of widths such as [128, 128], not {hidden!r:.60}.")
    if not isinstance(kinds, Mapping | None):
        raise UsageError(f"kinds is a dict such as {{'zip': 'category'}}, not {kinds!r:.60}.")
    widths = [whole_number("A width", width, most=8192) for width in hidden]
    proto = network_for(train, widths, whole_number("seed", seed, least=0), kinds or {})
    return Model(Contents.of(reading.read(proto)))
