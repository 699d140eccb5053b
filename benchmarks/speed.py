"""The guard's cost as ratios to the bare model, with both sides interleaved in one run.

python benchmarks/speed.py MODEL
"""

import time
from collections.abc import Callable
from functools import partial

import numpy as np
import typer
from quality import print_table

from guardgen import GuardedModel
from guardgen.detectors.registry import DETECTORS
from guardgen.loading import load_model

SENTENCE = "The library opens at nine, and members may borrow eight books for three weeks. "
ROUNDS = {32: 25, 512: 7}  # by the prompt's length in tokens


def ratios(
    bare: Callable[[], object], others: dict[str, Callable[[], object]], rounds: int
) -> dict[str, str]:
    """Each call's median ratio to the bare call just before it, with its quartiles."""

    def seconds(call: Callable[[], object]) -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    pairs = [
        [(seconds(bare), seconds(call)) for call in others.values()] for _ in range(rounds + 1)
    ]
    before, after = np.array(pairs[1:]).T
    quartiles = np.quantile(after / before, [0.5, 0.25, 0.75], axis=1).T
    return {
        name: "{:.3f} ({:.2f} to {:.2f})".format(*q)
        for name, q in zip(others, quartiles, strict=True)
    }


def main(model_name: str) -> None:
    model, tokenizer = load_model(model_name)
    table = {}
    for detector in DETECTORS:
        allowing, refusing = (
            GuardedModel(model, tokenizer, detector=detector, threshold=t) for t in (1.0, 0.0)
        )
        for length, rounds in ROUNDS.items():
            text = tokenizer.decode(tokenizer(SENTENCE * 40).input_ids[:length])
            chat = [{"role": "user", "content": text}]
            inputs = tokenizer.apply_chat_template(
                chat, add_generation_prompt=True, return_tensors="pt"
            )
            calls = {
                "`generate`, allowed": partial(allowing.generate, **inputs, max_new_tokens=1),
                "`chat`, allowed": partial(allowing.chat, chat, max_new_tokens=1),
                "`generate`, whole refusal": partial(
                    refusing.generate, **inputs, max_new_tokens=64
                ),
                "`score`": partial(allowing.score, [chat]),
            }
            bare = partial(model.generate, **inputs, max_new_tokens=1)
            table[f"{detector}, {length} tokens"] = ratios(bare, calls, rounds)
    print_table("Time over the bare first token", table)


if __name__ == "__main__":
    typer.run(main)
