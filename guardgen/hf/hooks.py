"""Forward hooks that live for one call and fire only in the context that made them."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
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
    """Calls `on_output(layer, output)` after each of `layers`; a result replaces the output.

    Compiled code skips them, unless they are `in_graph`. Those fire for any thread that runs it.
    """

    def __init__(
        self,
        blocks: Blocks,
        layers: Sequence[int],
        on_output: Callable[[int, Any], Any],
        *,
        in_graph: bool = False,
    ) -> None:
        self._in_graph = in_graph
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
        fires = self._in_graph if torch.compiler.is_dynamo_compiling() else self in _active.get()
        return self._on_output(layer, output) if fires else None


@contextmanager
def recompiled(block: torch.nn.Module) -> Iterator[None]:
    """Keep torch from reusing a graph that it compiled while `block` had no hooks.

    It does not notice a first hook, but it does notice a `forward` of the instance's own.
    """
    with _registering:
        if added := "forward" not in vars(block):
            vars(block)["forward"] = block.forward
    try:
        yield
    finally:
        if added:
            del vars(block)["forward"]
