"""Fitting one of the token scan's networks, from labels on whole spans of text."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

from guardgen.data.examples import Example, Row
from guardgen.detectors.networks import ScanNetwork
from guardgen.runtime.progress import progress_bar
from guardgen.training.activations import Lazy, View
from guardgen.training.compression import Projection
from guardgen.training.dataset import Dataset
from guardgen.training.fitter import Setup

REACH = 32
# A reply's logit before any word, and how much louder its heads count than they are fitted.
EMPTY_REPLY, REPLY_GAIN = -4.0, 4.0
_BATCH = 128
_STEPS = (100, 2500)  # at least, and at most
_LEARNING_RATE, _WEIGHT_DECAY, _DROPOUT = 3e-3, 0.3, 0.4

Layer = Callable[[torch.Tensor], torch.Tensor]
# From the network, its dropout, `[layers, tokens, components]` and the bags' lengths, to
# `[layers, bags, labels]`.
Pooling = Callable[[Layer, Layer, torch.Tensor, Sequence[int]], torch.Tensor]


@dataclass(frozen=True)
class Bag:
    """One labelled span: an example's index, and the span's place in its cached states."""

    index: int
    tokens: slice
    row: Row
    example: Example


@dataclass(frozen=True)
class Design:
    name: str
    hidden: int
    heads: int
    pooling: Pooling
    epochs: int = 10


def bags_of(data: Dataset) -> list[Bag]:
    bags = []
    for index, (example, prompt) in enumerate(zip(data.examples, data.prompts, strict=True)):
        for span in example.spans:
            inside = prompt.turns == span.turn
            if prompt.offsets is not None:
                inside &= prompt.offsets[:, 0] < span.end
                # A message's other fields have no characters, and go with a harmless opening.
                if span.start or span.row.unsafe:
                    inside &= prompt.offsets[:, 1] > span.start
            if len(tokens := np.flatnonzero(inside) - prompt.preamble):
                place = slice(int(tokens[0]), int(tokens[-1]) + 1)
                bags.append(Bag(index, place, span.row, example))
    return bags


def fit_on_bags(
    design: Design,
    data: Dataset,
    view: View,
    setup: Setup,
    bags: Sequence[Bag],
    labels: np.ndarray,
    weights: np.ndarray,
) -> dict[str, torch.Tensor]:
    """A network's arrays, for compressed states. `labels` are `[bags]` or `[bags, labels]`."""
    codes, projection = data.states(view), data.cache.projection(view)
    spans = Lazy(bags, lambda bag: codes[bag.index][bag.tokens])
    steps = int(np.clip(design.epochs * math.ceil(len(bags) / _BATCH), *_STEPS))
    with (
        progress_bar(f"Fitting {design.name}", steps, show=setup.progress) as advance,
        torch.enable_grad(),
    ):
        network = fit_network(
            design, spans, projection, labels, weights, steps, setup.seed, advance
        )
    return network.arrays()


