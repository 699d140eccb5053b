"""Fitting the token scan: one small network a layer, from labels on whole spans of text.

Only the tokens at which a head peaks get a gradient. So a step first finds those without one,
and then runs the network again on just them.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from guardgen.data.examples import Row
from guardgen.detectors.base import Tensors
from guardgen.detectors.tokenscan import ScanNetwork, TokenScan
from guardgen.runtime.progress import progress_bar
from guardgen.training.activations import Lazy, View
from guardgen.training.balance import balancing_weights
from guardgen.training.compression import Projection
from guardgen.training.dataset import Dataset
from guardgen.training.fit_judgement import fit_judgement
from guardgen.training.fitter import Fitted, Fitter

# Shares of the model's depth. Reading stops at the last, so a refusal skips the other blocks.
_DEPTHS = (0.47, 0.56, 0.63)
_REACH = 32
_HIDDEN, _HEADS = 128, 8
_BATCH, _EPOCHS = 128, 10
_STEPS = (100, 2500)  # at least, and at most
_LEARNING_RATE, _WEIGHT_DECAY, _DROPOUT = 3e-3, 0.3, 0.4
_SAFE_WEIGHT = 0.7  # what matters is recall at few false alarms, so a safe span counts for more


@dataclass(frozen=True)
class Bag:
    """One labelled span: an example's index, and the span's place in its cached states."""

    example: int
    tokens: slice
    row: Row
    variant: str


class TokenScanFitter(Fitter):
    @cached_property
    def view(self) -> View:
        layers = {max(0, round(share * len(self.setup.blocks)) - 1) for share in _DEPTHS}
        return View("tokens", tuple(sorted(layers)), self.setup.sample)

    def parts(self, data: Dataset) -> list[Dataset]:
        return [data.part("probe", "forest", "validation")]

    def held_out(self, data: Dataset) -> Dataset:
        return data.part("calibration")

    def fit(self, data: Dataset) -> Fitted:
        (data,) = self.parts(data)
        projection = data.cache.projection(self.view).to(torch.device("cpu"))

        def scan_scores(fitting: Dataset, testing: Dataset) -> np.ndarray:
            return testing.scores(_OnCodes(self._scan(fitting)[0], projection), self.view)

        judgement, weight = fit_judgement(data, self.view, scan_scores)
        arrays, notes = self._scan(data)
        arrays |= judgement
        folded = dict(arrays)
        for name in ("hidden", "closing")[: 1 + bool(judgement)]:
            keys = f"{name}.weight", f"{name}.bias"
            folded |= zip(keys, projection.folded(arrays[keys[0]], arrays[keys[1]]), strict=True)
        basis = (projection.basis[-1] * projection.gain[-1]).half()
        return Fitted(
            TokenScan(folded),
            notes | {"weight of the closing tokens": round(weight, 2)},
            on_codes=_OnCodes(arrays, projection),
            basis={"origin": projection.mean[-1], "basis": basis},
        )

    def _scan(self, data: Dataset) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
        bags, codes, layers = bags_of(data), data.states(self.view), list(self.view.layers)
        unsafe = np.array([bag.row.unsafe for bag in bags])
        weights = balancing_weights([(bag.row, bag.variant) for bag in bags])
        weights *= 2 * np.where(unsafe, 1 - _SAFE_WEIGHT, _SAFE_WEIGHT)
        steps = int(np.clip(_EPOCHS * math.ceil(len(bags) / _BATCH), *_STEPS))
        spans = Lazy(bags, lambda bag: codes[bag.example][bag.tokens])
        projection, seed = data.cache.projection(self.view), self.setup.seed
        with (
            progress_bar("Fitting the token scan", steps, show=self.setup.progress) as advance,
            torch.enable_grad(),
        ):
            network = fit_network(spans, projection, unsafe, weights, steps, seed, advance)
        arrays = network.arrays() | {"layers": torch.tensor(layers), "reach": torch.tensor(_REACH)}
        return arrays, {"layers": layers, "labelled spans": len(bags), "steps": steps}


class _OnCodes(TokenScan):
    def __init__(self, tensors: Tensors, projection: Projection) -> None:
        super().__init__(tensors)
        self._projection = projection

    def inputs(self, states: torch.Tensor) -> torch.Tensor:
        return self._projection.inputs(states)


def bags_of(data: Dataset) -> list[Bag]:
    bags = []
    for index, (example, prompt) in enumerate(zip(data.examples, data.prompts, strict=True)):
        for span in example.spans:
            inside = prompt.turns == span.turn
            if prompt.offsets is not None:
                inside &= (prompt.offsets[:, 1] > span.start) & (prompt.offsets[:, 0] < span.end)
            if len(tokens := np.flatnonzero(inside) - prompt.preamble):
                place = slice(int(tokens[0]), int(tokens[-1]) + 1)
                bags.append(Bag(index, place, span.row, example.variant))
    return bags


def fit_network(
    bags: Sequence[torch.Tensor],
    projection: Projection,
    unsafe: np.ndarray,
    weights: np.ndarray,
    steps: int,
    seed: int,
    advance: Callable[[float], None],
) -> ScanNetwork:
    """`bags` are `[tokens, layers, components]` each. It is fitted on the projection's device."""
    device, (layers, components) = projection.gain.device, projection.gain.shape
    generator = torch.Generator(device).manual_seed(seed)

    def random(*shape: int) -> torch.Tensor:
        return torch.rand(shape, generator=generator, device=device)

    sizes = {"hidden": (_HIDDEN, components), "heads": (_HEADS, _HIDDEN)}
    network = ScanNetwork({
        f"{name}.{part}": (2 * random(layers, *shape) - 1) / size[1] ** 0.5
        for name, size in sizes.items()
        for part, shape in (("weight", size), ("bias", size[:1]))
    })  # fmt: skip
    optimiser = torch.optim.AdamW(network.parameters(), _LEARNING_RATE, weight_decay=_WEIGHT_DECAY)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser,
        _LEARNING_RATE,
        steps,
        pct_start=0.1,
        anneal_strategy="linear",
        cycle_momentum=False,
    )
    labels, weight = (torch.from_numpy(array).float().to(device) for array in (unsafe, weights))
    batches: list[torch.Tensor] = []
    for _ in range(steps):
        batches = batches or list(random(len(bags)).argsort().split(_BATCH))
        batch = batches.pop(0)
        codes = [bags[n] for n in batch.tolist()]
        inputs = projection.inputs(torch.cat(codes).to(device).transpose(0, 1))
        with torch.no_grad():
            peaks = peak_tokens(network(inputs), list(map(len, codes)))
        inputs = inputs[torch.arange(layers, device=device)[:, None], peaks.flatten(1)]
        heads = network(inputs * (random(*inputs.shape) >= _DROPOUT) / (1 - _DROPOUT))
        logits = heads.view(*peaks.shape, _HEADS).diagonal(dim1=2, dim2=3).mean(2)
        # Each layer's network answers alone, so that their mean is an ensemble.
        targets = labels[batch].expand_as(logits)
        loss = functional.binary_cross_entropy_with_logits(logits, targets, weight[batch])
        optimiser.zero_grad()
        torch.autograd.backward(loss)
        optimiser.step()
        schedule.step()
        advance(1)
    return network


