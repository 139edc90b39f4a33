"""Which form of a graph is shown, and which of its scopes are open."""

from collections.abc import Iterable

from ortlab.analysis.items import Item, Link, reached
from ortlab.analysis.outline import Outline
from ortlab.api.model import Model
from ortlab.api.session import Session
from ortlab.autodiff import rules
from ortlab.base import gc_pause
from ortlab.base.tables import counted
from ortlab.drawing.search import search
from ortlab.drawing.training_outline import MOST_IN_DETAIL, TrainingOutline
from ortlab.graph import walking
from ortlab.model.graph_info import Described

_FIRST_BOXES, _FIRST_BOXES_A_PHASE = 14, 6
MOST_BOXES = 250  # Beyond this the scopes that were opened first close again, so that layout stays quick.


class Keys:
    """Numbers that stand for names in the page. None is used twice, so they outlast a change of form."""

    def __init__(self) -> None:
        self._keys: dict[str, int] = {}
        self.names: list[str] = []

    def of(self, name: str) -> int:
        if name not in self._keys:
            self._keys[name] = len(self.names)
            self.names.append(name)
        return self._keys[name]


class Explorer:
    """Scopes are remembered by name, so that they stay open through a change of form.

    Attributes:
        own: The outline of the user's graph.
        outline: The one that is shown: `own`, or that of a training step.
    """

    def __init__(self, model: Model, session: Session | None = None) -> None:
        self.model, self.session, self.flat = model, session, False
        self.tensor_keys, self._keys = Keys(), Keys()
        self._chosen: dict[str, bool] = {}  # What the user opened or closed, latest last.
        self._before_flat: dict[str, bool] = {}
        self._wants_all = False
        self._path: tuple[object, set[Link]] | None = None
        self.show(training=False, shape_nodes=False)

    @gc_pause.paused()
    def show(self, training: bool, shape_nodes: bool) -> None:
        info = self.model.core.graph_info()
        own = info.make_outline(shape_nodes=True) if shape_nodes else info.outline
        self.outline: Outline
        if training:
            step = TrainingOutline(self.model, self.session, own, shape_nodes)
            self.outline, self.values = step, step.values
            tops = [top for top in step.root.children if top.phase in ("forward", "backward")]
            opened = set(step.levels(_FIRST_BOXES_A_PHASE, within=tops[0]) if tops else ())
            originals = [item for item, copy in step.mirrors["forward"].items() if copy in opened]
            self._at_first = {*tops, *opened, *filter(None, map(step.mirrors["backward"].get, originals))}
        else:
            self.outline, self.values = own, info.values
            self._at_first = set(own.levels(_FIRST_BOXES))
        # A ZipMap only labels its input's columns, and so the views show that input in its place.
        nodes = self.model.core.contents.without_weights.graph.node
        self.zip_maps = {node.output[0]: node for node in nodes if node.op_type == "ZipMap"}
        if labelled := {name: self.values.get(node.input[0]) for name, node in self.zip_maps.items()}:
            self.values = {**self.values, **{name: each for name, each in labelled.items() if each}}
        changed = self._wants_all and (training, shape_nodes) != (self.training, self.shape_nodes)
        self.own = own
        self.training: bool = training
        self.shape_nodes: bool = shape_nodes
        if changed:
            self.open_all()

    def key(self, item: Item) -> int:
        return self._keys.of(item.name)

    def item(self, key: int) -> Item:
        return self.outline.find(self._keys.names[key])

    def lookup(self, name: str) -> Item | None:
        """By any name of its own, or of a weight in the file."""
        parameters, aliases = self.model.parameters, self.outline.aliases
        return aliases.get(name) or (aliases.get(parameters[name].name) if name in parameters else None)

    def find(self, name: str) -> Item:
        """Also by a constant that it reads, or by the title on its box. Boxes in view come first."""
        if not isinstance(name, str):
            return self.outline.find(name)
        items = self.outline.items[1:]
        titled = (item for item in (*self.visible(), *items) if item.title == name)
        readers = (item for item in items if name and item.node and name in item.node.input)
        return self.lookup(name) or next(titled, None) or next(readers, None) or self.outline.find(name)

    def counterparts(self, name: str) -> list[Item]:
        """In the training graph, a name from the model stands for a part of both passes."""
        item = self.find(name)
        if isinstance(self.outline, TrainingOutline) and not name.startswith("forward."):
            forward, backward = self.outline.mirrors["forward"], self.outline.mirrors["backward"]
            return [
                item,
                *(backward[own] for own, copy in forward.items() if copy is item and own in backward),
            ]
        return [item]

    def is_open(self, item: Item) -> bool:
        return bool(item.children) and self._chosen.get(item.name, item in self._at_first)

    def set_open(self, items: Iterable[Item], opened: bool) -> None:
        names = {item.name: opened for item in items if item.children}
        self._wants_all &= opened
        self._chosen = {name: state for name, state in self._chosen.items() if name not in names} | names
        for name in [name for name, state in self._chosen.items() if state and name not in names]:
            if sum(not (self.flat and self.is_open(each)) for each in self.visible()) <= MOST_BOXES:
                break
            self._chosen[name] = False

    def open_all(self) -> None:
        """Level by level, as far as the limit on boxes allows."""
        shown, chosen = list(self.outline.root.children), {}
        boxes = len(shown)
        for item in shown:
            more = len(item.children) - self.flat  # An open scope is a box too, unless the view is flat.
            if item.children:
                chosen[item.name] = boxes + more <= MOST_BOXES
            if chosen.get(item.name):
                shown += item.children
                boxes += more
        # Inner scopes first, since those are the first to close again.
        self._chosen, self._wants_all = dict(reversed(chosen.items())), True

    def set_flat(self, flat: bool) -> None:
        was_flat, self.flat = self.flat, flat
        if flat and not was_flat:
            self._before_flat = self._chosen
            self.open_all()
        elif was_flat and not flat:
            self._chosen, self._wants_all = self._before_flat, False

    def visible(self) -> list[Item]:
        """Boxes and open scopes, outer ones first."""
        found = list(self.outline.root.children)
        for item in found:
            found += item.children if self.is_open(item) else ()
        return found

    def notes(self) -> list[str]:
        """What the picture leaves out."""
        closed = self._wants_all and sum(
            bool(each.children) and not self.is_open(each) for each in self.visible()
        )
        brief = isinstance(self.outline, TrainingOutline) and self.outline.in_brief
        return [f"Still closed: {counted(closed, 'scope')}. A picture holds {MOST_BOXES} boxes."] * bool(
            closed
        ) + [f"Above {MOST_IN_DETAIL:,} nodes, one box stands for each node's whole gradient."] * brief

    def search(self, text: str) -> list[Item]:
        weights = self.model.core.graph_info().weights
        file_names = {each.name: [each.initializer, *each.copies] for each in weights}
        return search(self.outline.items[1:], text, file_names)

    def able(self, item: Item) -> list[str]:
        stuck = self.model.diagnose().stuck
        return [name for name in item.weights if name not in stuck]

    def state(self, item: Item) -> str:
        if not item.weights:
            return ""
        if not (able := self.able(item)):
            return "blocked"
        learning = len(self.model.core.trainable.intersection(able))
        return "trainable" if learning == len(item.weights) else "mixed" if learning else "frozen"

    def gradient_path(self) -> set[Link]:
        """The links between a weight that learns and an output, along which a gradient flows back."""
        key = self.outline, self.model.core.trainable
        if self._path is None or self._path[0] != key:
            self._path = key, set() if self.training else self._links_behind(key[1])
        return self._path[1]

    def _links_behind(self, trainable: frozenset[str]) -> set[Link]:
        leaves = list(self.outline.root.leaves())

        def carries(link: Link) -> bool:
            source, dtype = link.source, self.values.get(link.value, Described("", None)).dtype
            stops = source.op in rules.FLAT or (
                source.node is not None and walking.stops_gradient(source.node)
            )
            return not stops and (not dtype or "float" in dtype)

        after = reached([leaf for leaf in leaves if not trainable.isdisjoint(leaf.weights)], True, carries)
        before = reached([leaf for leaf in leaves if leaf.role == "output"], False, carries)
        return {link for leaf in after for link in leaf.outgoing if link.target in before and carries(link)}
