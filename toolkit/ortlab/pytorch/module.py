"""A torch module whose forward and backward run on ONNX Runtime."""

from __future__ import annotations

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Self

from torch import nn

from ortlab.api.model import Model
from ortlab.base.errors import UsageError, listing
from ortlab.base.typing import Setting, TensorTree
from ortlab.pytorch.exports import Exports

_OWN = ("module", "input_names", "skip_checks")
_SHARED = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set")
_ROUTED = ("forward", "_call_impl")


class ORTModule(nn.Module):
    """Wraps a torch module, so that its forward and backward pass run on ONNX Runtime in your own loop.

    The module's Python runs on every call, and only its arithmetic goes to the runtime, in float32 on the
    CPU. So whatever `forward` reads, stores or draws at random is as in torch. The wrapper shares the
    module's parameters, attributes and methods, and counts as an instance of its class.

    Args:
        module: The module to wrap. It stays available as the attribute `module`.
        skip_checks: Has no effect, since no change to the module needs looking for.
        fallback: If a part cannot be exported, run it in torch with a warning, and do not raise.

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
        exports = vars(self)["_ortlab"] = Exports(module, fallback)
        # With the module's own signature, by which transformers picks a data set's columns.
        vars(self)["forward"] = functools.wraps(module.forward)(functools.partial(_call, exports))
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
        return list(self._ortlab.input_names)

    def forward(self, *args: TensorTree, **kwargs: TensorTree) -> TensorTree:
        """Run the module on ONNX Runtime. As with any torch module, call the wrapper itself instead.

        The first call exports the module's operations, which takes seconds. So does a later one that does
        other operations.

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
        return _call(self._ortlab, *args, **kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> type[Any]:
        """Libraries such as transformers read a model's labels and its way of saving from its class."""
        return type(vars(self).get("module", self))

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
        where = ", running in torch" if self._ortlab.in_torch else ""
        return f"ORTModule({self.module!r}, inputs={self.input_names}{where})"

    def _as_model(self) -> Model:
        """The last call's largest graph, for the views. A tick there sets `requires_grad`."""
        if not self._ortlab.used:
            raise UsageError("An ORTModule has a graph only after a call that ran on the runtime.")
        contents = max(self._ortlab.used, key=lambda used: used[0])[1].contents
        names = {tensor.name for tensor in contents.tensors}
        parameters = {name: each for name, each in self.module.named_parameters() if name in names}
        model = Model(contents, [name for name, each in parameters.items() if each.requires_grad])

        def follow(kind: str) -> None:
            for name, parameter in parameters.items():
                parameter.requires_grad_(name in model.core.trainable)

        model.core.events.subscribe(follow)
        return model


def _call(exports: Exports, /, *args: Any, **kwargs: Any) -> Any:
    if "_call_impl" not in vars(exports.module):
        return exports.call(args, kwargs)
    with _routed(exports.module, None):  # Inside one of the module's own methods.
        return exports.call(args, kwargs)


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