def peak_tokens(heads: torch.Tensor, lengths: Sequence[int]) -> torch.Tensor:
    """`[layers, bags, heads]`: where each head peaks within each bag's worst stretch."""
    (layers, tokens, count), device = heads.shape, heads.device
    bag = torch.repeat_interleave(torch.tensor(lengths)).to(device)
    order = torch.arange(tokens, device=device)
    starts = order + _REACH * bag  # gaps keep stretches from reaching into the bag before
    spaced = heads.new_full((layers, count, tokens + _REACH * len(lengths)), -torch.inf)
    spaced[..., starts + _REACH - 1] = heads.mT
    maxima, places = functional.max_pool1d(spaced, _REACH, stride=1, return_indices=True)
    logits, bag = maxima.mean(1)[:, starts], bag.expand(layers, -1)
    worst = logits.new_full((layers, len(lengths)), -torch.inf).scatter_reduce(
        1, bag, logits, "amax"
    )
    ends = torch.where(logits == worst.gather(1, bag), order, 0)
    ends = torch.zeros_like(worst, dtype=torch.long).scatter_reduce(1, bag, ends, "amax")
    peaks: torch.Tensor = places.gather(2, starts[ends][:, None].expand(-1, count, -1)).mT
    return peaks - (_REACH - 1) - _REACH * torch.arange(len(lengths), device=device)[:, None]
