"""`ortlab.export_generator`."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING

from ortlab.base import files
from ortlab.base.errors import ModelError, UsageError
from ortlab.base.files import PathLike
from ortlab.pretrained import language_models

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def export_generator(model: PreTrainedModel, folder: PathLike) -> None:
    """Export a `transformers` language model with its attention cache, as the folder that `Generator` reads.

    The files have Optimum's names, and `ortlab.load` opens them for training. Weights keep the module's
    names. A Linear's is stored transposed, where quantizers look for it.

    Args:
        model: A causal or sequence-to-sequence model that reads text. It is left as it is.
        folder: Gets the graphs, `config.json` and `generation_config.json`. It is made if need be.

    Example:
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> tiny = GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
        >>> ortlab.export_generator(GPT2LMHeadModel(tiny), "lm")
        >>> ortlab.Generator("lm").generate([[1, 2]], min_new_tokens=3, max_new_tokens=3).shape
        (1, 5)
    """
    if not getattr(model, "can_generate", bool)():
        raise UsageError(f"Expected a transformers model that can generate, not {type(model).__name__}.")
    name, target = type(model).__name__, files.as_path(folder)
    if model.main_input_name != "input_ids":
        raise ModelError(
            f"export_generator exports models that read text, and {name} reads '{model.main_input_name}'. "
            "For its parts, use ortlab.from_torch."
        )
    language_models.write_graphs(copy.deepcopy(model), target)
    for name, config in (("config", model.config), ("generation_config", model.generation_config)):
        with files.replacing(target / f"{name}.json") as file:
            file.write(config.to_json_string().encode())
