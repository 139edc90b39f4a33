"""The graph of a training step, in the scopes of the user's own graph."""

from ortlab.analysis.items import Item, Tree
from ortlab.analysis.outline import Outline
from ortlab.autodiff import emitting
from ortlab.autodiff.values import Origin, Value
from ortlab.errors import ModelError
from ortlab.model.model import Model
from ortlab.model.pull_back import pull_back
from ortlab.model.tensor import Tensor
from ortlab.model.traced import Traced
from ortlab.runtime import api
from ortlab.step.compiling import StepGraph, StepSpec
from ortlab.training.session import Session

PHASES = ("forward", "loss", "backward")


def _with_loss(model: Model, session: Session | None) -> tuple[Traced, Value, dict[Tensor, Value]]:
    if session is not None:
        graph = StepGraph(model, StepSpec.of(model, *session.core.engine.usual_loss(), tuned=True))
        return graph, graph.loss, graph.gradients
    traced = Traced(
        model.core.contents.without_weights, model.core.contents, model.core.trainable, api.cpu_target()
    )
    g = traced.g
    g.phase, g.origin = "loss", Origin("loss", "loss")
    outputs = [traced.scores(name) for name in traced.outputs]
    floats = [each for each in outputs if each.active] or [each for each in outputs if each.dtype == 1]
    if not floats:
        raise ModelError("The model has no float output for a loss to work on.")
    loss = (
        g.Sum(*(g.ReduceMean(each * each, keepdims=0) for each in floats))
        if floats[1:]
        else g.ReduceMean(floats[0] * floats[0], keepdims=0)
    )
    gradients = pull_back(traced, [(loss, g.tensor(1.0))], strict=False)
    return (
        traced,
        loss,
        {tensor: gradients[value] for tensor, value in traced.weights.items() if value in gradients},
    )


def training_outline(
    model: Model, session: Session | None, shape_nodes: bool
) -> tuple[Outline, dict[str, Value]]:
    """With each link's value by name. Without a session, the outputs' mean square stands in for a loss."""
    traced, loss, gradients = _with_loss(model, session)
    own, root = model.core.graph_info().outline, Item("", role="scope")
    tops = {phase: Item(phase, phase, "phase", named=True, phase=phase) for phase in PHASES}
    trees = {phase: Tree(top) for phase, top in tops.items()}
    values = {value.name: value for value in (*traced.inputs.values(), *getattr(traced, "targets", ()))}
    ports = [Item(name, name, "input", outputs=[name], nodes=0) for name in values]
    makers, paths = {port.name: port for port in ports}, dict[Item, list[str]]()
    behind = {value.name: [t.name] for t, value in traced.weights.items() if t.kind != "buffer"}
    counts: dict[tuple[str, str, str], int] = {}
    for node in emitting.needed(traced.g.nodes, [loss, *gradients.values()]):
        reads = (
            []
            if node.op in ("Shape", "Size") and not shape_nodes
            else [value.name for value in node.operands]
        )
        made = [value.name for value in node.outputs]
        weights = list(dict.fromkeys(name for read in reads for name in behind.get(read, ())))
        if node.op == "Identity" and reads[0] in makers:
            makers[made[0]], values[made[0]] = makers[reads[0]], node.outputs[0]
        elif shape_nodes or any(name in makers for name in reads):
            op, key = node.op.rpartition("::")[2], (node.phase, node.origin.name, node.op)
            counts[key] = counts.get(key, 0) + 1
            item = Item(
                op,
                f"{node.phase} of {node.origin.name}: {op} {counts[key]}",
                op=op,
                phase=node.phase,
                outputs=made,
            )
            item.weights = weights if node.phase == "forward" else []
            for name in dict.fromkeys(name for name in reads if name in makers):
                item.read(makers[name], name)
            if (source := own.by_name.get(node.origin.name)) and node.phase != "loss":
                paths[item] = [each.title for each in (*reversed(list(source.ancestors())), source)]
                paths[item][-1] = source.title if source.named else source.name.rpartition("/")[2]
            elif node.origin.op == "loss":
                paths[item] = ["loss"] * (node.phase == "backward")
            else:  # The gradient of work on weights alone.
                paths[item] = next((paths[link.source] for link in item.incoming if link.source in paths), [])
            trees[node.phase].place(item, paths[item])
            makers.update(dict.fromkeys(made, item))
            values.update(zip(made, node.outputs, strict=True))
        else:
            behind.update(dict.fromkeys(made, weights))
    for tensor, value in gradients.items():
        if value.name in makers:
            makers[value.name].gradients.append(tensor.name)
    tops["loss"].title = "loss" if session else "stand-in loss"
    root.children = [top for top in tops.values() if top.children]
    return Outline(root, ports), values
