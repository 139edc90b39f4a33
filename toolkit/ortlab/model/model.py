"""An ONNX graph with the weights that it owns."""

from collections.abc import Iterable
from typing import Any

from ortlab import display, files, tables
from ortlab.exhaustion import guarded
from ortlab.finetuning import adapters, peft_files, surgery
from ortlab.graph import modes, writing
from ortlab.graph.signature import Port, inputs_of, shape_text
from ortlab.inspection import inside
from ortlab.inspection.summary import Summary
from ortlab.model import pickling, presets
from ortlab.model.contents import Contents
from ortlab.model.core import ModelCore
from ortlab.model.diagnosis import Diagnosis
from ortlab.model.parameter import Parameters


@guarded
class Model:
    """Made by `ortlab.load` or `ortlab.from_torch`. A `Session` trains it in place.

    `core` is for ortlab's own layers, and may change in any release.
    """

    def __init__(self, contents: Contents | ModelCore, trainable: Iterable[str] | None = None) -> None:
        self.core = contents if isinstance(contents, ModelCore) else ModelCore(contents, trainable)
        self._parameters = Parameters(self.core)

    @property
    def parameters(self) -> Parameters:
        if self._parameters.contents is not self.core.contents:
            self._parameters = Parameters(self.core)
        return self._parameters

    @property
    def trainable(self) -> list[str]:
        """The names of the parameters that will learn."""
        trainable = self.core.trainable
        return [name for name in self.parameters if name in trainable]

    @property
    def inputs(self) -> dict[str, tuple[int | str | None, ...] | None]:
        """Each input's name and declared shape."""
        return {
            port.name: port.shape
            for port in map(Port.of, inputs_of(self.core.contents.without_weights.graph))
        }

    @property
    def outputs(self) -> dict[str, tuple[int | str | None, ...] | None]:
        """Each output's name and declared shape."""
        return {
            port.name: port.shape for port in map(Port.of, self.core.contents.without_weights.graph.output)
        }

    @property
    def classes(self) -> list[str] | None:
        """The class names that text labels gave to the output's columns, in order, or None."""
        return next(map(list, self.core.schema.classes.values()), None)

    def freeze(self, *patterns: str) -> "Model":
        """Stop the weights that match any glob from learning; with no pattern, all of them."""
        self.core.freeze(*patterns)
        return self

    def unfreeze(self, *patterns: str) -> "Model":
        """Let the weights that match any glob learn; with no pattern, all that can.

        An exact name also unfreezes a tensor that was judged a constant.
        """
        self.core.unfreeze(*patterns)
        return self

    def train_only(self, *patterns: str) -> "Model":
        """Unfreeze these and freeze all others, at once, so that no step sees one without the other."""
        self.core.train_only(*patterns)
        return self

    def preset(self, name: str, blocks: int = 1) -> "Model":
        """Train only "all", "none", "head", "biases", "norms", or from the last `blocks` "blocks" on."""
        return self.train_only(*presets.chosen_by(self, name, blocks))

    def summary(self, inputs: Any = None, *, depth: int | None = None) -> Summary:
        """Shapes, weights, multiply-adds and memory by module, for an example batch or else one sample."""
        return Summary(self, inputs, depth)

    def intermediates(self, inputs: Any, *names: str) -> dict[str, Any]:
        """What the named tensors, nodes or modules give for a batch, as in inference. Names may be globs."""
        return inside.intermediates(self, inputs, names)

    def profile(self, inputs: Any = None, *, runs: int = 10) -> inside.Profile:
        """Each node's time in inference, from the runtime's profiler. Without `inputs`, on made-up ones."""
        return inside.profile(self, inputs, runs)

    def diagnose(self) -> Diagnosis:
        """What blocks training, node by node, and which weights can still learn."""
        return self.core.diagnose()

    def copy(self) -> "Model":
        """An independent model with the same weights and the same trainable set."""
        return Model(self.core.copy())

    def save(self, path: files.PathLike) -> None:
        """Write the graph as it was loaded, with the current weights, and with Dropout and BatchNorm
        set for inference. Adapters are merged into float weights, and stay beside quantized ones."""
        with self.core.lock:
            skeleton, tensors = adapters.merged(self.core.contents)
            writing.write(self.core.schema.write_into(modes.for_inference(skeleton)), tensors, path)

    def replace_head(self, classes: int, *, output: str | None = None, seed: int = 0) -> "Model":
        """Swap the last layer for a new, trainable one. An encoder that has none gets mean pooling, which
        follows a text model's attention mask, and a layer `head` with the output `logits`."""
        surgery.replace_head(self, classes, output, seed)
        return self

    def add_lora(self, *patterns: str, rank: int = 8, alpha: float | None = None, seed: int = 0) -> "Model":
        """Give matrices a low-rank adapter each. Quantized ones stay quantized.

        No output changes at first. Only adapters learn afterwards, and a head from `replace_head`.

        Args:
            patterns: Globs over weight names. With none, all matrices but a tied embedding table.
            rank: The inner size of an adapter's two matrices.
            alpha: PEFT's `lora_alpha`: the product is scaled by `alpha / rank`. By default it is not scaled.
            seed: For the first values.

        Example:
            >>> len(ortlab.toys.mlp([2, 4, 2]).add_lora(rank=2, alpha=4).trainable)
            4
        """
        surgery.add_lora(self, patterns, rank, alpha, seed)
        return self

    def save_adapter(self, folder: files.PathLike) -> None:
        """Write only the adapters, and a head from `replace_head`, in PEFT's format.

        Args:
            folder: Gets `adapter_config.json` and `adapter_model.safetensors`. It is made if need be.

        Example:
            >>> model.add_lora("*.q_proj.weight").save_adapter("adapter")  # doctest: +SKIP
        """
        peft_files.save(self, folder)

    def load_adapter(self, folder: files.PathLike) -> "Model":
        """Add the adapters that `save_adapter` or PEFT wrote, or refill those that the model has.

        Args:
            folder: Holds `adapter_config.json` and `adapter_model.safetensors`.

        Example:
            >>> ortlab.load("model.onnx").load_adapter("adapter")  # doctest: +SKIP
        """
        surgery.load_adapter(self, folder)
        return self

    def __deepcopy__(self, memo: Any) -> "Model":
        return self.copy()

    __copy__ = copy

    def __reduce__(self) -> tuple[Any, ...]:
        return pickling.reduced(type(self), self.core)

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{name} {shape_text(shape)}" for name, shape in ports.items())
            for ports in (self.inputs, self.outputs)
        )
        return f"Model({tables.shown(inputs)} -> {tables.shown(outputs)})\n\n{self.summary()!r}"

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        return dict(display.presenter().model_bundle(self))
