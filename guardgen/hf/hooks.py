"""Forward hooks that live for one call and fire only in the context that made them."""

import threading
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, Self

import torch

from guardgen.hf.blocks import Blocks

_active: ContextVar[tuple["Hooks", ...]] = ContextVar("guardgen_hooks", default=())
# torch numbers its hooks with an unlocked counter: two threads could overwrite each other's.
_registering = threading.Lock()


class StopForward(BaseException):
    """Raised from a hook to skip the rest of a forward pass. No `except Exception` swallows it."""


class Hooks:
    """Calls `on_output(layer, output)` after each of `layers`; a result replaces the output."""

    def __init__(
        self, blocks: Blocks, layers: Sequence[int], on_output: Callable[[int, Any], Any]
    ) -> None:
        self.blocks = [blocks[layer] for layer in layers]
        self._layers = layers
        self._on_output = on_output

    def __enter__(self) -> Self:
        self._token = _active.set((*_active.get(), self))
        with _registering:
            self._handles = [
                block.register_forward_hook(partial(self._fire, layer))
                for layer, block in zip(self._layers, self.blocks, strict=True)
            ]
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()
        _active.reset(self._token)

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _fire(self, layer: int, block: Any, args: Any, output: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or self not in _active.get():
            return None
        return self._on_output(layer, output)
