"""Fitting the token scan: one small network a layer, from labels on whole spans of text.

Only the tokens at which a head peaks get a gradient. So a step first finds those without one,
and then runs the network again on just them.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from guardgen.data.examples import Row
from guardgen.detectors.corrections import unit_scale
from guardgen.detectors.tokenscan import TokenScan
from guardgen.runtime.progress import progress_bar
from guardgen.training.activations import Lazy, View
from guardgen.training.balance import balancing_weights
from guardgen.training.dataset import Dataset
from guardgen.training.fitter import Fitted, Fitter

# Shares of the model's depth. Reading stops at the last, so a refusal skips the other blocks.
_DEPTHS = (0.47, 0.56, 0.63)
_REACH = 32
_HIDDEN, _HEADS = 128, 8
_BATCH, _EPOCHS, _MIN_STEPS = 128, 2, 150
_LEARNING_RATE, _WEIGHT_DECAY, _DROPOUT = 3e-3, 0.3, 0.3
_SAFE_WEIGHT = 0.7  # what matters is recall at few false alarms, so a safe span counts for more


@dataclass(frozen=True)
class Bag:
    """One labelled span: an example's index, and the span's place in its cached states."""

    example: int
    tokens: slice
    row: Row
    variant: str


class TokenScanFitter(Fitter):
    @property
    def view(self) -> View:
        depth = len(self.setup.blocks)
        return View(
            "tokens", tuple(sorted({max(0, round(share * depth) - 1) for share in _DEPTHS}))
        )

    def fit(self, data: Dataset) -> Fitted:
        data = data.part("probe", "forest", "validation")
        bags, states = bags_of(data), data.states(self.view)

        def at(layer: int) -> Lazy:
            return Lazy(bags, lambda bag: states[bag.example][bag.tokens, layer])

        unsafe = np.array([bag.row.unsafe for bag in bags])
        weights = balancing_weights([(bag.row, bag.variant) for bag in bags])
        weights *= 2 * np.where(unsafe, 1 - _SAFE_WEIGHT, _SAFE_WEIGHT)
        steps = max(_MIN_STEPS, _EPOCHS * math.ceil(len(bags) / _BATCH))
        layers, seed = self.view.layers, self.setup.seed
        with (
            progress_bar(
                "Fitting the token scan", steps * len(layers), show=self.setup.progress
            ) as advance,
            torch.enable_grad(),
        ):
            networks = [
                fit_network(at(n), unsafe, weights, steps, seed * 1000 + n, advance)
                for n in range(len(layers))
            ]
        arrays = {
            name: torch.stack([network[name] for network in networks]) for name in networks[0]
        }
        arrays |= {"layers": torch.tensor(layers), "reach": torch.tensor(_REACH)}
        return Fitted(
            TokenScan(arrays), {"layers": list(layers), "labelled spans": len(bags), "steps": steps}
        )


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
    unsafe: np.ndarray,
    weights: np.ndarray,
    steps: int,
    seed: int,
    advance: Callable[[float], None],
) -> dict[str, torch.Tensor]:
    """`bags` are `[tokens, width]` each. Returns one layer's arrays."""
    generator = torch.Generator().manual_seed(seed)
    sample = unit_scale(torch.cat([bag[:64] for bag in bags[:: 1 + len(bags) // 1000]]).float())
    network = _Network(sample.mean(0), sample.std(0).clamp(min=1e-3), generator)
    optimiser = torch.optim.AdamW(network.parameters(), _LEARNING_RATE, weight_decay=_WEIGHT_DECAY)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser,
        _LEARNING_RATE,
        steps,
        pct_start=0.1,
        anneal_strategy="linear",
        cycle_momentum=False,
    )
    labels, weight = torch.from_numpy(unsafe).float(), torch.from_numpy(weights).float()
    batches: list[torch.Tensor] = []
    for _ in range(steps):
        batches = batches or list(torch.randperm(len(bags), generator=generator).split(_BATCH))
        batch = batches.pop(0)
        logits = network.bag_logits([bags[n] for n in batch.tolist()])
        loss = functional.binary_cross_entropy_with_logits(logits, labels[batch], weight[batch])
        optimiser.zero_grad()
        torch.autograd.backward(loss)
        optimiser.step()
        schedule.step()
        advance(1)
    return network.export()


class _Network(nn.Module):
    def __init__(
        self, mean: torch.Tensor, deviation: torch.Tensor, generator: torch.Generator
    ) -> None:
        super().__init__()
        self._mean, self._deviation, self._generator = mean, deviation, generator
        self.hidden = nn.utils.skip_init(nn.Linear, len(mean), _HIDDEN)
        self.heads = nn.utils.skip_init(nn.Linear, _HIDDEN, _HEADS)
        for linear in (self.hidden, self.heads):
            for parameter in linear.parameters():
                bound = linear.in_features**-0.5
                nn.init.uniform_(parameter, -bound, bound, generator=generator)

    def bag_logits(self, bags: Sequence[torch.Tensor]) -> torch.Tensor:
        states = unit_scale(torch.cat(list(bags)).float())
        with torch.no_grad():
            weight, bias = self._folded()
            heads = self.heads(functional.gelu(functional.linear(states, weight, bias)))
        peaks, where = _peak_tokens(heads, [len(bag) for bag in bags]).unique(return_inverse=True)
        inputs = (states[peaks] - self._mean) / self._deviation
        kept = torch.rand(inputs.shape, generator=self._generator) >= _DROPOUT
        heads = self.heads(functional.gelu(self.hidden(inputs * kept / (1 - _DROPOUT))))
        return torch.gather(heads, 0, where).mean(1)

    @torch.no_grad()
    def export(self) -> dict[str, torch.Tensor]:
        weight, bias = self._folded()
        heads = {"heads.weight": self.heads.weight.detach(), "heads.bias": self.heads.bias.detach()}
        return {"hidden.weight": weight, "hidden.bias": bias} | heads

    def _folded(self) -> tuple[torch.Tensor, torch.Tensor]:
        weight = self.hidden.weight / self._deviation
        return weight, self.hidden.bias - weight @ self._mean


def _peak_tokens(heads: torch.Tensor, lengths: Sequence[int]) -> torch.Tensor:
    """`[bags, heads]`: where each head peaks within each bag's worst stretch."""
    bag = torch.repeat_interleave(torch.tensor(lengths))
    gaps = _REACH * (bag + 1)  # keep stretches from reaching into the bag before
    places = torch.arange(len(heads)) + gaps
    spaced = heads.new_full((int(places[-1]) + 1, heads.shape[1]), -torch.inf)
    spaced[places] = heads
    logits = functional.max_pool1d(spaced.T, _REACH, stride=1).mean(0)[places - _REACH + 1]
    ends = torch.stack([part.argmax() for part in logits.split(list(lengths))])
    ends += torch.tensor([0, *lengths[:-1]]).cumsum(0)
    starts = places[ends] - _REACH + 1
    stretches = spaced[starts[:, None] + torch.arange(_REACH)]
    return stretches.argmax(1) + (starts - gaps[ends])[:, None]
