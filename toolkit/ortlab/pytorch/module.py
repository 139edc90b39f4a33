"""A torch module whose forward and backward run on ONNX Runtime."""

from __future__ import annotations

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Self

import torch
from torch import nn

from ortlab.api.model import Model
from ortlab.base.errors import DataError, ModelError, UsageError, listing
from ortlab.base.typing import Setting, TensorTree
from ortlab.pytorch import structure, watching
from ortlab.pytorch.capture import Call
from ortlab.pytorch.form import Form

MOST_FORMS = 32
_OWN = ("module", "input_names", "skip_checks")
_SHARED = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set")
_ROUTED = ("forward", "_call_impl")


class ORTModule(nn.Module):
    """Wraps a torch module, so that its forward and backward pass run on ONNX Runtime in your own loop.

    It shares the module's parameters, so any torch loss and optimizer work. Its other attributes and methods
    are the module's. It computes in float32 on the CPU, and has no second derivatives.

    Args:
        module: The module to wrap. It stays available as the attribute `module`.
        skip_checks: Save time by no longer looking for changes to the module, except `train()` and `eval()`.
            It can also be assigned later.
        fallback: If a call cannot be exported, run it in torch with a warning, and do not raise.

    Example:
        >>> import torch
        >>> module = ortlab.ORTModule(torch.nn.Linear(2, 3))
        >>> module(torch.ones(4, 2)).sum().backward()
        >>> module.bias.grad.tolist()
        [4.0, 4.0, 4.0]
    """

    module: nn.Module
    skip_checks: bool

    def __init__(self, module: nn.Module, *, skip_checks: bool = False, fallback: bool = False) -> None:
        """Wrap the module. Nothing is exported until the first call."""
        if not isinstance(module, nn.Module) or isinstance(module, ORTModule):
            raise UsageError(f"ORTModule wraps a plain torch.nn.Module, not {type(module).__name__}.")
        super().__init__()
        vars(self).update(
            {name: vars(module)[name] for name in _SHARED}, module=module, skip_checks=skip_checks
        )
        vars(self)["_ortlab"] = _Exports(fallback)
        del vars(self)["training"]
        if clashes := [name for name in _OWN if hasattr(module, name)]:
            warnings.warn(
                f"ORTModule has {listing(clashes)} itself. Reach the module's as "
                f"wrapper.module.{clashes[0]}.",
                stacklevel=2,
            )

    @property
    def input_names(self) -> list[str]:
        """The tensors that the last call got, by their paths, such as `batch.image`."""
        return list(self._ortlab.last.input_names) if self._ortlab.last else []

    def forward(self, *args: TensorTree, **kwargs: TensorTree) -> TensorTree:
        """Run the module on ONNX Runtime. As with any torch module, call the wrapper itself instead.

        The first call exports the module, which takes seconds. So does a later one if the module, or the
        structure of its arguments, has changed.

        Args:
            args: The module's own arguments.
            kwargs: Its keyword arguments.

        Returns:
            What the module returns, in the same structure. `backward` works on its tensors.

        Example:
            >>> import torch
            >>> module = ortlab.ORTModule(torch.nn.Linear(2, 3))
            >>> tuple(module(torch.ones(4, 2)).shape), module.input_names
            ((4, 3), ['input'])
        """
        if "_call_impl" not in vars(self.module):
            return self._ortlab.call(self.module, args, kwargs, self.skip_checks)
        with _routed(self.module, None):  # Inside one of the module's own methods.
            return self._ortlab.call(self.module, args, kwargs, self.skip_checks)

    def __getattr__(self, name: str) -> Any:
        if "module" not in vars(self):
            raise AttributeError(name)
        value = getattr(self.module, name)
        if not inspect.ismethod(value) or value.__self__ is not self.module or name in vars(self.module):
            return value
        return _on_runtime(value, self)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("module", "input_names"):
            raise UsageError(
                f"The wrapper's '{name}' cannot be set. For the module's own, use wrapper.module.{name}."
            )
        if name in vars(self):
            vars(self)[name] = value
        else:
            setattr(self.module, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.module, name)

    def __getitem__(self, key: Any) -> Any:
        return self.module[key]  # type: ignore[index]

    def __dir__(self) -> list[str]:
        return sorted({*object.__dir__(self), *dir(self.module)})

    def train(self, mode: bool = True) -> Self:
        """Put the wrapped module into training or evaluation mode.

        Args:
            mode: True for training. False is the same as `eval()`.

        Returns:
            The wrapper itself.

        Example:
            >>> import torch
            >>> module = ortlab.ORTModule(torch.nn.Linear(2, 3))
            >>> module.train(False).module.training
            False
        """
        self.module.train(mode)
        return self

    def apply(self, fn: Callable[[nn.Module], None]) -> Self:
        """Call a function on the wrapped module and on each of its submodules.

        Args:
            fn: Takes one module.

        Returns:
            The wrapper itself.

        Example:
            >>> import torch
            >>> module = ortlab.ORTModule(torch.nn.Linear(2, 3))
            >>> module.apply(lambda layer: torch.nn.init.zeros_(layer.bias)).bias.tolist()
            [0.0, 0.0, 0.0]
        """
        self.module.apply(fn)
        return self

    def state_dict(self, *args: Setting, **kwargs: Setting) -> TensorTree:
        """Collect the wrapped module's parameters and buffers.

        Args:
            args: As for `torch.nn.Module.state_dict`.
            kwargs: Its keywords, such as `prefix=`.

        Returns:
            Tensors by the module's own names, so that a file of them loads without the wrapper.

        Example:
            >>> import torch
            >>> module = ortlab.ORTModule(torch.nn.Linear(2, 3))
            >>> list(module.state_dict())
            ['weight', 'bias']
        """
        return self.module.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Setting, **kwargs: Setting) -> tuple[list[str], list[str]]:
        """Copy parameters and buffers into the wrapped module.

        Args:
            args: As for `torch.nn.Module.load_state_dict`: first the tensors, by the module's own names.
            kwargs: Its keywords, such as `strict=`.

        Returns:
            torch's pair of `missing_keys` and `unexpected_keys`.

        Example:
            >>> import torch
            >>> module = ortlab.ORTModule(torch.nn.Linear(2, 3))
            >>> module.load_state_dict(torch.nn.Linear(2, 3).state_dict())
            <All keys matched successfully>
        """
        mismatched: tuple[list[str], list[str]] = self.module.load_state_dict(*args, **kwargs)
        return mismatched

    def __reduce__(self) -> Any:
        """A copy wraps a copy of the module, and makes its own exports."""
        return functools.partial(type(self), skip_checks=self.skip_checks, fallback=self._ortlab.fallback), (
            self.module,
        )

    def __repr__(self) -> str:
        where = ", running in torch" * self._ortlab.fell_back
        return f"ORTModule({self.module!r}, inputs={self.input_names}{where})"

    def _as_model(self) -> Model:
        """The last call's graph, for the views. A tick there sets `requires_grad`."""
        if self._ortlab.last is None:
            raise UsageError("An ORTModule has a graph only after its first call.")
        parameters = dict(self.module.named_parameters())
        model = Model(
            self._ortlab.last.contents, [name for name, each in parameters.items() if each.requires_grad]
        )

        def follow(kind: str) -> None:
            for name, parameter in parameters.items():
                parameter.requires_grad_(name in model.core.trainable)

        model.core.events.subscribe(follow)
        return model


