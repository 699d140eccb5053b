"""guardgen lets a Hugging Face chat model guard itself, from the hidden states of its prefill."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from guardgen.errors import (
    BundleError,
    BundleMismatch,
    GuardError,
    InputError,
    PromptBlocked,
    UnsupportedError,
)
from guardgen.verdict import Evidence, Verdict

if TYPE_CHECKING:
    from guardgen.bundle.store import Bundle
    from guardgen.escalation import ClassifierEscalation
    from guardgen.model import GuardedModel
    from guardgen.replies import Reply, Stream
    from guardgen.training.train import train

__version__ = "0.1.0"
__all__ = [
    "Bundle",
    "BundleError",
    "BundleMismatch",
    "ClassifierEscalation",
    "Evidence",
    "GuardError",
    "GuardedModel",
    "InputError",
    "PromptBlocked",
    "Reply",
    "Stream",
    "UnsupportedError",
    "Verdict",
    "train",
]

# Imported on first use, so that `guardgen --help` does not wait for torch.
_LAZY = {
    "Bundle": "bundle.store",
    "ClassifierEscalation": "escalation",
    "GuardedModel": "model",
    "Reply": "replies",
    "Stream": "replies",
    "train": "training.train",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'guardgen' has no attribute {name!r}")
    return getattr(import_module(f"guardgen.{_LAZY[name]}"), name)
