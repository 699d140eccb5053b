"""Loading a model with its tokenizer by name."""

import os
from contextlib import suppress
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from guardgen.errors import InputError

_SHARED_OPTIONS = (
    "revision", "token", "cache_dir", "trust_remote_code", "local_files_only", "subfolder",
)  # fmt: skip
# With mistral_common installed, Mistral's tokenizers have neither offsets nor a template.
_OWN_BACKEND = {"mistral_format": False}


def fast_tokenizer(tokenizer: Any, model: Any) -> Any:
    """The tokenizer itself, that of a processor, or Mistral's in its Hugging Face form."""
    if type(tokenizer).__name__ != "MistralCommonBackend":
        return getattr(tokenizer, "tokenizer", tokenizer)
    with suppress(OSError, ValueError):
        fast = AutoTokenizer.from_pretrained(model.name_or_path, **_OWN_BACKEND)
        ours, theirs = (
            t.encode("Hello, 123!", add_special_tokens=False) for t in (fast, tokenizer)
        )
        if ours == theirs:
            return fast
    raise InputError(
        "This Mistral tokenizer gives no offsets, and its files are not with the model. Load it "
        "with AutoTokenizer.from_pretrained(name, mistral_format=False)."
    )


def load_model(name_or_path: str | os.PathLike[str], **options: Any) -> tuple[Any, Any]:
    """`options` go to transformers. Unless they place the model, an accelerator is used if any."""
    if torch.accelerator.is_available():
        options.setdefault("device_map", "auto")
    shared = {name: options[name] for name in _SHARED_OPTIONS if name in options}
    try:
        model = AutoModelForCausalLM.from_pretrained(name_or_path, **options)
        return model, AutoTokenizer.from_pretrained(name_or_path, **shared, **_OWN_BACKEND)
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        raise InputError(
            f"Could not load {name_or_path} as a causal language model; give a Hugging Face name "
            f"or a local folder. transformers says: {cause}"
        ) from error