class _Exports:
    """A wrapper's exported graphs, most recently used first. None marks a call that falls back to torch."""

    def __init__(self, fallback: bool) -> None:
        self.fallback, self.fell_back = fallback, False
        self.last: Form | None = None
        self._forms: list[tuple[Hashable, Form | None]] = []
        self._inventories: dict[bool, watching.Inventory] = {}

    def call(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], skip_checks: bool
    ) -> Any:
        call, order = Call.of(module, args, kwargs), list[Any]()
        inputs, _ = structure.flatten(call.arguments)
        if not skip_checks or module.training not in self._inventories:
            self._inventories[module.training] = watching.inventory(module)
        found = self._inventories[module.training]
        key = watching.input_form(call.arguments, order), found.structure
        layers = None if skip_checks else found.layers
        for at, (other, form) in enumerate(self._forms):
            if other == key and (form is None or form.serves(inputs, order, layers)):
                self._forms.insert(0, self._forms.pop(at))
                break
        else:
            form = self._export(module, call, order, list(inputs))
            found = self._inventories[module.training] = watching.inventory(module)
            self._forms = [((key[0], found.structure), form), *self._forms[: MOST_FORMS - 1]]
        self.last, self.fell_back = form, form is None
        if form is None:
            return module(*args, **kwargs)
        try:
            return form.run(inputs, found)
        except DataError as error:
            sizes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in inputs.items())
            raise DataError(f"{error} The inputs were {sizes}.") from error

    def _export(self, module: nn.Module, call: Call, order: list[Any], names: list[str]) -> Form | None:
        try:
            recording = torch.is_grad_enabled()
            with torch.inference_mode(False), torch.set_grad_enabled(recording):
                return Form(module, call, order, watching.inventory(module))
        except ModelError as error:
            if not self.fallback:
                raise ModelError(f"{error} (Inputs: {listing(names, 20)}.)") from error
            warnings.warn(f"This call runs in torch, not on ONNX Runtime. {error}", stacklevel=6)
            return None


def _on_runtime(method: Callable[..., Any], wrapper: ORTModule) -> Callable[..., Any]:
    """The method gets the real module as `self`, so `super()` and `isinstance` work in it."""

    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        @functools.wraps(wrapper.module.forward)
        def forward(*args: Any, **kwargs: Any) -> Any:
            return wrapper(*args, **kwargs)

        with _routed(wrapper.module, forward):
            return method(*args, **kwargs)

    return call


@contextlib.contextmanager
def _routed(module: nn.Module, forward: Callable[..., Any] | None) -> Iterator[None]:
    """Within the `with` block, calling `module` runs `forward`; or with None, its original forward."""
    own = vars(module)
    before = {name: own.pop(name) for name in _ROUTED if name in own}
    # The user may have set a forward on the instance. Our replacement keeps it, as `users`.
    users = getattr(before.get("_call_impl"), "users", before)
    if forward is None:
        own.update(users)
    else:
        vars(forward)["users"] = users
        own.update(dict.fromkeys(_ROUTED, forward))
    try:
        yield
    finally:
        for name in _ROUTED:
            own.pop(name, None)
        own.update(before)
