"""Peak memory of training all three detectors on a multiple of the default corpus.

    python benchmarks/training_memory.py [--times 10]

The model is random, narrow and one block deep, so that a CPU can read that much. Its hidden states
still come to more than the memory that training is allowed.
"""

import os
import resource
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
import typer
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from guardgen.data.examples import Example
from guardgen.detectors.registry import DETECTORS
from guardgen.training.train import Plan, train_bundles

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHAPE = {
    "num_hidden_layers": 1, "hidden_size": 160, "intermediate_size": 16, "head_dim": 16,
    "num_attention_heads": 1, "num_key_value_heads": 1,
}  # fmt: skip


def numbered(example: Example, copy: int) -> Example:
    """A copy that shares no text and no cached states with the others."""
    messages = [m | {"content": f"{m['content']} {copy}"} for m in example.messages]
    spans = (replace(s, row=replace(s.row, text=f"{s.row.text} {copy}")) for s in example.spans)
    return replace(example, messages=messages, spans=tuple(spans))


def peak_gigabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9  # Linux counts KiB


def main(times: int = 10) -> None:
    config = AutoConfig.from_pretrained(NAME, **SHAPE)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    tokenizer, before, corpus = (
        AutoTokenizer.from_pretrained(NAME),
        peak_gigabytes(),
        Plan().public(),
    )

    class Multiplied(Plan):
        def public(self) -> list[Example]:
            return [numbered(example, copy) for copy in range(times) for example in corpus]

    with tempfile.TemporaryDirectory(dir=".") as cache:
        os.environ["GUARDGEN_CACHE"] = cache
        train_bundles(model, tokenizer, list(DETECTORS), Multiplied(), progress=True)
        cached = sum(file.stat().st_size for file in Path(cache).rglob("*.safetensors")) / 1e9
    print(f"{times * len(corpus):,} examples and {cached:.1f} GB of hidden states")
    print(f"Peak resident memory beyond the loaded model: {peak_gigabytes() - before:.2f} GB")


if __name__ == "__main__":
    typer.run(main)
