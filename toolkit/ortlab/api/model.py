"""An ONNX graph with the weights that it owns."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ortlab.base import display, tables
from ortlab.base.files import PathLike
from ortlab.base.resource_errors import guarded
from ortlab.base.typing import Array, Data, Inputs
from ortlab.data.preprocessor import Preprocessor
from ortlab.finetuning import class_names, peft_files, surgery
from ortlab.graph import writing
from ortlab.graph.signature import shape_text
from ortlab.inspection import inside
from ortlab.inspection.inside import Profile
from ortlab.inspection.summary import Summary, at_a_glance
from ortlab.model import pickling, presets
from ortlab.model.contents import Contents
from ortlab.model.diagnosis import Diagnosis
from ortlab.model.parameter import Parameters
from ortlab.model.state import ModelState
from ortlab.pretrained import quantizing, saving


@guarded
class Model:
    """An ONNX graph with its weights. Get one from `ortlab.load` or `ortlab.from_torch`.

    A `Session` trains it in place. It shows as its summary, and in a notebook also as its graph.

    Args:
        contents: The graph and tensors that ortlab has read. `load` supplies it.
        trainable: The names of the weights that learn. By default, all that can.

    Example:
        >>> model = ortlab.toys.mlp([2, 4, 3])
        >>> model.inputs, model.outputs
        ({'x': ('batch', 2)}, {'logits': ('batch', 3)})
    """

    def __init__(self, contents: Contents | ModelState, trainable: Iterable[str] | None = None) -> None:
        self.core = contents if isinstance(contents, ModelState) else ModelState(contents, trainable)
        self._listed: tuple[Contents, Parameters] | None = None

    @property
    def parameters(self) -> Parameters:
        """Each weight, buffer and constant as a `Parameter`, by name, in layer order."""
        if self._listed is None or self._listed[0] is not self.core.contents:
            self._listed = self.core.contents, Parameters(self.core)
        return self._listed[1]

    @property
    def trainable(self) -> list[str]:
        """The names of the weights that will learn in the next step."""
        return self.core.in_layer_order(self.core.trainable)

    @property
    def inputs(self) -> dict[str, tuple[int | str | None, ...] | None]:
        """Each input's name and declared shape. A free size is a name, or None."""
        return self.core.inputs

    @property
    def outputs(self) -> dict[str, tuple[int | str | None, ...] | None]:
        """Each output's name and declared shape. A free size is a name, or None."""
        return self.core.outputs

    @property
    def classes(self) -> list[str] | None:
        """The name of the class in each column of the output, or None. You can assign a list of names."""
        return next(map(list, self.core.preprocessor.classes.values()), None)

    @classes.setter
    def classes(self, names: Iterable[str] | None) -> None:
        class_names.assign(self.core, names)

    @property
    def preprocessor(self) -> Preprocessor | None:
        """How raw inputs are prepared and what the outputs are called, or None. It shows as a table."""
        return self.core.preprocessor or None

    def freeze(self, *patterns: str) -> Model:
        """Stop weights from learning, from the next step on.

        Args:
            patterns: Names of weights, or globs over them such as "encoder.*". With none, all weights are
                frozen. A pattern that matches nothing is an error, and nothing changes.

        Returns:
            The model itself.

        Example:
            >>> ortlab.toys.mlp([2, 4, 2]).freeze("hidden1.*").trainable
            ['head.weight', 'head.bias']
        """
        self.core.freeze(*patterns)
        return self

    def unfreeze(self, *patterns: str) -> Model:
        """Let weights learn, from the next step on.

        Args:
            patterns: Names of weights, or globs over them. With none, all that can learn do. An exact name
                also unfreezes a tensor that ortlab took for a constant.

        Returns:
            The model itself.

        Example:
            >>> ortlab.toys.mlp([2, 4, 2]).freeze().unfreeze("*.bias").trainable
            ['hidden1.bias', 'head.bias']
        """
        self.core.unfreeze(*patterns)
        return self

    def train_only(self, *patterns: str) -> Model:
        """Let these weights learn, and freeze all others. A background run sees both changes at once.

        Args:
            patterns: Names of weights, or globs over them. With none, all weights are frozen.

        Returns:
            The model itself.

        Example:
            >>> ortlab.toys.mlp([2, 4, 2]).train_only("head.*").trainable
            ['head.weight', 'head.bias']
        """
        self.core.train_only(*patterns)
        return self

    def preset(self, name: str, blocks: int = 1) -> Model:
        """Let a usual choice of weights learn, and freeze all others.

        Args:
            name: "all", "none", "head" (the last layers), "biases", "norms" (the normalization layers) or
                "blocks" (the last numbered modules, such as `layer.11`, and all that follows them).
            blocks: For "blocks", how many of them.

        Returns:
            The model itself.

        Example:
            >>> ortlab.toys.mlp([2, 4, 2]).preset("biases").trainable
            ['hidden1.bias', 'head.bias']
        """
        return self.train_only(*presets.chosen_by(self.core, name, blocks))

    def summary(self, inputs: Inputs | None = None, *, depth: int | None = None) -> Summary:
        """List each module's output shape, weights and multiply-adds, and the memory that training needs.

        Args:
            inputs: An example batch. By default one sample, with 224 for an image's free sides and 128 for
                any other free size.
            depth: How many levels of modules to list. By default, as many as fit in about 30 rows.

        Returns:
            A `Summary`. It shows as a table.

        Example:
            >>> summary = ortlab.toys.mlp([2, 4, 2]).summary()
            >>> summary.parameters, summary.multiply_adds
            (22, 16)
        """
        return Summary(self.core, inputs, depth)

    def intermediates(self, inputs: Inputs, *names: str) -> dict[str, Array]:
        """Run the model as in inference, and read values from inside it.

        Args:
            inputs: One batch: an array, a tuple in the graph's order, or a dict by input name.
            names: Names of tensors, nodes or modules, or globs over them. With none, all tensors are read,
                except those inside a branch, a loop or a function, which cannot be.

        Returns:
            An array for each name that was found.

        Example:
            >>> ortlab.toys.mlp([2, 4, 2]).intermediates([[0.0, 1.0]], "hidden1")["hidden1"].shape
            (1, 4)
        """
        return inside.intermediates(self.core, inputs, names)

    def profile(self, inputs: Inputs | None = None, *, runs: int = 10) -> Profile:
        """Time each node in inference, with ONNX Runtime's profiler and without its graph fusions.

        Args:
            inputs: One batch. By default it is made up; operators from outside ONNX may need a real one.
            runs: How many runs to take the median of.

        Returns:
            A `Profile`: milliseconds by node, slowest first. It shows as a table.

        Example:
            >>> sorted(ortlab.toys.mlp([2, 4, 2]).profile())
            ['/head/Gemm', '/hidden1/Gemm', '/hidden1/Tanh']
        """
        return inside.profile(self.core, inputs, runs)

    def diagnose(self) -> Diagnosis:
        """Find out which weights can learn, and what stands in the way of the others.

        Returns:
            A `Diagnosis`. It names each node that no gradient can cross, and says what to do about it.

        Example:
            >>> ortlab.toys.mlp([2, 4, 2]).diagnose()
            4 of 4 weights can learn.
        """
        return self.core.diagnose()

    def copy(self) -> Model:
        """Make an independent model, with the same weights and the same choice of what learns.

        Returns:
            The copy. Training it leaves this model as it is.

        Example:
            >>> model = ortlab.toys.mlp([2, 2])
            >>> model.copy().freeze().trainable, model.trainable
            ([], ['head.weight', 'head.bias'])
        """
        return Model(self.core.copy())

    def save(self, path: PathLike) -> None:
        """Write an ordinary ONNX file for inference: your own graph, with the current weights.

        Dropout and BatchNorm are set for inference. LoRA adapters are merged into float weights, and stay
        beside quantized ones.

        Args:
            path: The file. It is replaced atomically. Past 2 GB, the weights go to a data file beside it.

        Example:
            >>> ortlab.toys.mlp([2, 4, 2]).save("tuned.onnx")
            >>> ortlab.load("tuned.onnx").outputs
            {'logits': ('batch', 2)}
        """
        with self.core.lock:
            writing.write(*surgery.for_saving(self.core), path)

    def save_pretrained(self, folder: PathLike) -> None:
        """Write a folder in the layout of the Hugging Face Hub, for `Predictor`, `load` or transformers.js.

        The graph is what `save` writes, with a free batch axis wherever it is proved to work with one.

        Args:
            folder: Gets `onnx/model.onnx`, `config.json` with the class names, the tokenizer's or the
                pictures' settings, and a short `README.md`, unless it has one that a person wrote or edited.

        Example:
            >>> ortlab.toys.mlp([2, 4, 2]).replace_head(["left", "right"]).save_pretrained("sides")
            >>> ortlab.load("sides").classes
            ['left', 'right']
        """
        saving.save(self.core, folder)

    def quantize(self, data: Inputs | Data | None = None) -> Model:
        """Make a twin of this model with int8 weights, by ONNX Runtime's own quantizer.

        Adapters are merged, and the `preprocessor` goes along. `ortlab.compare` shows the cost and gain.

        Args:
            data: Typical inputs, with or without their target. Up to 256 samples fix the range of each
                layer's input, so that convolutions too run on integers. Without it the ranges are found in
                each run, which suits transformers, and convolutions are only stored as integers.

        Returns:
            A new `Model`. This one stays as it is.

        Example:
            >>> ortlab.toys.mlp([2, 64, 2]).quantize().save("small.onnx")
            >>> ortlab.Predictor("small.onnx")([[0.5, 1.0]]).shape
            (1, 2)
        """
        return Model(quantizing.quantize(self.core, data))

    def replace_head(
        self, classes: int | Iterable[str], *, output: str | None = None, seed: int = 0, pool: bool = True
    ) -> Model:
        """Swap the last layer for a new, trainable one, so that the model can learn other classes.

        An encoder, which has no such layer, gets the mean over its tokens or positions, and then a layer
        `head` with the output `logits`. For text, that mean leaves out the padding.

        Args:
            classes: The names of the classes, their number, or the number of values to predict. A class
                that the model already has under that name keeps what it has learned.
            output: The output to work on. By default `logits` or `last_hidden_state`, or else the first
                float one.
            seed: Decides the new layer's first weights.
            pool: False gives one prediction for each token, `[batch, tokens, classes]`, or for each pixel,
                `[batch, classes, height, width]`. Any pooling that the model has is dropped.

        Returns:
            The model itself.

        Example:
            >>> model = ortlab.toys.mlp([2, 4, 2]).replace_head(["cat", "dog", "bird"])
            >>> model.outputs, model.classes
            ({'logits': ('batch', 3)}, ['cat', 'dog', 'bird'])
        """
        surgery.replace_head(self.core, classes, output, seed, pool)
        return self._after_surgery()

    def add_pooling(self, mode: str = "mean", normalize: bool = True) -> Model:
        """Make an embedder: the only output becomes `sentence_embedding`, one vector for each sample.

        It replaces any pooling or head that the model has.

        Args:
            mode: "mean" averages the tokens or pixels, without a text's padding. "first" takes the first
                token, such as BERT's `[CLS]`.
            normalize: Whether each vector is scaled to length 1.

        Returns:
            The model itself.

        Example:
            >>> import torch
            >>> encoder = ortlab.from_torch(torch.nn.Embedding(50, 8), torch.ones(2, 5).long())
            >>> encoder.add_pooling("mean").outputs
            {'sentence_embedding': ('batch', 8)}
        """
        surgery.add_pooling(self.core, mode, normalize)
        return self._after_surgery()

    def add_lora(self, *patterns: str, rank: int = 8, alpha: float | None = None, seed: int = 0) -> Model:
        """Add low-rank adapters (LoRA): a matrix stays frozen, and a product of two thin ones is added to it.

        No output changes at first. Afterwards only the adapters learn, and a head from `replace_head`.
        Quantized matrices stay quantized.

        Args:
            patterns: Globs over the names of matrices, convolutions' kernels or embedding tables. With none,
                all but the tables.
            rank: The inner size of an adapter's two matrices.
            alpha: PEFT's `lora_alpha`: the product is scaled by `alpha / rank`. By default it is not scaled.
            seed: Decides the adapters' first values.

        Returns:
            The model itself.

        Example:
            >>> ortlab.toys.mlp([2, 4, 2]).add_lora("hidden1.weight", rank=2).trainable
            ['hidden1.lora_A', 'hidden1.lora_B']
        """
        surgery.add_lora(self.core, patterns, rank, alpha, seed)
        return self._after_surgery()

    def save_adapter(self, folder: PathLike) -> None:
        """Write only the LoRA adapters, a head from `replace_head` and `preprocessor`, in PEFT's format.

        Args:
            folder: Gets `adapter_config.json` and `adapter_model.safetensors`. It is made if need be.

        Example:
            >>> ortlab.toys.mlp([2, 4, 2]).add_lora("hidden1.weight", rank=2).save_adapter("adapter")
        """
        peft_files.save(self.core, folder)

    def load_adapter(self, folder: PathLike) -> Model:
        """Add the adapters that `save_adapter` or PEFT wrote, or refill those that the model has.

        A head, class names and `preprocessor` that `save_adapter` stored come along.

        Args:
            folder: Holds `adapter_config.json` and `adapter_model.safetensors`.

        Returns:
            The model itself.

        Example:
            >>> ortlab.toys.mlp([2, 4, 2]).add_lora("hidden1.weight", rank=2).save_adapter("adapter")
            >>> ortlab.toys.mlp([2, 4, 2]).load_adapter("adapter").trainable
            ['hidden1.lora_A', 'hidden1.lora_B']
        """
        surgery.load_adapter(self.core, folder)
        return self._after_surgery()

    def _after_surgery(self) -> Model:
        self._listed = None  # It would keep the old graph in memory.
        return self

    def __deepcopy__(self, memo: Any) -> Model:
        return self.copy()

    __copy__ = copy

    def __reduce__(self) -> tuple[Any, ...]:
        return pickling.reduced(type(self), self.core)

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{name} {shape_text(shape)}" for name, shape in ports.items())
            for ports in (self.inputs, self.outputs)
        )
        return f"Model({tables.shown(inputs)} -> {tables.shown(outputs)})\n\n{at_a_glance(self.core)!r}"

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        return dict(display.presenter().model_bundle(self))
