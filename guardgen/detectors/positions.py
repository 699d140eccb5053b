"""Which tokens of a prompt a detector reads."""

from typing import Literal

import numpy as np

from guardgen.prompts.prompt import TAIL, TRUSTED, Ints, Prompt

# Every token after the preamble; the papers' eight fixed positions; or just the last of those.
Reads = Literal["tokens", "slots", "last"]

SLOT_NAMES = ("0", "1", "2", "-5", "-4", "-3", "-2", "-1")


def positions_of(prompt: Prompt, reads: Reads) -> Ints:
    """The slots are the first three tokens of the latest turn, and the last five of the prompt.

    A chat template's own first three tokens are the same in every prompt, so they say nothing.
    """
    last = len(prompt) - 1
    if reads != "slots":
        return np.arange(prompt.preamble if reads == "tokens" else last, last + 1)
    first = int(prompt.turns.argmax())
    first = last if prompt.turns[first] == TRUSTED else first
    slots = (first, first + 1, first + 2, *range(len(prompt) - TAIL, len(prompt)))
    return np.array([min(max(position, 0), last) for position in slots])
