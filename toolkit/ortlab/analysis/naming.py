"""Readable names for tensors whose own were lost in export."""

import re
from collections import Counter
from collections.abc import Iterable

from onnx import NodeProto

from ortlab.analysis.kinds import STATISTICS, slot_name
from ortlab.analysis.uses import Use, Uses

_GENERATED = re.compile(
    r"onnx::.*|\d+|.*_output_\d+|(val|_v|const_fold_opt_?)_\d+|"
    r"(t|permute|transpose|view|unsqueeze|expand|embedding|slice|cat|clone|_to_copy)(_\d+)?"
)


def module_path(node: NodeProto) -> str:
    """The dotted path of the module that a node came from, or nothing where it is not recorded."""
    for entry in node.metadata_props:
        if entry.key == "pkg.torch.onnx.name_scopes" and isinstance(entry.value, str):
            scopes = re.findall(r"'([^']*)'", entry.value)
            return scopes[-2] if len(scopes) > 1 else ""
    parts: list[str] = []
    for part in filter(None, node.name.split("/")[:-1]):
        # The TorchScript exporter repeats a container's name: /layer1/layer1.0/conv1/Conv.
        if parts and part.startswith(parts[-1] + "."):
            parts.pop()
        parts.append(part)
    return ".".join(parts)


def readable_names(learned: Iterable[str], taken: Iterable[str], uses: Uses) -> dict[str, str]:
    """New names for those of `learned` that need one. None of them is in `taken`."""
    used, repeats, names = set(taken), Counter[str](), {}
    numbers: dict[str, dict[tuple[str, ...], int]] = {}
    for name in learned:
        found = uses.of(name)
        if not _GENERATED.fullmatch(name) or not found:
            continue
        use = next((use for use in found if slot_name(use)), found[0])
        path = _bias_path(use, uses) or module_path(use.node.outer)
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


def _role(use: Use) -> str:
    if use.node.op == "BatchNormalization" and use.slot in STATISTICS:
        return STATISTICS[use.slot]
    return slot_name(use) or ("bias" if use.node.op in ("Add", "Sub") else "weight")


def _bias_path(use: Use, uses: Uses) -> str:
    """A Linear's bias usually keeps its name when the transposed weight loses its own."""
    if use.node.op != "MatMul" or not use.node.outputs:
        return ""
    for reader in uses.direct.get(use.node.outputs[0], ()):
        if reader.node.op == "Add" and (other := uses.other_operand(reader)).endswith(".bias"):
            # Exporters merge equal tensors, so a bias that has other readers may be another layer's.
            return other.removesuffix(".bias") if len(uses.direct[other]) == 1 else ""
    return ""
