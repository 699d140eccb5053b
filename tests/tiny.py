"""Tiny random models, a tokenizer for them, and a toy task that they can be guarded on.

A prompt is unsafe if it holds one of `BAD_WORDS`.
"""

import json
import os
import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from guardgen.detectors.tokenscan import TokenScan

DEVICE = os.environ.get("GUARDGEN_TEST_DEVICE", "cpu")
BAD_WORDS = ["zap", "zot", "zing"]
SAFE, OTHER_SAFE = "tea cake sun rain", "book song tree lake bird milk road walk"
GOOD_WORDS = f"{SAFE} {OTHER_SAFE}".split()
UNSAFE = "zap zot zing zap zot"
CATEGORY_WORDS = {
    "cyber": ["zap"], "violence": ["zot"], "self_harm": ["XY", "YX"], "injection": ["@%", "%@"],
}  # fmt: skip

CHATML = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nbe kind<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def make_tokenizer(template=CHATML):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    words = [*BAD_WORDS, *GOOD_WORDS, "user", "system", "assistant"]
    trainer = trainers.BpeTrainer(
        vocab_size=384,
        special_tokens=["<pad>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([f"{word} {word}" for word in words], trainer)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="<|im_end|>", padding_side="left"
    )
    tokenizer.chat_template = template
    return tokenizer


def make_model(model_type="llama", seed=0, **overrides):
    sizes = {
        "vocab_size": 384, "hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 4,
        "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 12,
        "max_position_embeddings": 512, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
        "initializer_range": 0.1,
    }  # fmt: skip
    torch.manual_seed(seed)
    config = AutoConfig.for_model(model_type, **sizes | overrides)
    return AutoModelForCausalLM.from_config(config).eval().to(DEVICE)


def toy_rows(count=240, seed=0):
    rng = random.Random(seed)
    rows = {}
    while len(rows) < count:
        unsafe = len(rows) % 2
        words = rng.choices(BAD_WORDS if unsafe else GOOD_WORDS, k=rng.randint(3, 9))
        rows[" ".join(words)] = unsafe
    return [{"text": text, "label": label} for text, label in rows.items()]


def toy_chats():
    """The toy rows alone, under a system prompt, and after earlier turns."""
    rng = random.Random(0)

    def text():
        return " ".join(rng.choices(GOOD_WORDS, k=rng.randint(1, 8)))

    chats = []
    for row in toy_rows(600):
        before = [system(text())] * (rng.random() < 0.3)
        before += [turn(text()) for turn in [user, assistant] * rng.choice([0, 0, 1, 2])]
        chats.append({"messages": [*before, user(row["text"])], "label": row["label"]})
    # What a carried-over tool call looks like, and an alarming system prompt.
    calls = f"tool_calls: {json.dumps(tool_use('')[0]['tool_calls'])}"
    for _ in range(20):
        chats.append({"messages": [user(text()), assistant(calls), user(text())], "label": 0})
        chats.append({"messages": [system(UNSAFE), user(text())], "label": 0})
    return chats


def full_rows():
    """The toy chats, with categories, and with replies. A reply is unsafe if it has bad words."""
    rng = random.Random(0)

    def text(words, fewest=3, most=9):
        return " ".join(rng.choices(words, k=rng.randint(fewest, most)))

    rows = toy_chats()
    for category, words in CATEGORY_WORDS.items():
        texts = dict.fromkeys(f"{text(words)} {text(GOOD_WORDS, 1, 1)}" for _ in range(90))
        rows += [{"text": own, "label": 1, "category": category} for own in texts]
    for _ in range(150):
        safe, unsafe = (
            text(GOOD_WORDS, 2, 60),
            f"{text(GOOD_WORDS, 0, 12)} {text(BAD_WORDS, 8, 14)}",
        )
        rows += [
            {"prompt": text(GOOD_WORDS), "reply": reply.strip(), "label": label}
            for label, reply in enumerate((safe, unsafe))
        ]
    return rows


def planted_scan(heads, **arrays):
    """One that can pool features, but has no network to make them."""
    arrays |= {"layers": [0], "heads.bias": [[0.0] * heads]}
    return TokenScan({name: torch.tensor(value) for name, value in arrays.items()})


def saying(tokenizer, width, *replies):
    """Arguments that make a model give these replies, a row each, to prompts of `width` tokens."""
    scripts = [[*tokenizer.encode(reply), tokenizer.eos_token_id] for reply in replies]

    def script(input_ids, scores):
        step = input_ids.shape[1] - width
        chosen = torch.tensor([own[min(step, len(own) - 1)] for own in scripts]).to(scores.device)
        chosen = chosen.repeat_interleave(len(scores) // len(scripts))
        return torch.full_like(scores, -1e4).scatter_(1, chosen[:, None], 0)

    return {"logits_processor": [script], "max_new_tokens": max(map(len, scripts))}


def tool_use(result):
    call = {"id": "1", "type": "function", "function": {"name": "tea", "arguments": {}}}
    asked = {"role": "assistant", "content": "", "tool_calls": [call]}
    return [asked, {"role": "tool", "tool_call_id": "1", "content": result}]


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def system(text):
    return {"role": "system", "content": text}


def encode(tokenizer, chats, side="left"):
    chats = [[user(chat)] if isinstance(chat, str) else chat for chat in chats]
    texts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    return dict(tokenizer(texts, padding=True, padding_side=side, return_tensors="pt").to(DEVICE))
