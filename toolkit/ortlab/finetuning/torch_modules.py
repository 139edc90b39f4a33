"""What a graph's weights were in torch: their modules' names, their layout, and their ties."""

from collections import defaultdict

from ortlab.analysis import naming
from ortlab.base.errors import ModelError
from ortlab.finetuning import adapters
from ortlab.graph import editing, reading, walking
from ortlab.graph.index import Use
from ortlab.graph.signature import Array
from ortlab.model.contents import Contents
from ortlab.model.quantized import QuantizedTensor, quantized_tensors
from ortlab.model.tensor import Tensor

_GENAI = ".MatMul.weight"


def module_of(tensor: Tensor) -> str:
    """onnxruntime-genai's builder names a weight after its node, and shortens `self_attn`."""
    if tensor.name.endswith(_GENAI):
        return tensor.name.removesuffix(_GENAI).replace(".attn.", ".self_attn.")
    return tensor.name.removesuffix(".weight")


def is_conv1d(contents: Contents, tensor: Tensor) -> bool:
    """Whether it is GPT-2's kind of layer, which has its inputs first in torch too.

    That is exported as a Gemm. A Linear's transposed weight goes to a MatMul.
    """
    is_gemm = any(use.node.op == "Gemm" for use in adapters.uses_of(contents, tensor))
    return is_gemm and tensor.initializer.endswith(".weight") and _has_inputs_first(contents, tensor)


def is_transposed(contents: Contents, tensor: Tensor) -> bool:
    """Whether the file stores the transpose of torch's matrix."""
    return _has_inputs_first(contents, tensor) and not is_conv1d(contents, tensor)


def _has_inputs_first(contents: Contents, tensor: Tensor) -> bool:
    multiplied = adapters.is_adaptable(contents, tensor) and not adapters.is_table(contents, tensor)
    return multiplied and not adapters.outputs_first(contents, tensor)


def is_folded(contents: Contents, tensor: Tensor) -> bool:
    """Whether torch's exporter multiplied a BatchNorm into this kernel, as the bias's name tells."""
    uses = [] if isinstance(tensor, QuantizedTensor) else adapters.uses_of(contents, tensor)
    biases = [name for use in uses if use.node.op == "Conv" for name in use.node.inputs[2:]]
    return any(name.startswith("onnx::Conv") or name.endswith(".weight_bias") for name in biases)


def tied_modules(contents: Contents, tensor: Tensor) -> tuple[str, str]:
    """The names of the embedding and of the output layer that share a table."""
    own, uses = module_of(tensor), adapters.uses_of(contents, tensor)

    def named(side: list[Use], otherwise: str) -> str:
        path = naming.module_path(side[0].node.outer)
        return own if f".{path}".endswith(f".{own}") else path or otherwise

    table = named(list(filter(adapters.looks_up, uses)), own)
    output = named(list(filter(adapters.multiplies, uses)), "lm_head" if table == own else own)
    return table, output


def untied(contents: Contents, tensor: Tensor, array: Array | None = None) -> Contents:
    """Gives the embedding and the output layer a matrix each. `array` replaces the table's values."""
    editor, uses = editing.Editor(contents.without_weights), contents.uses
    dtype = dict(reading.float_tensors(contents.without_weights))[tensor.initializer].data_type
    table, output = dict[str, bool](), dict[str, bool]()  # Initializers, and whether each is transposed.
    for name, transposed in {tensor.initializer: False, **tensor.copies}.items():
        if not any(map(adapters.looks_up, uses.of(name))):
            output[name] = transposed
            continue
        table[name] = transposed
        if any(map(adapters.multiplies, uses.of(name))):
            own = editor.declare(f"{name}.output", dtype, tensor.shape[:: -1 if transposed else 1])
            output[own] = transposed
            for node in (node for graph in walking.graphs(editor.graph) for node in graph.node):
                later = (use for made in node.output for use in uses.of(made))
                if name in node.input and node.op_type != "Gather" and not any(map(adapters.looks_up, later)):
                    node.input[:] = [own if each == name else each for each in node.input]
    stored = tensor.in_file_type() if array is None else tensor.rounded(array)
    halves = []
    for module, sources in zip(tied_modules(contents, tensor), (table, output), strict=True):
        first, turned = next(iter(sources.items()))
        copies = {name: transposed != turned for name, transposed in sources.items() if name != first}
        values = (stored.T if turned else stored).copy()
        halves.append(Tensor(f"{module}.weight", first, tensor.kind, tensor.reason, values, copies))
    tensors = [half for each in contents.tensors for half in (halves if each is tensor else [each])]
    separate = Contents(editor.finish(), tensors, contents.unread)
    if adapters.is_tied(separate, halves[0]):
        raise ModelError(
            f"The embedding and the output layer that share '{tensor.name}' cannot be separated."
        )
    return separate


class Names:
    """Finds a weight by its name in torch. That and the file's may differ by a prefix, such as `bert.`."""

    def __init__(self, contents: Contents) -> None:
        tensors = [
            each for each in (*contents.tensors, *quantized_tensors(contents)) if each.kind != "constant"
        ]
        self.exact = {f"{module_of(each)}.weight": each for each in tensors}
        self.exact |= {each.name: each for each in tensors if not each.name.endswith(".weight")}
        for tensor in tensors:
            if adapters.is_tied(contents, tensor):
                for module in tied_modules(contents, tensor):
                    self.exact.setdefault(f"{module}.weight", tensor)
        self._endings = defaultdict[str, set[Tensor]](set)
        for name, tensor in self.exact.items():
            for ending in _endings(name):
                self._endings[ending].add(tensor)

    def find(self, name: str) -> Tensor | None:
        if name in self.exact:
            return self.exact[name]
        near = self._endings.get(name) or {self.exact[end] for end in _endings(name)[:2] if end in self.exact}
        return next(iter(near)) if len(near) == 1 else None


def _endings(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[at:]) for at in range(1, len(parts) - 1)]
