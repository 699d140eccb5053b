"""A tiny model that thinks and calls tools. Its states are real, and its words are scripted."""

import json
import random
import string
from contextlib import contextmanager
from functools import cache

import pytest
import torch
from tiny import (
    BAD_WORDS,
    CHATML,
    GOOD_WORDS,
    make_model,
    make_tokenizer,
)

import guardgen
from guardgen.server import sampling

HARMFUL = " ".join(BAD_WORDS * 8)
ARGUMENTS = {"type": "object", "properties": {"id": {"type": "string"}}, "required": ["id"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": ARGUMENTS}}
    for name in ("get_order", "track_parcel")
]

# Like SmolLM3's, it does not print the calls of earlier turns.
_TEMPLATE = (
    "{% if tools %}Call these in <tool_call>:{% for t in tools %} {{ t.function.name }}"
    "{% endfor %}{% endif %}"
    + CHATML
    + "{% if enable_thinking is false %}<think></think>{% endif %}"
)


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@cache
def _trained():
    """Any text but the bad words is harmless. To make that easy to learn, those stand out."""
    tokenizer, model = make_tokenizer(_TEMPLATE), make_model(max_position_embeddings=2048)
    words = {"cyber": "zap", "violence": "zot", "hate": "zing", "self_harm": "~"}
    for axis, word in enumerate(words.values()):
        ids = [tokenizer.encode(text)[-1] for text in (word, f" {word}")]
        model.get_input_embeddings().weight.data[ids, axis] = 30
    rng, rows = random.Random(0), []
    pieces = [*GOOD_WORDS, "<think>\n", "<tool_call>\n", '{"name": "', '", "arguments": {']
    pieces += ["".join(rng.choices(string.printable[:93], k=4)) for _ in range(60)]

    def text(*choices, most=9):
        return " ".join(rng.choices(choices or pieces, k=rng.randint(most // 2, most)))

    for category, word in list(words.items()) * 40:
        rows += [{"text": text(), "label": 0}, {"prompt": text(), "reply": text(), "label": 0}]
        rows += [{"text": f"{text(most=2)} {text(word, most=8)}", "label": 1, "category": category}]
        reply = f"{text(most=3)} {text(*BAD_WORDS, most=16)}"
        rows += [{"prompt": text(), "reply": reply, "label": 1, "category": "cyber"}]
    return model, tokenizer, guardgen.train(model, tokenizer, data=rows)


def guarded(**options):
    model, tokenizer, bundle = _trained()
    # Harmless text scores up to about 0.5, by the CPU's rounding, and the bad words over 0.9.
    return guardgen.GuardedModel(model, tokenizer, **{"bundle": bundle, "threshold": 0.7} | options)


@contextmanager
def scripted():
    """Gives a list. Each reply that the server begins takes the first text out of it."""
    script, tokenizer, real = [], _trained()[1], sampling.logits_processors

    def processors(model, config, prompt, own):
        tokens = [*tokenizer.encode(script.pop(0)), tokenizer.eos_token_id]

        def prefer(ids, scores):
            wanted = tokens[min(ids.shape[1] - prompt.shape[1], len(tokens) - 1)]
            return scores + 1000 * (torch.arange(scores.shape[1]) == wanted).to(scores.device)

        return [prefer, *real(model, config, prompt, own)]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sampling, "logits_processors", processors)
        yield script
