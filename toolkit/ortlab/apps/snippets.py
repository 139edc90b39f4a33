"""The few lines of Python and of JavaScript that run a saved model."""

import json
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from ortlab.api.model import Model
from ortlab.data.table import TablePreparation
from ortlab.graph.signature import Port, inputs_of

_EXAMPLES = {"text": "A sentence", "image": "photo.jpg"}


def snippets(model: Model, file: str | None, folder: str | None) -> dict[str, str]:
    """By language. `file` is the name of an ONNX file, and `folder` that of `save_pretrained`'s."""
    record, source = model.core.preprocessor, file or folder
    preparation, graph = record.preparation, file or f"{folder}/onnx/model.onnx"
    kind = preparation.kind if preparation else None
    causal = getattr(preparation, "causal", False)
    if source is None:
        return {}
    if kind not in _EXAMPLES:
        feeds = _feeds(model)
        return {"Python": _plain_python(graph, feeds), "JavaScript": _plain_javascript(graph, feeds)}
    example = _EXAMPLES[kind]
    if causal:
        call = f"ortlab.Generator({source!r}).generate({example!r}, max_new_tokens=40)"
    elif model.classes:
        call = f"ortlab.Predictor({source!r}).classify([{example!r}], top=3)"
    else:
        call = f"ortlab.Predictor({source!r})([{example!r}])"
    task = "text-generation" if causal else f"{kind}-classification"
    script = [
        'import { env, pipeline } from "@huggingface/transformers";',
        "",
        'Object.assign(env, { allowLocalModels: true, localModelPath: "./" });',
        f'const run = await pipeline("{task}", {json.dumps(folder)}, {{ dtype: "fp32" }});',
        f"console.log(await run({json.dumps(example)}));",
    ]
    advice = ['// Tick "Hub folder" too: transformers.js reads from it how inputs are prepared.']
    return {
        "Python": f"import ortlab\n\nprint({call})",
        "JavaScript": "\n".join(script if folder else advice),
    }


def _feeds(model: Model) -> list[tuple[str, str, list[int], Any]]:
    """Each input's name, type and shape for one sample, and a value if it is a table's column."""
    preparation, values = model.core.preprocessor.preparation, {}
    if isinstance(preparation, TablePreparation):
        values = {each.input: usual_value(each) for each in preparation.columns}
    return [
        (
            port.name,
            "string"
            if port.dtype == TensorProto.STRING
            else np.dtype(helper.tensor_dtype_to_np_dtype(port.dtype)).name,
            [size if isinstance(size, int) else 1 for size in port.shape or ()],
            values.get(port.name),
        )
        for port in map(Port.of, inputs_of(model.core.contents.without_weights.graph))
    ]


def usual_value(column: Any) -> Any:
    """The median of a table's column, or its first category."""
    value = column.median if hasattr(column, "median") else next(iter(column.categories), "")
    return float(f"{value:.6g}") if isinstance(value, float) else value


def _plain_python(file: str, feeds: list[tuple[str, str, list[int], Any]]) -> str:
    lines = [
        "import numpy as np",
        "import onnxruntime",
        "",
        f"session = onnxruntime.InferenceSession({file!r})",
        "inputs = {",
    ]
    for name, kind, shape, value in feeds:
        dtype, filler = ("object", "") if kind == "string" else (f"np.{kind}", 0)
        made = (
            f"np.full({shape}, {filler!r}, {dtype})" if value is None else f"np.array([[{value!r}]], {dtype})"
        )
        lines.append(f"    {name!r}: {made},")
    return "\n".join([*lines, "}", "print(session.run(None, inputs))"])


def _plain_javascript(file: str, feeds: list[tuple[str, str, list[int], Any]]) -> str:
    lines = [
        'import * as ort from "onnxruntime-web";',
        "",
        f"const session = await ort.InferenceSession.create({json.dumps(file)});",
        "const outputs = await session.run({",
    ]
    for name, kind, shape, value in feeds:
        filler = json.dumps("" if kind == "string" else 0)
        cells = f"Array({int(np.prod(shape))}).fill({filler})" if value is None else json.dumps([value])
        lines.append(f'  {json.dumps(name)}: new ort.Tensor("{kind}", {cells}, {shape}),')
    return "\n".join([*lines, "});", "console.log(outputs);"])
