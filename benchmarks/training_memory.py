"""Time, disk and memory of training the token scan on a random model of a real one's shape.

    python benchmarks/training_memory.py llama-8b [--size default] [--blocks N]

`--blocks` makes the model shallower, so that a wide one fits the device.
"""

import resource
import tempfile
import time
from pathlib import Path

import torch
import typer

from guardgen.bench.random_model import random_model
from guardgen.prompts.template import ChatFormat
from guardgen.training.dataset import readings_of
from guardgen.training.train import Plan, train_bundles


def peak_bytes() -> tuple[int, int]:
    """Of this process, which Linux counts in KiB, and of a GPU."""
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return host, torch.cuda.max_memory_allocated() if torch.cuda.is_available() else 0


def main(shape: str, size: str = "default", blocks: int = 0) -> None:
    plan, depth = Plan(size=size), {"num_hidden_layers": blocks} if blocks else {}
    examples = plan.public()
    texts = [message["content"] for example in examples for message in example.messages]
    model, tokenizer = random_model(shape, "auto", None, texts, **depth)
    with tempfile.TemporaryDirectory(dir=".") as cache:
        before, start = peak_bytes(), time.perf_counter()
        train_bundles(
            model, tokenizer, ["tokenscan"], plan, progress=True, cache_folder=Path(cache)
        )
        seconds = time.perf_counter() - start
        cached = sum(file.stat().st_size for file in Path(cache).rglob("*.safetensors"))
    host, device = ((new - old) / 1e9 for new, old in zip(peak_bytes(), before, strict=True))
    chat_format = ChatFormat(tokenizer)
    tokens = sum(len(p) - p.preamble for e in examples for p in readings_of(e, chat_format))
    print(f"{tokens:,} tokens in {seconds:.0f} s, and {cached / tokens:.0f} bytes of cache each")
    print(f"Peak memory beyond the model: {host:.1f} GB on the host, {device:.1f} GB on the GPU")


if __name__ == "__main__":
    typer.run(main)
