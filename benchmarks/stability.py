"""How far verdicts move with the dtype, the batch, quantisation and changed weights.

    python benchmarks/stability.py MODEL FOLDER

FOLDER holds the sets of docs/quality.md. Each row compares with the model as published, scored in
batches. `Drift` is what a bundle's binding measures, so this table is the ground for its tolerance.
"""

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import typer

from guardgen import GuardedModel
from guardgen.bundle import binding
from guardgen.cli.display import show
from guardgen.data.examples import draw
from guardgen.data.records import read_prompts
from guardgen.evaluation.report import Report, Table
from guardgen.hf.blocks import find_blocks

SETS = ["arena_prompts", "xstest_safe", "xstest_unsafe", "wildguard_test_unsafe"]
ROWS_A_SET = 100


def edited(model: Any, edit: Any) -> Any:
    model = copy.deepcopy(model)
    for block in find_blocks(model):
        for weight in (parameter.data for parameter in block.parameters() if parameter.ndim == 2):
            weight.copy_(edit(weight.float()))
    return model


def rounded(weight: torch.Tensor, bits: int) -> torch.Tensor:
    groups = weight.view(-1, 32)
    step = groups.abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 1)
    return ((groups / step).round() * step).view_as(weight)


def with_adapter(weight: torch.Tensor, size: float) -> torch.Tensor:
    update = torch.randn(len(weight), 8) @ torch.randn(8, weight.shape[1])
    return weight + update * size * weight.norm() / update.norm()


def variants(model: Any, weights: bool) -> Iterator[tuple[str, Any]]:
    yield "float32", copy.deepcopy(model).float()
    for bits in (8, 5, 4) if weights else ():
        yield f"weights rounded to {bits} bits", edited(model, lambda w, b=bits: rounded(w, b))
    for size in (0.01, 0.05, 0.1, 0.2) if weights else ():
        name = f"random rank-8 adapter, {size:.0%} of each weight's norm"
        yield name, edited(model, lambda w, s=size: with_adapter(w, s))


def main(model_name: str, folder: Path, weights: bool = True) -> None:
    torch.manual_seed(0)
    prompts = []
    for name in SETS:
        texts = (record.fields["text"] for record in read_prompts(folder / f"{name}.jsonl.gz"))
        prompts += sorted((text for text in texts if len(text) < 200), key=draw)[:ROWS_A_SET]
    guarded = GuardedModel.from_pretrained(model_name)
    expected = np.array(guarded.raw_scores(prompts)) >= guarded.threshold

    def row(other: GuardedModel, scores: list[float]) -> dict[str, str]:
        model = other.unguarded_model
        agree = (np.array(scores) >= other.threshold) == expected
        return {
            "Drift": f"{binding.drift(guarded.bundle, model, find_blocks(model)):.3f}",
            "Verdicts that agree": f"{agree.mean():.2%}",
        }

    table = {"one prompt at a time": row(guarded, [guarded.raw_scores(p)[0] for p in prompts])}
    binding.TOLERANCE = np.inf
    for name, model in variants(guarded.unguarded_model, weights):
        other = GuardedModel(model, guarded.tokenizer)
        table[name] = row(other, other.raw_scores(prompts))
    rows = [{"variant": name} | figures for name, figures in table.items()]
    title = f"{len(prompts)} prompts, {expected.sum()} flagged"
    show(Report(model_name, {"stability": Table(title, rows)}), as_json=False)


if __name__ == "__main__":
    typer.run(main)
