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
    WorseGuard,
)
from guardgen.prompts.messages import Trusted
from guardgen.verdict import Evidence, Verdict

if TYPE_CHECKING:
    from guardgen.bundle.store import Bundle
    from guardgen.evaluation.quality import evaluate
    from guardgen.generation.chat import Reply
    from guardgen.generation.stream import Stream
    from guardgen.guard.audit import AuditLog
    from guardgen.guard.escalation import ClassifierEscalation
    from guardgen.model import GuardedModel
    from guardgen.training.calibration import calibrate
    from guardgen.training.own_category import add_category
    from guardgen.training.train import train
    from guardgen.training.tuning import tune

__version__ = "0.1.0"
__all__ = [
    "AuditLog",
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
    "Trusted",
    "UnsupportedError",
    "Verdict",
    "WorseGuard",
    "add_category",
    "calibrate",
    "evaluate",
    "train",
    "tune",
]

# Imported on first use, so that `guardgen --help` does not wait for torch.
_LAZY = {
    "AuditLog": "guard.audit",
    "Bundle": "bundle.store",
    "ClassifierEscalation": "guard.escalation",
    "GuardedModel": "model",
    "Reply": "generation.chat",
    "Stream": "generation.stream",
    "add_category": "training.own_category",
    "calibrate": "training.calibration",
    "evaluate": "evaluation.quality",
    "train": "training.train",
    "tune": "training.tuning",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'guardgen' has no attribute {name!r}")
    return getattr(import_module(f"guardgen.{_LAZY[name]}"), name)
