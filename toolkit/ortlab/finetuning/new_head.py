"""Gives a model a new last layer."""

import functools
from collections.abc import Sequence

import numpy as np
from onnx import NodeProto, TensorProto, helper

from ortlab.analysis import naming
from ortlab.base.errors import ModelError, warn
from ortlab.finetuning.adapters import new_weight
from ortlab.finetuning.detectors import DetectorHead
from ortlab.finetuning.graft import Graft
from ortlab.finetuning.last_layer import LIMITING, REPEATED, RESIZING, Layer, main_output
from ortlab.finetuning.last_layer import last_layer as last_layer
from ortlab.graph import editing, modes, reading, walking
from ortlab.graph.signature import FLOATS, Dim, Port
from ortlab.model import trials
from ortlab.model.contents import Contents
from ortlab.model.traced import Traced

_COLOURS = (1, 3, 4)
_JOINING = ("Concat", "Transpose", "Reshape", "Gather", "Cast")
_CONVOLUTIONS = ("Conv", "ConvInteger", "QLinearConv")


class NewHead(Graft):
    """`added` is the new weight and bias. `layer` is the one that they replace, or None if they are added."""

    def __init__(self, old: Contents, classes: int, output: str | None, seed: int, pool: bool) -> None:
        super().__init__(old, output)
        self._classes, self._random = classes, np.random.default_rng(seed)
        self._opset = walking.opsets(old.without_weights).get("", 13)
        self._picture = next((p for p in self.inputs if len(p.shape or ()) > 3 and _is_picture(p)), None)
        self.layer = layer = self.search.layer_before(self.name)
        if layer and (pool or self._is_unpooled(layer)):
            self._swap(layer, pool)
        elif pool:
            self._pool_and_classify()
        else:
            self.layer = None
            self._classify_each(layer.features[0] if layer else self.name)

    @functools.cached_property
    def _old_count(self) -> int:
        """How many scores the old layer has."""
        assert self.layer is not None
        return self.width(self.layer.node.output[-1], 1 if "Conv" in self.layer.op else -1)

    def _is_unpooled(self, layer: Layer) -> bool:
        pools = any(node.op_type in ("GlobalAveragePool", "Flatten") for node in layer.tail)
        return not pools and self.has_positions(layer.features[0])

    def _weights(self, *inputs: int, transposed: bool = False) -> list[str]:
        """Drawn like those of a new torch layer, and stored like them."""
        matrix = (inputs[0], self._classes, *inputs[1:]) if transposed else (self._classes, *inputs)
        bound, scope = 1 / np.sqrt(np.prod(matrix[1:])), self.editor.scope
        for role, shape in (("weight", matrix), ("bias", (self._classes,))):
            value = self._random.uniform(-bound, bound, shape)
            self.added.append(new_weight(self.editor, f"{scope}.{role}".lstrip("."), self.dtype, value))
        return [tensor.initializer for tensor in self.added]

    def _linear(self, features: str, width: int, rank: int) -> str:
        add, (weight, bias) = self.editor.add, self._weights(width)
        if rank == 2:
            return add("Gemm", features, weight, bias, transB=1)
        return add("Add", add("MatMul", features, add("Transpose", weight, perm=[1, 0])), bias)

    def _pool_and_classify(self) -> None:
        found, _ = self.search.probabilities(self.name)
        if self.port is None or (found and found.kind != "Range"):
            warn(
                f"No single layer was found behind '{self.name}', so the new head reads the old class "
                "scores, and not the features. For a better one, export the model without its last layers."
            )
        features = self.unnormalized()
        width = self.width(features, self.channel_axis(features))
        self.clear([features])
        self.editor.scope = "head"
        self._linear(self.pool(features), width, 2)
        self.finish(self.editor.unused("logits"), [self.batch, self._classes])

    def _classify_each(self, end: str) -> None:
        """A head on the last features that each token or pixel has."""
        if (features := self.unpooled(end)) is None:
            raise ModelError(
                f"pool=False needs features for each token or pixel, but '{self.name}' is made from one "
                "vector for each sample."
            )
        editor, picture = self.editor, self._picture
        rank, axis = len(self.shape(features)), self.channel_axis(features)
        patches = self._patches(features) if picture and rank == 3 and axis == 2 else None
        self.clear([features, *filter(None, [patches])])
        editor.scope, width = "head", self.width(features, axis)
        if axis == 1:
            scores = editor.add("Conv", features, *self._weights(width, *[1] * (rank - 2)))
        else:
            scores = self._linear(features, width, rank)
            if patches:
                scores, rank = self._on_grid(scores, features, patches), 4
            if rank > 3:
                scores = editor.add("Transpose", scores, perm=[0, rank - 1, *range(1, rank - 1)])
        shape: list[Dim] = [self.batch, self._classes, *self.shape(features)[2:]]
        if picture and rank == len(picture.shape or ()):
            self._to_picture_size(scores, features)
            shape[2:] = [(picture.shape or ())[at] for at in _sides(picture)]
        elif rank == 3 and axis == 1:  # Steps of a signal lie as tokens do.
            editor.add("Transpose", scores, perm=[0, 2, 1])
            shape = [self.batch, shape[2], self._classes]
        elif rank == 3:
            shape = [self.batch, self._length(features), self._classes]
        elif axis != 1:
            shape[2:] = self.shape(features)[1:-1]
        self.finish(editor.unused("logits"), shape)

    def _length(self, features: str) -> Dim:
        """The number of tokens, under the name that an input has for it."""
        if self.port and self.port.shape and features == self.name:
            return self.port.shape[1]
        traced = self.search.traced
        size = (traced.values[features].shape or (None, None))[1]
        for port in self.inputs:
            for declared, proved in zip(port.shape or (), traced.inputs[port.name].shape or (), strict=False):
                if proved == size:
                    return declared
        return self.shape(features)[1]

    def _patches(self, tokens: str) -> str | None:
        """The last feature map before a vision transformer's tokens."""
        behind = editing.needed_for(self.old.without_weights.graph, [tokens])
        nodes = [node for node in self.old.without_weights.graph.node if node.op_type in _CONVOLUTIONS]
        return next((node.output[0] for node in reversed(nodes) if node.output[0] in behind), None)

    def _on_grid(self, scores: str, tokens: str, patches: str) -> str:
        """Lays tokens out as their patches lie. Class and register tokens come first, and are dropped."""
        add, integers = self.editor.add, self.editor.integers
        count, (*_, rows, columns) = trials.shape_of(self.old, tokens)[1], trials.shape_of(self.old, patches)
        merged = 1  # Swin joins four patches into one at each stage.
        while -(-rows // merged) * -(-columns // merged) > count:
            merged *= 2
        extra = count - -(-rows // merged) * -(-columns // merged)
        sides = add("Gather", add("Shape", patches), integers([2, 3]))
        if merged > 1:
            sides = add("Div", add("Add", sides, integers([merged - 1])), integers([merged]))
        if extra and self._opset < 10:
            scores = add("Gather", scores, integers(range(extra, count)), axis=1)
        elif extra:
            scores = add("Slice", scores, integers([extra]), integers([2**31 - 1]), integers([1]))
        return add("Reshape", scores, add("Concat", integers([0]), sides, integers([self._classes]), axis=0))

    def _to_picture_size(self, scores: str, coarse: str) -> str:
        """Bilinear, as torchvision's segmentation models do it. `coarse` is an old value of that size."""
        editor, add, picture = self.editor, self.editor.add, self._picture
        assert picture is not None and picture.shape is not None
        if self._opset >= 11:
            sides = add("Gather", add("Shape", picture.name), editor.integers(_sides(picture)))
            return self._resize(scores, sides, mode="linear")
        # These opsets resize by a factor only.
        wanted = [picture.shape[at] for at in _sides(picture)]
        sizes = self.shape(coarse)[2:] if self.channel_axis(coarse) == 1 else self.shape(coarse)[1:-1]
        pairs = [(a, b) for a, b in zip(wanted, sizes, strict=False) if isinstance(a, int) and b]
        if len(pairs) < len(wanted):
            raise ModelError(
                f"Opset {self._opset} cannot resize the scores to a picture of any size. Convert the file "
                "to opset 11 or later with onnx.version_converter."
            )
        # The size is rounded down, so a factor must not come out too small.
        scales = [1.0, 1.0, *(a / b if a % b == 0 else (a + 0.01) / b for a, b in pairs)]
        if self._opset < 9:
            return add("Upsample", scores, mode="linear", scales=scales)
        factors = add("Cast", editor.integers([round(each * 2**16) for each in scales]), to=TensorProto.FLOAT)
        factors = add("Div", factors, add("Cast", editor.integers([2**16]), to=TensorProto.FLOAT))
        return add("Upsample" if self._opset == 9 else "Resize", scores, factors, mode="linear")

    def _resize(self, scores: str, sides: str, **form: object) -> str:
        add, integers = self.editor.add, self.editor.integers
        samples = add("Gather", add("Shape", scores), integers([0]))
        sizes = add("Concat", samples, integers([self._classes]), sides, axis=0)
        # Before opset 13 the region and the scales cannot be left out, but may be empty.
        nothing = add("Cast", integers([]), to=TensorProto.FLOAT) if self._opset < 13 else ""
        return add("Resize", scores, nothing, nothing, sizes, **form)

    def _swap(self, layer: Layer, pool: bool) -> None:
        editor, stale = self.editor, self.after(layer.node.output)
        reads = [self._read_by(node, stale) for node in layer.tail]
        self.clear([*layer.features, *(name for each in reads for name in each)], stale)
        behind = editing.needed_for(self.old.without_weights.graph, [layer.matrix])
        own = [t for t in self.old.tensors if t.initializer in behind and t not in self.kept]
        named = next((t.name.removesuffix(".weight") for t in own if t.name.endswith(".weight")), "")
        editor.scope = named or naming.module_path(layer.node) or "head"
        types = {name: tensor.data_type for name, tensor in reading.float_tensors(self.old.without_weights)}
        wanted, self.dtype = self.dtype, next((types[t.initializer] for t in own), self.dtype)
        scores = self._layer_like(layer)
        if enlarges := not pool and self._is_coarse(layer):
            scores = self._to_picture_size(scores, layer.node.output[0])
        for node, read in zip(layer.tail, reads, strict=True):
            scores = self._repeat(node, scores, read)
        if wanted != self.dtype:
            editor.add("Cast", scores, to=wanted)
            self.dtype = wanted
        self.finish(self.name, self._new_shape(None if enlarges or not self.port else self.port.shape))

    def _is_coarse(self, layer: Layer) -> bool:
        """Whether a segmenter's scores may be smaller than its picture, as SegFormer's are."""
        rearranging = (*RESIZING, "Reshape", "Squeeze", "Unsqueeze")
        if not self._picture or "Conv" not in layer.op or any(n.op_type in rearranging for n in layer.tail):
            return False
        values = self.search.traced.values
        scores, picture = values[layer.node.output[0]].shape, values[self._picture.name].shape or ()
        return scores is None or list(scores[2:]) != [picture[at] for at in _sides(self._picture)]

    def _layer_like(self, layer: Layer) -> str:
        editor, node, features = self.editor, layer.node, layer.features[0]
        real = editor.add("DequantizeLinear", *layer.features) if layer.features[1:] else features
        if "Conv" in layer.op:
            transposed, shape = layer.op == "ConvTranspose", self.shape(layer.matrix)
            kernel = (size or 1 for size in (shape[0 if transposed else 1], *shape[2:]))
            return editor.add(layer.op, real, *self._weights(*kernel, transposed=transposed), **_form(node))
        axis = -1 if walking.attribute(node, "transB", 0) else 0
        width = self.width(layer.matrix, axis) if layer.matrix else self.width(features, -1)
        return self._linear(real, width, len(self.shape(features)))

    def _read_by(self, node: NodeProto, stale: set[str]) -> list[str]:
        """The sizes or axes that a node after the layer needs, besides the scores."""
        if node.op_type in ("Squeeze", "Unsqueeze", *LIMITING):
            return list(filter(None, node.input[1:]))
        if node.op_type == "Reshape" and len(self.shape(node.output[0])) > 2:
            return [node.input[1]]
        if node.op_type not in RESIZING:
            return []
        sizes = self.old.uses.producer_node("".join(node.input[3:]))
        # torch joins the scores' own first two sizes to the new sides.
        joined = sizes.input if sizes and sizes.op_type == "Concat" else []
        if joined and self.shape(joined[0]) == [2] and stale.isdisjoint(joined[1:]):
            return list(joined[1:])
        return [name for name in node.input[1:] if name]

    def _repeat(self, node: NodeProto, scores: str, read: Sequence[str]) -> str:
        """What followed the old layer, for any number of classes."""
        add, integers, op = self.editor.add, self.editor.integers, node.op_type
        if op in RESIZING and any(node.input[3:]) and not walking.attribute(node, "axes"):
            if node.input[3] in read:
                read = [add("Gather", node.input[3], integers(range(2, len(self.shape(node.output[0])))))]
            return self._resize(scores, add("Concat", *read, axis=0), **_form(node))
        if op in (*RESIZING, *LIMITING, "Unsqueeze"):
            result = add(op, scores, *node.input[1:])
            self.editor.nodes[-1].attribute.extend(node.attribute)
            return result
        if op not in ("Reshape", "Squeeze"):
            return add(op, scores, **_form(node)) if op in (*REPEATED, "Log") else scores
        before, after = self.shape(node.input[0]), self.shape(node.output[0])
        single = self._old_count == 1
        if len(after) <= 2 and sum(size != 1 for size in before[1:]) <= (0 if single else 1):
            return add("Flatten", scores) if len(before) > 2 else scores
        if op == "Squeeze":
            return self._squeeze(node, scores)
        if single and len(after) < len(before):
            return scores  # It only dropped the axis of the single score.
        if len(after) <= 2:
            return add("Reshape", scores, integers([-1, self._classes]))
        axis = self._class_axis(node.output[0])
        parts = [add("Gather", read[0], integers([at])) for at in range(len(after)) if at != axis]
        parts.insert(axis, integers([self._classes]))
        return add("Reshape", scores, add("Concat", *parts, axis=0))

    def _class_axis(self, name: str) -> int:
        """Where a value after the old layer has its classes. Of several axes with their size, the last."""
        count, shape = self._old_count, self.shape(name)
        if count not in shape[1:]:
            shape = list(trials.shape_of(self.old, name))
        if count not in shape[1:]:
            raise ModelError(
                f"The {count} scores of the last layer are regrouped into the shape {shape} of '{name}', so "
                "they are not one for each class. Export the model with the classes that you need."
            )
        return len(shape) - 1 - shape[::-1].index(count)

    def _squeeze(self, node: NodeProto, scores: str) -> str:
        """The same axes go, but for that of a single old score, which now holds the classes."""
        before = self.shape(node.input[0])
        axes = walking.attribute(node, "axes")
        if any(node.input[1:]):
            axes = self.search.traced.values[node.input[1]].constant
        axes = [at for at, size in enumerate(before) if at and size == 1] if axes is None else axes
        axes = {int(at) % len(before) for at in axes}
        if self._old_count == 1:
            axes.discard(self.channel_axis(node.input[0]))
        if not axes:
            return scores
        if self._opset >= 13:
            return self.editor.add("Squeeze", scores, self.editor.integers(sorted(axes)))
        result = self.editor.add("Squeeze", scores)
        self.editor.nodes[-1].attribute.append(helper.make_attribute("axes", sorted(axes)))
        return result

    def _new_shape(self, old: Sequence[Dim] | None) -> list[Dim]:
        """The classes lie where the old ones did. Sizes that the new nodes leave open stay open."""
        editor = self.editor
        trial = modes.copy_of(editor.model)
        trial.graph.node.extend(editor.nodes)
        view = Contents(trial, [], self.unread)
        view.tensors, view.observed = [*self.kept, *self.added], self.old.observed
        shape = Traced(trial, view).values[editor.nodes[-1].output[0]].shape or (None, self._classes)
        declared = [*(old or [self.batch]), *[None] * len(shape)]
        return [
            size if isinstance(size, int) else name if isinstance(name, str) else None
            for size, name in zip(shape, declared, strict=False)
        ]


def new_head(
    old: Contents, classes: int, output: str | None, seed: int, pool: bool
) -> NewHead | DetectorHead:
    if old.uses.maker(name := main_output(old, output)) in _JOINING and last_layer(old, name) is None:
        detector = DetectorHead(old, output)
        if detector.layers:
            detector.swap(classes, seed)
            return detector
        if detector.is_other_detector():
            raise ModelError(
                f"'{name}' holds a detector's decoded boxes, and its classes have no layers of their own, as "
                "in YOLOv8 or YOLOX. Export it with your number of classes, and train it with preset('head')."
            )
    return NewHead(old, classes, output, seed, pool)


def _is_picture(port: Port) -> bool:
    """Not a language model's cache, which has four axes too."""
    return port.dtype in (*FLOATS, TensorProto.UINT8) and "past" not in port.name


def _sides(picture: Port) -> range:
    """The axes of a picture's height and width."""
    shape = picture.shape or ()
    channels_last = shape[-1] in _COLOURS and shape[1] not in _COLOURS
    return range(1, len(shape) - 1) if channels_last else range(2, len(shape))


def _form(node: NodeProto) -> dict[str, object]:
    return {entry.name: helper.get_attribute_value(entry) for entry in node.attribute}
