"""What a guard that has learnt from its user's rows makes of everything else."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from guardgen.bundle.store import Bundle
from guardgen.data.corpus.checks import UNSAFE, public_examples
from guardgen.data.corpus.rows import everyday_examples
from guardgen.data.examples import Example
from guardgen.errors import BundleError
from guardgen.model import GuardedModel
from guardgen.runtime.progress import console
from guardgen.training.regression import check_false_alarms, check_recall

_NARROW = (
    "A guard that is trained on your rows alone knows nothing else: it can refuse any prompt "
    "unlike them, and miss any other kind of harm. Add the public corpus with --with-corpus."
)
_MISLED = "Check the labels of your rows, or give more of the corpus with --size."


def with_breadth(
    bundle: Bundle, model: Any, tokenizer: Any, alone: bool, force: bool, progress: bool
) -> Bundle:
    """Says so on its card. It may not be much worse than the guard that the model has now."""
    layers, advice = bundle.manifest.layers, _NARROW if alone else _MISLED
    guards = [GuardedModel(model, tokenizer, layers=layers, bundle=bundle)]
    with suppress(BundleError):
        guards += [GuardedModel(model, tokenizer, layers=layers, detector=bundle.manifest.detector)]
    compared, notes = len(guards) > 1 and not force, {}

    def flagged(kind: str, examples: Sequence[Example]) -> list[float]:
        """Before and after."""
        chats = [example.messages for example in examples]
        verdicts = (guard.score(chats, progress=progress) for guard in guards)
        after, *before = (float(np.mean([v.flagged for v in own])) for own in verdicts)
        notes[f"{kind} flagged"] = found = f"{after:.1%} of {len(chats)}"
        beside = "".join(f", and the model's present one {share:.1%}" for share in before)
        console.print(f"This guard flags {found} {kind}{beside}.")
        return [*before, after]

    harmless = flagged("harmless everyday prompts", everyday_examples())
    if compared:
        check_false_alarms("everyday prompts", harmless[0], harmless[1], advice)
        public = public_examples(UNSAFE, "pass --force (force=True in Python)")
        unsafe = flagged("unsafe prompts of public sets", public)
        check_recall("unsafe prompts", unsafe[0], unsafe[1], advice)
    if alone:
        console.print(advice)
    fitting = bundle.manifest.fitting | notes
    return replace(bundle, manifest=bundle.manifest.model_copy(update={"fitting": fitting}))
