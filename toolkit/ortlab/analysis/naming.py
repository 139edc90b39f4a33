"""Readable names for tensors whose own were lost in export."""

import functools
import re
from collections import Counter
from collections.abc import Iterable

from onnx import NodeProto

from ortlab.analysis.kinds import STATISTICS, slot_name
from ortlab.analysis.module_paths import PathCorrections, common
from ortlab.graph.index import GraphIndex, Use
from ortlab.graph.walking import MAX_NESTING

_GENERATED = re.compile(
    r"onnx::.*|\d+|.*_output_\d+|(val|_v|const_fold_opt_?)_\d+|"
    r"(t|permute|transpose|view|unsqueeze|expand|embedding|slice|cat|clone|_to_copy)(_\d+)?"
)
_FUSION = re.compile(r"(/\w+Fusion/(_token_\d+)?)+$")


def is_generated(name: str) -> bool:
    return bool(_GENERATED.fullmatch(name))


def is_made_up(name: str, op: str) -> bool:
    """Whether a weight's name tells no module: `conv_3.weight` is ours, and `helper.reshape.8` Paddle's."""
    return name.partition(".")[0].rstrip("0123456789") == f"{op.lower()}_" or name.startswith(
        ("p2o.", "helper.")
    )


def module_path(node: NodeProto) -> str:
    """The dotted path of the module that a node came from, or nothing where it is not recorded."""
    return ".".join(path_of(node) or ())


def path_of(node: NodeProto) -> tuple[str, ...] | None:
    """The parts of `module_path`. None where it is not recorded, and empty for the model's own code."""
    for entry in node.metadata_props:
        if entry.key == "pkg.torch.onnx.name_scopes" and isinstance(entry.value, str):
            scopes = re.findall(r"'([^']*)'", entry.value)
            return slashed_path(f"{scopes[-2]}/") if len(scopes) > 1 else ()
    # The runtime's optimizer appends its own step to a name, or leaves a path only in the output's name.
    name = _FUSION.sub("", node.name)
    if node.domain == "com.microsoft" and "/" not in name and node.output and node.output[0].startswith("/"):
        name = node.output[0]
    if ";" in name and not name.startswith("/"):
        # TensorFlow Lite lists all that it fused. Of those, the bias is what surely belongs to the layer.
        fused = name.split(";")
        biases = (each for each in fused if each.endswith("/BiasAdd"))
        name = next(biases, fused[0]) if node.op_type in ("Conv", "Gemm", "MatMul") else fused[0]
    return slashed_path(name) if "/" in name else None


def slashed_path(name: str) -> tuple[str, ...]:
    """The modules in a name such as `/layer1/layer1.0/conv1/Conv`."""
    return _parts(name.rpartition("/")[0])


@functools.lru_cache(maxsize=1024)
def _parts(folder: str) -> tuple[str, ...]:
    steps: list[str] = []
    for step in filter(None, folder.split("/")):
        # The TorchScript exporter repeats a container's name.
        if steps and step.startswith(steps[-1] + "."):
            steps.pop()
        steps.append(step)
    # Keras calls a layer `tf.math.add` after its function.
    parts = (part for step in steps for part in ([step] if step.startswith("tf.") else step.split(".")))
    return tuple(filter(None, parts))[:MAX_NESTING]


def readable_names(learned: Iterable[str], taken: Iterable[str], uses: GraphIndex) -> dict[str, str]:
    """New names for those of `learned` that need one. None of them is in `taken`."""
    used, repeats, names = set(taken), Counter[str](), {}
    numbers: dict[str, dict[tuple[str, ...], int]] = {}
    readers = {name: uses.of(name) for name in learned}
    corrections = PathCorrections(
        (path_of(use.node.outer) or (), name)
        for name, found in readers.items()
        for use in found[:1]
        if not is_generated(name)
    )
    for name, found in readers.items():
        if not is_generated(name) or not found:
            continue
        use = next((use for use in found if slot_name(use)), found[0])
        path = _bias_path(use, uses) or _owner([use] if slot_name(use) else found, corrections)
        if not path:
            seen = numbers.setdefault(use.node.op, {})
            path = f"{use.node.op.lower()}_{seen.setdefault(tuple(use.node.outputs), len(seen))}"
        wanted = candidate = f"{path}.{_role(use)}"
        while candidate in used:
            repeats[wanted] += 1
            candidate = f"{wanted}_{repeats[wanted]}"
        used.add(candidate)
        names[name] = candidate
    return names


def _owner(found: list[Use], corrections: PathCorrections) -> str:
    """The innermost module that holds all these uses; or if that is the model itself, the first use's."""
    spelled = [path_of(use.node.outer) or () for use in found]
    paths = [corrections.true_path(path) or path for path in spelled]
    return ".".join(functools.reduce(common, paths) or paths[0])


def _role(use: Use) -> str:
    if use.node.op == "BatchNormalization" and use.slot in STATISTICS:
        return STATISTICS[use.slot]
    return slot_name(use) or ("bias" if use.node.op in ("Add", "Sub") else "weight")


def _bias_path(use: Use, uses: GraphIndex) -> str:
    """A Linear's bias usually keeps its name when the transposed weight loses its own."""
    if use.node.op != "MatMul" or not use.node.outputs:
        return ""
    for reader in uses.direct.get(use.node.outputs[0], ()):
        if reader.node.op == "Add" and (other := uses.other_operand(reader)).endswith(".bias"):
            # Exporters merge equal tensors, so a bias that has other readers may be another layer's.
            return other.removesuffix(".bias") if len(uses.direct[other]) == 1 else ""
    return ""
