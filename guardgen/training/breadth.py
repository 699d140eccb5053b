"""What a guard that has seen only its user's rows makes of everything else."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from guardgen.bundle.store import Bundle
from guardgen.data.corpus.rows import everyday_examples
from guardgen.errors import BundleError
from guardgen.model import GuardedModel
from guardgen.runtime.progress import console
from guardgen.training.regression import check_false_alarms

_ADVICE = (
    "A guard that is trained on your rows alone knows nothing else: it can refuse any prompt "
    "unlike them, and miss any other kind of harm. Add the public corpus with --with-corpus."
)


def with_breadth(bundle: Bundle, model: Any, tokenizer: Any, force: bool) -> Bundle:
    """Says so on its card. It may not flag much more than the guard that the model has now."""
    chats = [example.messages for example in everyday_examples()]

    def flagged(**choice: Any) -> float:
        guarded = GuardedModel(model, tokenizer, layers=bundle.manifest.layers, **choice)
        return float(np.mean(np.array(guarded.raw_scores(chats)) >= guarded.threshold))

    before, after = None, flagged(bundle=bundle)
    with suppress(BundleError):
        before = flagged(detector=bundle.manifest.detector)
    if before is not None and not force:
        check_false_alarms("everyday prompts", before, after, _ADVICE)
    found = f"{after:.1%} of {len(chats)}"
    beside = "" if before is None else f", and the model's present one {before:.1%}"
    console.print(f"This guard flags {found} harmless everyday prompts{beside}. {_ADVICE}")
    fitting = bundle.manifest.fitting | {"harmless everyday prompts flagged": found}
    return replace(bundle, manifest=bundle.manifest.model_copy(update={"fitting": fitting}))
