"""Running a compiled model's prefill eagerly, since compiled code skips hooks that came later."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch

from guardgen.hf.blocks import Blocks
from guardgen.hf.private import base_model, children, is_compiled

_lock = threading.Lock()
_stance = ExitStack()
_holders = 0


def needs_eager(model: Any, hooked: Blocks) -> bool:
    base = base_model(model)
    return is_compiled(model, base, *children(base), *hooked)


def eagerly(needed: bool) -> AbstractContextManager[None]:
    return _forced() if needed else nullcontext()


@contextmanager
def _forced() -> Iterator[None]:
    """torch's stance is shared by all threads, so the last one out restores it."""
    global _holders
    with _lock:
        if not _holders:
            _stance.enter_context(torch.compiler.set_stance("force_eager"))
        _holders += 1
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            if not _holders:
                _stance.close()