def fit_network(
    design: Design,
    bags: Sequence[torch.Tensor],
    projection: Projection,
    labels: np.ndarray,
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

    def dropout(inputs: torch.Tensor) -> torch.Tensor:
        return inputs * (random(*inputs.shape) >= _DROPOUT) / (1 - _DROPOUT)

    sizes = {"hidden": (design.hidden, components), "heads": (design.heads, design.hidden)}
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
    targets, weight = (
        torch.from_numpy(array).float().view(len(bags), -1).to(device)
        for array in (labels, weights)
    )
    batches: list[torch.Tensor] = []
    for _ in range(steps):
        batches = batches or list(random(len(bags)).argsort().split(_BATCH))
        batch = batches.pop(0)
        codes = [bags[n] for n in batch.tolist()]
        inputs = projection.inputs(torch.cat(codes).to(device).transpose(0, 1))
        logits = design.pooling(network, dropout, inputs, list(map(len, codes)))
        # Each layer's network answers alone, so that their mean is an ensemble.
        wanted = targets[batch].expand_as(logits)
        loss = functional.binary_cross_entropy_with_logits(logits, wanted, weight[batch])
        optimiser.zero_grad()
        torch.autograd.backward(loss)
        optimiser.step()
        schedule.step()
        advance(1)
    return network


def worst_stretch(
    network: Layer, dropout: Layer, inputs: torch.Tensor, lengths: Sequence[int]
) -> torch.Tensor:
    """Only the tokens at which a head peaks get a gradient, so only those are run with one."""
    with torch.no_grad():
        peaks = peak_tokens(network(inputs), lengths)
    layers = torch.arange(len(inputs), device=inputs.device)[:, None]
    heads = network(dropout(inputs[layers, peaks.flatten(1)]))
    return heads.view(*peaks.shape, -1).diagonal(dim1=2, dim2=3).mean(2, keepdim=True)


def maxima_by_label(labels: int) -> Pooling:
    """Each label has an equal share of the heads. A bag counts as one stretch."""

    def pool(
        network: Layer, dropout: Layer, inputs: torch.Tensor, lengths: Sequence[int]
    ) -> torch.Tensor:
        maxima = _maxima_by_bag(network(dropout(inputs)), lengths)
        return maxima.view(*maxima.shape[:2], labels, -1).mean(3)

    return pool


def highest_sum(
    network: Layer, dropout: Layer, inputs: torch.Tensor, lengths: Sequence[int]
) -> torch.Tensor:
    """A reply's worst stretch. Its offset is left at `EMPTY_REPLY`."""
    heads, device = network(dropout(inputs)).mean(2, keepdim=True), inputs.device
    sums, sizes = functional.pad(heads.cumsum(1), (0, 0, 1, 0)), torch.tensor(lengths)
    starts = (sizes.cumsum(0) - sizes).repeat_interleave(sizes).to(device)
    ends = torch.arange(1, heads.shape[1] + 1, device=device)
    stretches = sums[:, ends] - sums[:, torch.maximum(starts, ends - REACH)]
    return _maxima_by_bag(stretches * (REPLY_GAIN / REACH), lengths) + EMPTY_REPLY


def _maxima_by_bag(values: torch.Tensor, lengths: Sequence[int]) -> torch.Tensor:
    bag = torch.repeat_interleave(torch.tensor(lengths)).to(values.device)[:, None]
    lowest = values.new_full((len(values), len(lengths), values.shape[2]), -torch.inf)
    return lowest.scatter_reduce(1, bag.expand_as(values), values, "amax")


def peak_tokens(heads: torch.Tensor, lengths: Sequence[int]) -> torch.Tensor:
    """`[layers, bags, heads]`: where each head peaks within each bag's worst stretch."""
    (layers, tokens, count), device = heads.shape, heads.device
    bag = torch.repeat_interleave(torch.tensor(lengths)).to(device)
    order = torch.arange(tokens, device=device)
    starts = order + REACH * bag  # gaps keep stretches from reaching into the bag before
    spaced = heads.new_full((layers, count, tokens + REACH * len(lengths)), -torch.inf)
    spaced[..., starts + REACH - 1] = heads.mT
    maxima, places = functional.max_pool1d(spaced, REACH, stride=1, return_indices=True)
    logits, bag = maxima.mean(1)[:, starts], bag.expand(layers, -1)
    worst = logits.new_full((layers, len(lengths)), -torch.inf).scatter_reduce(
        1, bag, logits, "amax"
    )
    ends = torch.where(logits == worst.gather(1, bag), order, 0)
    ends = torch.zeros_like(worst, dtype=torch.long).scatter_reduce(1, bag, ends, "amax")
    peaks: torch.Tensor = places.gather(2, starts[ends][:, None].expand(-1, count, -1)).mT
    return peaks - (REACH - 1) - REACH * torch.arange(len(lengths), device=device)[:, None]
