"""Writes a model as a folder in the layout of the Hugging Face Hub."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from onnx import ModelProto

from ortlab.analysis import batch
from ortlab.base import files
from ortlab.base.tables import shown
from ortlab.data import image
from ortlab.data.preprocessor import Preprocessor
from ortlab.data.text import TextPreparation
from ortlab.finetuning import surgery
from ortlab.graph import reading, writing
from ortlab.graph.signature import Array, Port, inputs_of, shape_text
from ortlab.model import runnable
from ortlab.model.contents import Contents
from ortlab.model.state import ModelState
from ortlab.pretrained import configs, tokenizer_files

# For each of the Hub's tasks, how the names of transformers' architectures end.
_ENDINGS = {
    "feature-extraction": "Model",
    "image-classification": "ForImageClassification",
    "image-segmentation": "ForSemanticSegmentation",
    "text-classification": "ForSequenceClassification",
    "token-classification": "ForTokenClassification",
}
_EXAMPLES = {"text": '["A text"]', "image": '["photo.jpg"]'}
_SEAL = "<!-- Written by ortlab, which replaces this card unless you edit it: {} -->\n"
_MOST_LISTED = 30


def save(model: ModelState, folder: files.PathLike) -> None:
    target = files.as_path(folder)
    with model.lock:
        skeleton, tensors = surgery.for_saving(model)
        skeleton = with_free_batch(model, skeleton, tensors)
        texts = _settings_files(skeleton, model.preprocessor)
        files.make_folder(target / "onnx")
        writing.write(skeleton, tensors, target / "onnx" / "model.onnx")
    if not _is_replaceable(target / "README.md"):
        del texts["README.md"]
    for name, text in texts.items():
        with files.replacing(target / name) as file:
            file.write(text.encode(errors="replace"))


def with_free_batch(model: ModelState, skeleton: ModelProto, tensors: dict[str, Array]) -> ModelProto:
    """`skeleton`, which is the model's graph for saving, for any number of samples if that is proved."""
    if model.runnable().only_batch or not batch.fixed_batch(skeleton, model.runnable().input_axes):
        return skeleton
    freed = runnable.make_runnable(Contents.of_top_graph(reading.Opened(skeleton, {**tensors}, {})))
    if freed.only_batch:
        return skeleton
    graph = freed.skeleton.graph
    for output in graph.output:
        dims, axis = output.type.tensor_type.shape.dim, freed.output_axes[output.name]
        if axis is not None and axis < len(dims):
            dims[axis].dim_param = "batch"
    del graph.value_info[:]
    return freed.skeleton


def _settings_files(skeleton: ModelProto, record: Preprocessor) -> dict[str, str]:
    config, task = configs.embedded(skeleton, configs.CONFIG_KEY), _task(skeleton, record)
    if task in _ENDINGS and (old := config.get("architectures")):
        config["architectures"] = [re.sub(r"(For[A-Z]\w+|LMHeadModel|Model)$", _ENDINGS[task], str(old[0]))]
    if names := next(iter(record.classes.values()), None) or _placeholders(skeleton, task):
        config["id2label"] = dict(enumerate(names))
        config["label2id"] = {name: number for number, name in enumerate(names)}
    config.pop("num_labels", None)
    config.pop("problem_type", None)
    if record.target is not None and record.target.kind in configs.PROBLEM_TYPES:
        config["problem_type"] = configs.PROBLEM_TYPES[record.target.kind]
    # In a browser, transformers.js would otherwise look for model_quantized.onnx.
    config["transformers.js_config"] = {"dtype": "fp32"}
    settings: dict[str, Any] = {"config.json": config}
    texts = {"README.md": _card(skeleton, record, task)}
    preparation = record.preparation
    if isinstance(preparation, TextPreparation):
        texts |= tokenizer_files.written(preparation)
    elif isinstance(preparation, image.ImagePreparation):
        settings["preprocessor_config.json"] = image.published(preparation)
    if task in (None, "text-generation") and (
        generation := configs.embedded(skeleton, configs.GENERATION_KEY)
    ):
        settings["generation_config.json"] = generation
    return texts | {name: json.dumps(content, indent=2) + "\n" for name, content in settings.items()}


def _task(skeleton: ModelProto, record: Preprocessor) -> str | None:
    preparation, output = record.preparation, Port.of(skeleton.graph.output[0])
    if output.name in ("last_hidden_state", "sentence_embedding"):
        return "feature-extraction"
    if isinstance(preparation, TextPreparation) and (preparation.causal or preparation.tags):
        return "text-generation" if preparation.causal else "token-classification"
    if preparation is None or len(skeleton.graph.output) > 1:
        return None
    tasks = {("text", 2): "text-classification", ("image", 2): "image-classification"}
    return (tasks | {("image", 4): "image-segmentation"}).get((preparation.kind, len(output.shape or ())))


def _placeholders(skeleton: ModelProto, task: str | None) -> list[str]:
    """Readers count the classes by their names."""
    count = (Port.of(skeleton.graph.output[0]).shape or (None,))[-1]
    if task is None or not task.endswith("classification") or not isinstance(count, int):
        return []
    return [f"LABEL_{number}" for number in range(count)]


def _card(skeleton: ModelProto, record: Preprocessor, task: str | None) -> str:
    example = _EXAMPLES.get(record.preparation.kind if record.preparation else "", "inputs")
    if task == "text-generation":
        call = 'ortlab.Generator(folder).generate("A text", max_new_tokens=20)'
    else:
        classifies = record.classes and task != "image-segmentation"
        call = f"ortlab.Predictor(folder){'.classify' if classifies else ''}({example})"
    ports = {"input": inputs_of(skeleton.graph), "output": skeleton.graph.output}
    rows = [
        f"{role} {port.name}: {shape_text(port.shape)}"
        for role, entries in ports.items()
        for port in map(Port.of, entries[:_MOST_LISTED])
    ]
    if record:
        rows += ["", *repr(record).splitlines()[:_MOST_LISTED]]
    lines = [
        "---",
        "library_name: ortlab",
        *([f"pipeline_tag: {task}"] if task else []),
        "tags:\n- onnx\n---\n",
        "# An ONNX model\n",
        "`onnx/model.onnx` holds the graph and its weights, and says how its inputs are prepared.\n",
        f"```python\nimport ortlab\n\n{call}\n```\n",
        # Names come from data and from files. In an indented block, none of them can be markup.
        *(f"    {shown(row)}".rstrip() for row in rows),
        "\nBefore you share it, add what it learned from, how well it does, and its base model's licence.\n",
    ]
    return _sealed("\n".join(lines) + "\n")


def _sealed(text: str) -> str:
    return text + _SEAL.format(hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12])


def _is_replaceable(card: Path) -> bool:
    if not card.exists():
        return True
    with files.reading(card) as file:
        text = file.read().decode(errors="replace")
    return text == _sealed(text.rpartition("<!--")[0])
