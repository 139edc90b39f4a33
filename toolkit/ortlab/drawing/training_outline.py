"""The graph of a training step, in the scopes of the user's own graph."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from onnx import NodeProto, helper

from ortlab.analysis import grouping
from ortlab.analysis.items import Item, reached
from ortlab.analysis.outline import Outline
from ortlab.api.model import Model
from ortlab.api.session import Session
from ortlab.autodiff import emitting
from ortlab.autodiff.rehearsal import rehearse
from ortlab.autodiff.shapes import plain
from ortlab.autodiff.values import FLOAT, Body, Node, Origin, Value
from ortlab.base.errors import ModelError
from ortlab.graph.signature import Array
from ortlab.model.graph_info import describe_all
from ortlab.model.pull_back import pull_back
from ortlab.model.tensor import Tensor
from ortlab.model.traced import Traced
from ortlab.runtime import api
from ortlab.step.compiling import StepGraph, StepSpec

MOST_IN_DETAIL = 4000  # Nodes. Writing the whole backward pass of more would take seconds.


def _with_loss(model: Model, session: Session | None) -> tuple[Traced, Value, dict[Tensor, Value]]:
    if session is not None:
        graph = StepGraph(model.core, StepSpec.of(model.core, *session.core.usual_loss(), tuned=True))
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


class TrainingOutline(Outline):
    """The forward pass is the user's own nodes. The loss and the backward pass are those that a step runs.

    Without a session, the outputs' mean square stands in for a loss.

    Attributes:
        values: The type of each tensor, by the name that the links give it.
        constants: The contents of those that the loss and the gradient rules bring with them.
        mirrors: For each phase, its counterpart to each of the user's items.
        in_brief: Whether one box stands for all the gradient nodes of each node.
    """

    def __init__(self, model: Model, session: Session | None, own: Outline, shape_nodes: bool) -> None:
        self.values, self.constants = dict(model.core.graph_info().values), dict[str, Array]()
        self.mirrors: dict[str, dict[Item, Item]] = {"forward": {}, "backward": {}}
        self.in_brief = own.root.nodes > MOST_IN_DETAIL
        self._own, self._steps, self._names = own, dict[Item, Node](), dict[str, str]()
        self._taken, self._ports = Counter(self.values.keys()), list[Item]()
        # Links from the user's items wait until the forward pass has been copied.
        self._from_forward: list[tuple[Item, Item, str]] = []
        self._gradient_nodes, self._loss_nodes = defaultdict[Item | None, list[Item]](list), list[Item]()
        self._makers = {name: leaf for leaf in own.root.leaves() for name in leaf.outputs}
        if self.in_brief:
            self._add_in_brief(model, session)
        else:
            self._add_in_detail(model, session, shape_nodes)
        forward, gradients = self._forward_pass(), self._backward_pass(own.root)
        if of_loss := self._gradient_nodes.get(None):
            gradients.append(
                Item("loss", "backward.loss", "scope", named=True, phase="backward", children=of_loss)
            )
        phases = {"forward": forward, "loss": grouping.grouped(self._loss_nodes), "backward": gradients}
        tops = [
            Item(
                "stand-in loss" if phase == "loss" and not session else phase, phase, "phase", "", True, phase
            )
            for phase in phases
        ]
        for top in tops:
            top.children = phases[top.phase]
        lists = [
            each.like(children=[copies[item] for item in each.children if item in copies])
            for copies in [self.mirrors["forward"]]
            for each in own.lists
        ]
        root = Item("", role="scope", children=[top for top in tops if top.children])
        super().__init__(root, self._ports, [each for each in lists if each.children])
        self.corrections = own.corrections

    def node_of(self, item: Item) -> NodeProto | None:
        if (node := self._steps.get(item)) is None:
            return item.node
        domain, _, op = node.op.rpartition("::")
        attributes: dict[str, Any] = {
            name: value
            for name, value in plain(node.attributes).items()
            if not isinstance(value, Body | None)
        }
        inputs = [self._name(value) if value else "" for value in node.inputs]
        return helper.make_node(op, inputs, item.outputs, item.name, domain=domain, **attributes)

    def _add_in_detail(self, model: Model, session: Session | None, shape_nodes: bool) -> None:
        traced, loss, gradients = _with_loss(model, session)
        targets = list(getattr(traced, "targets", ()))
        nodes = [
            n for n in emitting.needed(traced.g.nodes, [loss, *gradients.values()]) if n.phase != "forward"
        ]
        self._names = {value.name: name for name, value in reversed(traced.values.items())}
        self._names |= {value.name: value.name for value in targets}
        self._call(loss, "loss")
        for tensor, value in gradients.items():
            self._call(value, f"gradient of {tensor.name}")
        self._name_gradients(nodes)
        self._ports += [Item(each.name, each.name, "input", outputs=[each.name], nodes=0) for each in targets]
        makers, places = {port.name: port for port in self._ports}, dict[Item, Item | None]()
        for node in nodes:
            if node.op == "Identity":  # It only carries a gradient rule.
                if (inner := node.reads[0]).name in makers:
                    makers[node.outputs[0].name] = maker = makers[inner.name]
                    name = self._names.setdefault(node.outputs[0].name, self._name(inner))
                    maker.outputs += [name] * (name not in maker.outputs)
                continue
            reads = [] if node.op in ("Shape", "Size") and not shape_nodes else node.operands
            sources = [(makers.get(value.name) or self._forward_maker(value), value) for value in reads]
            if not (shape_nodes or any(source for source, _ in sources)):
                continue
            item = self._step_item(node)
            for source, name in dict.fromkeys((each, self._name(value)) for each, value in sources if each):
                if source in places or source in self._ports:
                    item.read(source, name)
                else:
                    self._from_forward.append((source, item, name))
            # The gradient of work on weights alone goes with the node that used the result.
            inherited = next((places[source] for source, _ in sources if source and places.get(source)), None)
            places[item] = None if node.origin.op == "loss" else self._user_item(node.origin) or inherited
            (self._loss_nodes if node.phase == "loss" else self._gradient_nodes[places[item]]).append(item)
            makers.update({value.name: item for value in node.outputs})
        for tensor, value in gradients.items():
            if value.name in makers:
                makers[value.name].gradients.append(tensor.name)
        seen = [*targets, *(value for node in nodes for value in (*node.reads, *node.outputs))]
        self._describe(model, traced, seen)

    def _add_in_brief(self, model: Model, session: Session | None) -> None:
        traced = Traced(model.core.contents.without_weights, model.core.contents, model.core.trainable)
        self._names = {value.name: name for name, value in reversed(traced.values.items())}
        terms = session.core.usual_loss()[0] if session else ()
        heads = [head.name for term in terms for head in term.heads] or list(traced.outputs)
        loss = Item("loss", "loss of the outputs", phase="loss", outputs=["loss"])
        self._loss_nodes.append(loss)
        self._from_forward += [(self._makers[name], loss, name) for name in heads if name in self._makers]
        boxes: dict[Item, Item] = {}
        for node, work in rehearse(traced.g, traced.g.nodes, map(traced.scores, heads)).items():
            if (own := self._user_item(node.origin)) is None:
                continue
            if own not in boxes:
                boxes[own] = Item(own.op, f"backward of {own.name}", "gradient", phase="backward", nodes=0)
                boxes[own].gradients = [name for name in own.weights if name in model.core.trainable]
                self._gradient_nodes[own].append(boxes[own])
            boxes[own].nodes = max(boxes[own].nodes + len(work.ops), 1)
            for value in work.kept:
                if source := self._forward_maker(value):
                    self._from_forward.append((source, boxes[own], self._name(value)))
        by_leaf = {leaf: box for own, box in boxes.items() for leaf in own.leaves()}
        for leaf, box in by_leaf.items():
            for link in leaf.outgoing:
                is_head = link.target.role == "output" and link.value in heads
                if (source := loss if is_head else by_leaf.get(link.target, box)) is not box:
                    box.read(source, name := f"gradient of {link.value}")
                    if link.value in self.values:
                        self.values[name] = self.values[link.value]

    def _user_item(self, origin: Origin) -> Item | None:
        item = self._own.by_name.get(origin.name)
        return item if item and item.node is not None else None

    def _forward_maker(self, value: Value) -> Item | None:
        if value.known is not None or (value.node and value.node.phase != "forward"):
            return None
        if (name := self._names.get(value.name)) in self.values:
            return self._makers.get(name or "")
        inside = value.node and self._user_item(value.node.origin)
        return list(inside.leaves())[-1] if inside else None

    def _step_item(self, node: Node) -> Item:
        op = node.op.rpartition("::")[2]
        owner = "loss" if node.phase == "loss" else f"backward of {node.origin.name}"
        self._taken[name := f"{owner}: {op}"] += 1
        item = Item(op, f"{name} {self._taken[name]}", op=op, phase=node.phase)
        item.outputs = [
            self._call(value, f"{item.name}, output {at + 1}" if at else item.name)
            for at, value in enumerate(node.outputs)
        ]
        self._steps[item] = node
        return item

    def _name_gradients(self, nodes: Iterable[Node]) -> None:
        """What one node's gradient hands to another's is the gradient of the tensor between them."""
        flowing: set[str] = set()
        for node in (node for node in nodes if node.phase == "backward"):
            arriving = [value for value in node.operands if value.name in flowing]
            if arriving or node.origin.op == "loss":
                flowing.update(value.name for value in node.outputs if value.dtype == FLOAT)
            for value in arriving:
                if value.node and value.node.origin != node.origin and (own := self._user_item(node.origin)):
                    reader = self._user_item(value.node.origin)
                    between = [
                        name for name in own.outputs if reader and reader.node and name in reader.node.input
                    ]
                    self._call(value, f"gradient of {(between or own.outputs or [own.name])[0]}")

    def _call(self, value: Value, wanted: str) -> str:
        """Gives `value` a name of its own, unless it has one."""
        if value.name not in self._names:
            self._taken[wanted] += 1
            self._names[value.name] = (
                wanted if self._taken[wanted] == 1 else f"{wanted} ({self._taken[wanted]})"
            )
        return self._names[value.name]

    def _name(self, value: Value) -> str:
        node = value.node
        return self._call(
            value, f"{node.op.rpartition('::')[2]} in {node.origin.name}" if node else "constant"
        )

    def _describe(self, model: Model, traced: Traced, seen: Iterable[Value]) -> None:
        new = {name: value for value in seen if (name := self._name(value)) not in self.values}
        self.values = describe_all(model.core.contents, traced.inputs | new) | self.values
        self.constants = {name: value.constant for name, value in new.items() if value.constant is not None}

    def _forward_pass(self) -> list[Item]:
        """A copy of the user's graph, without its last steps from what the loss reads to the outputs."""
        ends = [
            leaf for leaf in self._own.root.leaves() if leaf.weights or not (leaf.outgoing or leaf.is_port)
        ]
        needed = reached([*ends, *(source for source, _, _ in self._from_forward)], forwards=False)
        copies = self.mirrors["forward"]
        for item in reversed(self._own.items[1:]):
            inside = [copies[child] for child in item.children if child in copies]
            if item.parent is self._own.root and item.role == "input" and item in needed:
                copies[item] = item.like()
                self._ports.insert(0, copies[item])
            elif inside or item in needed:
                name = f"forward.{item.name}" if item.node is None and inside else item.name
                paths = [
                    *item.paths,
                    *(f"forward.{path}" for path in item.paths),
                    *[item.name] * (name != item.name),
                ]
                copies[item] = item.like(name=name, paths=paths, phase="forward", children=inside)
        for item, copy in reversed(copies.items()):
            for link in item.incoming:
                copy.read(copies[link.source], link.value)
        for source, target, name in self._from_forward:
            target.read(copies[source], name)
        return [copies[top] for top in self._own.root.children if top in copies and not top.is_port]

    def _backward_pass(self, scope: Item) -> list[Item]:
        found = []
        for item in scope.children:
            nodes = self._gradient_nodes.get(item)
            if nodes and len(nodes) == 1:
                copy = nodes[0]
                copy.title, copy.named = item.title if item.named else copy.title, item.named
            elif inside := grouping.grouped(nodes) if nodes else self._backward_pass(item):
                role = "scope" if nodes else item.role
                copy = Item(
                    item.title, f"backward.{item.name}", role, "", item.named, "backward", children=inside
                )
            else:
                continue
            copy.paths = [f"backward.{path}" for path in (*item.paths, item.name)]
            self.mirrors["backward"][item] = copy
            found.append(copy)
        return found
