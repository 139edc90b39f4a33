"""Which form of a graph is shown, and which of its scopes are open."""

from collections.abc import Iterable

from ortlab import gc_pause
from ortlab.analysis.items import Item, Link, reached
from ortlab.autodiff import rules
from ortlab.drawing.training_outline import training_outline
from ortlab.graph import walking
from ortlab.model.graph_info import Described, describe_all
from ortlab.model.model import Model
from ortlab.training.session import Session

_FIRST_BOXES, _FIRST_BOXES_A_PHASE = 14, 6
MOST_BOXES = 250  # Beyond this the scopes that were opened first close again, so that layout stays quick.


class Explorer:
    """Scopes are remembered by name, and keys are never used twice, so both outlast a change of form."""

    def __init__(self, model: Model, session: Session | None = None) -> None:
        self.model, self.session = model, session
        self._keys: dict[str, int] = {}
        self._names: list[str] = []
        self._chosen: dict[str, bool] = {}  # What the user opened or closed, latest last.
        self._path: tuple[object, set[Link]] | None = None
        self.show(training=False, shape_nodes=False)

    @gc_pause.paused()
    def show(self, training: bool, shape_nodes: bool) -> None:
        info = self.model.core.graph_info()
        if training:
            self.outline, values = training_outline(self.model, self.session, shape_nodes)
            self.values = describe_all(self.model.core.contents, values)
            tops = [top for top in self.outline.root.children if top.phase in ("forward", "backward")]
            forward = self.outline.levels(_FIRST_BOXES_A_PHASE, within=tops[0]) if tops else []
            mirrored = (
                self.outline.by_name.get(each.name.replace("forward", "backward", 1)) for each in forward
            )
            self._at_first = {*tops, *forward, *filter(None, mirrored)}
        else:
            self.outline = info.make_outline(shape_nodes=True) if shape_nodes else info.outline
            self.values = info.values
            self._at_first = set(self.outline.levels(_FIRST_BOXES))
        self.training, self.shape_nodes = training, shape_nodes

    def key(self, item: Item) -> int:
        if item.name not in self._keys:
            self._keys[item.name] = len(self._names)
            self._names.append(item.name)
        return self._keys[item.name]

    def item(self, key: int) -> Item:
        return self.outline.find(self._names[key])

    def is_open(self, item: Item) -> bool:
        return bool(item.children) and self._chosen.get(item.name, item in self._at_first)

    def set_open(self, items: Iterable[Item], opened: bool) -> None:
        names = {item.name: opened for item in items if item.children}
        self._chosen = {name: state for name, state in self._chosen.items() if name not in names} | names
        for name in [name for name, state in self._chosen.items() if state and name not in names]:
            if len(self.visible()) <= MOST_BOXES:
                break
            self._chosen[name] = False

    def visible(self) -> list[Item]:
        """Boxes and open scopes, outer ones first."""
        found = list(self.outline.root.children)
        for item in found:
            found += item.children if self.is_open(item) else ()
        return found

    def search(self, text: str) -> list[Item]:
        """The items with `text` in a name, an operator, a tensor or a weight. Exact matches come first."""
        wanted = text.strip().casefold()

        def words(item: Item) -> list[str]:
            own = [] if item.children else [*item.weights, *item.outputs]
            return [word.casefold() for word in (item.name, item.op, *item.paths, *own)]

        found = [
            (wanted not in own, item)
            for item in self.outline.items[1:]
            if wanted and wanted in "\n".join(own := words(item))
        ]
        return [item for _, item in sorted(found, key=lambda pair: pair[0])]

    def able(self, item: Item) -> list[str]:
        stuck = self.model.diagnose().stuck
        return [name for name in item.weights if name not in stuck]

    def state(self, item: Item) -> str:
        if not item.weights:
            return ""
        if not (able := self.able(item)):
            return "blocked"
        learning = len(self.model.core.trainable.intersection(able))
        return "trainable" if learning == len(able) else "mixed" if learning else "frozen"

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
