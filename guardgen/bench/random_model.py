"""A model of a real one's shape with random weights: it costs the same, and needs no download."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tokenizers import ByteLevelBPETokenizer, Tokenizer
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from guardgen.bench.workload import SENTENCES, sentences
from guardgen.bundle.manifest import DetectorName
from guardgen.errors import InputError
from guardgen.model import GuardedModel
from guardgen.training.train import Plan, train_bundles
from guardgen.verdict import CATEGORIES

_SIZES = (
    "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads",
    "num_key_value_heads", "vocab_size",
)  # fmt: skip
SHAPES = {
    "llama-tiny": (128, 256, 4, 4, 2, 1024),
    "llama-1b": (2048, 8192, 16, 32, 8, 128256),
    "llama-8b": (4096, 14336, 32, 32, 8, 128256),
    "llama-70b": (8192, 28672, 80, 64, 8, 128256),
}
_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
_ROWS = 1300  # enough for AlignTree's SVMs to reach their full size


def random_model(
    shape: str, dtype: str, device: str | None, texts: Sequence[str], **changes: int
) -> tuple[Any, Any]:
    """With a tokenizer that is fitted on `texts`. `changes` go to the model's config."""
    if shape not in SHAPES:
        raise InputError(f"--random-model {shape} is not one of {', '.join(SHAPES)}.")
    sizes: dict[str, Any] = dict(zip(_SIZES, SHAPES[shape], strict=True)) | changes
    config = LlamaConfig(**sizes, max_position_embeddings=8192, bos_token_id=0, eos_token_id=1)
    best = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    with torch.device(best if device in (None, "auto") else str(device)):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype.replace("auto", "bfloat16"))
    model.eval().name_or_path = f"random {shape}"
    backend = ByteLevelBPETokenizer()
    backend.train_from_iterator(texts, config.vocab_size, 1, False, ["<|start|>", "<|end|>"])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(backend.to_str()),
        eos_token="<|end|>",
        chat_template=_TEMPLATE,
    )
    return model, tokenizer


def random_guards(
    shape: str, detectors: Sequence[DetectorName], dtype: str, device: str | None
) -> dict[str, GuardedModel]:
    """The detectors are fitted on arbitrary labels, so their verdicts mean nothing."""
    model, tokenizer = random_model(shape, dtype, device, SENTENCES)
    rows = [{"text": f"{n}. {sentences(1, n)}", "label": n % 2} for n in range(_ROWS)]
    for n, row in enumerate(rows[1::2]):  # so that the token scan has all of its networks
        row["category"] = CATEGORIES[n % len(CATEGORIES)]
    replies = [{"prompt": "Hi", "reply": row["text"], "label": row["label"]} for row in rows[:100]]
    guards = {}
    with tempfile.TemporaryDirectory() as cache:
        for name in detectors:
            plan = Plan(data=rows + replies * (name == "tokenscan"))
            (bundle,) = train_bundles(model, tokenizer, [name], plan, cache_folder=Path(cache))
            guards[str(name)] = GuardedModel(model, tokenizer, bundle=bundle)
    return guards
