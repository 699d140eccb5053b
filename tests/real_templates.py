"""Tokenizers with the chat templates that users run.

Two real ones download. The others are tiny, with a template and control tokens from the folder in
GUARDGEN_TEST_TEMPLATES, and are left out without it.
"""

import json
import os
from functools import cache
from pathlib import Path

from tiny import make_tokenizer
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer

_BESIDE = Path(__file__).parents[2] / "shared" / "templates"
FOLDER = Path(os.environ.get("GUARDGEN_TEST_TEMPLATES") or _BESIDE)
REAL = ["allenai/OLMo-2-0425-1B-Instruct", "HuggingFaceTB/SmolLM3-3B"]
SMALL = ["HuggingFaceTB/SmolLM2-135M-Instruct"]
TINY = sorted(path.stem for path in FOLDER.glob("*.jinja"))
EVERY = REAL + SMALL + TINY


@cache
def tokenizer_of(name):
    if "/" in name:
        return AutoTokenizer.from_pretrained(name)
    tokens = json.loads((FOLDER / "tokens.json").read_text("utf-8"))[name]
    tokenizer = make_tokenizer((FOLDER / f"{name}.jinja").read_text("utf-8"))
    bos, eos, *others = tokens["special"]
    tokenizer.add_special_tokens({"bos_token": bos, "eos_token": eos})
    tokenizer.add_tokens(others, special_tokens=True)
    tokenizer.add_tokens(tokens["added_but_not_special"])
    if tokens["adds_bos"]:
        tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
            f"{bos} $A", special_tokens=[(bos, tokenizer.bos_token_id)]
        )
    return tokenizer
