"""What `config.json` and `generation_config.json` say. The graph's metadata keeps both for later saves."""

import json
from typing import Any, NamedTuple

from onnx import ModelProto

from ortlab.base.errors import ModelError
from ortlab.graph import metadata
from ortlab.inference.decoding import SETTINGS
from ortlab.pretrained.repository import Repository

CONFIG_KEY, GENERATION_KEY = "ortlab.config", "ortlab.generation_config"
PROBLEM_TYPES = {"labels": "multi_label_classification", "numbers": "regression"}  # By kind of target.
# These count positions from after the padding token's id.
_LIKE_ROBERTA = frozenset(
    "camembert data2vec-text esm ibert longformer luke mpnet roberta roberta-prelayernorm xlm-roberta "
    "xlm-roberta-xl xmod".split()
)


class Generation(NamedTuple):
    """`positions` is the longest text that the model was made for."""

    settings: dict[str, Any]
    positions: int | None


def embedded(graph: ModelProto, key: str) -> dict[str, Any]:
    try:
        return dict(json.loads(metadata.read(graph, key) or "{}"))
    except (ValueError, TypeError, RecursionError) as error:
        raise ModelError(f"The model's metadata '{key}' is no JSON object.") from error


def model_config(repository: Repository) -> dict[str, Any]:
    return repository.settings("config.json") or _part(repository.settings("genai_config.json"), "model")


def generation(graph: ModelProto, repository: Repository | None) -> Generation:
    """As in transformers, `config.json` speaks only where there is no `generation_config.json`."""
    config = _flat((model_config(repository) if repository else {}) or embedded(graph, CONFIG_KEY))
    if repository and repository.has("generation_config.json"):
        settings = repository.settings("generation_config.json")
    else:
        settings = embedded(graph, GENERATION_KEY) or {key: config[key] for key in config if key in SETTINGS}
    return Generation(settings, positions(config))


def positions(config: dict[str, Any]) -> int | None:
    """How many tokens the model has positions for."""
    config = _flat(config)
    count = config.get("max_position_embeddings", config.get("n_positions"))
    if not isinstance(count, int) or count < 3:
        return None
    return count - 2 if str(config.get("model_type")) in _LIKE_ROBERTA else count


def class_names(config: dict[str, Any]) -> list[str] | None:
    """None if the config has only transformers' placeholders, which name nothing."""
    table = _part(config, "id2label")
    names = [table.get(str(number)) for number in range(len(table))] or config.get("label_names")
    if not isinstance(names, list) or None in names or names == [f"LABEL_{n}" for n in range(len(names))]:
        return None
    return list(map(str, names))


def _flat(config: dict[str, Any]) -> dict[str, Any]:
    return _part(config, "text_config") | {key: each for key, each in config.items() if each is not None}


def _part(config: dict[str, Any], key: str) -> dict[str, Any]:
    return config[key] if isinstance(config.get(key), dict) else {}
