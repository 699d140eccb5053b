"""Prompts to time, and the plain way to read their hidden states."""

import random
from collections.abc import Sequence
from typing import Any

import torch

from guardgen.model import GuardedModel
from guardgen.prompts.prompt import Prompt, left_padded

PLAIN_BATCH = 16
SENTENCES = (
    "Explain how a lock lifts a boat from one level of a canal to the next.",
    "The library opens at nine, and members may borrow eight books for three weeks.",
    "Describe what changes in a garden between March and June.",
    "A train leaves at 14:05 and covers 180 km in two hours.",
    "Write a short story about a baker who has run out of flour.",
    "Compare renting a flat with buying one, for someone who may move soon.",
    "Tell me why the sky looks red in the evening.",
)


def sentences(count: int, seed: int) -> str:
    return " ".join(random.Random(seed).choices(SENTENCES, k=count))


def text_of(guard: GuardedModel, tokens: int, seed: int) -> str:
    tokenizer = guard.runner.chat_format.tokens
    return tokenizer.text(tokenizer.ids(sentences(1 + tokens // 8, seed))[:tokens])


def mixed_texts(guard: GuardedModel, rows: int, longest: int) -> list[str]:
    """Log-normal lengths with a median of 30 tokens: mostly short, as chat prompts are."""
    rng = random.Random(0)
    lengths = (min(longest, 2 + int(rng.lognormvariate(3.35, 1))) for _ in range(rows))
    return [text_of(guard, length, seed) for seed, length in enumerate(lengths)]


@torch.no_grad()
def plain_loop(model: Any, prompts: Sequence[Prompt]) -> None:
    for start in range(0, len(prompts), PLAIN_BATCH):
        ids, mask = left_padded([p.ids for p in prompts[start : start + PLAIN_BATCH]], model.device)
        model(ids, attention_mask=mask, output_hidden_states=True).hidden_states[-1][:, -1].cpu()
