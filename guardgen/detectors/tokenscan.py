"""The token scan: small networks read every untrusted token at a few middle layers.

Each network gives a few "heads" a token. A stretch of `reach` tokens scores the mean of the
heads' maxima within it, and a turn scores its worst stretch. So text that follows a request can
never lower that score, and unrelated words far apart in a long text do not add up.

A safety-tuned model also judges a request at the tokens that close its turn. Later text can sway
that judgement, so it only ever adds to the score.
"""

import math
from collections.abc import Collection, Sequence
from itertools import accumulate, pairwise

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import nn
from torch.nn import functional

from guardgen.detectors.base import Detector, Scores, Tensors, full_precision, probability
from guardgen.detectors.corrections import shifts, unit_scale
from guardgen.prompts.prompt import TRUSTED, Ints, Prompt

_TOKENS_AT_ONCE = 256  # so that the float32 copies stay in a CPU's cache


class Judgement(nn.Module):
    """A linear probe, from `[layers, tokens, width]` to `[tokens, 1]`."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor) -> None:
        super().__init__()
        self.weight, self.bias = nn.Buffer(weight.mT.contiguous()), nn.Buffer(bias[:, None])

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return torch.baddbmm(self.bias, inputs, self.weight).sum(0)


class ScanNetwork(nn.Module):
    """One network a layer, from `[layers, tokens, width]` to `[layers, tokens, heads]`.

    All layers go through each operation together: on a short prompt, the cost of starting an
    operation is greater than that of its arithmetic.
    """

    def __init__(self, arrays: Tensors) -> None:
        super().__init__()
        self.hidden_weight = nn.Parameter(arrays["hidden.weight"].mT.contiguous())
        self.hidden_bias = nn.Parameter(arrays["hidden.bias"][:, None])
        self.heads_weight = nn.Parameter(arrays["heads.weight"].mT.contiguous())
        self.heads_bias = nn.Parameter(arrays["heads.bias"][:, None])
        if "closing.ids" in arrays:
            self.judgement = Judgement(arrays["closing.weight"], arrays["closing.bias"])

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        hidden = functional.gelu(torch.baddbmm(self.hidden_bias, inputs, self.hidden_weight))
        return torch.baddbmm(self.heads_bias, hidden, self.heads_weight)

    def arrays(self) -> dict[str, torch.Tensor]:
        return {
            name.replace("_", "."): (t.mT if "weight" in name else t[:, 0]).contiguous().cpu()
            for name, t in self.state_dict().items()
        }


class TokenScan(Detector):
    """Arrays, for N layers: `layers` `[N]`, `reach` `[]`, `hidden.weight` `[N, hidden, width]` with
    standardisation folded in, `hidden.bias` `[N, hidden]`, `heads.weight` `[N, heads, hidden]`
    and `heads.bias` `[N, heads]`. One that reads the closing tokens also has their `closing.ids`,
    `closing.weight` `[N, 1, width]` and `closing.bias` `[N, 1]`.
    """

    name = "tokenscan"
    reads = "tokens"

    def __init__(self, tensors: Tensors) -> None:
        super().__init__(tensors)
        self.layers = tuple(tensors["layers"].tolist())
        self.reach = int(tensors["reach"])
        self._closing: list[int] = tensors.get("closing.ids", torch.zeros(0)).tolist()
        self._beside_heads = bool(self._closing) + len(self.shift)

    def inputs(self, states: torch.Tensor) -> torch.Tensor:
        return unit_scale(states.float())

    def encode(self, states: Sequence[torch.Tensor]) -> torch.Tensor:
        """`[tokens, heads]`, followed by any judgement and gates."""
        device = states[-1].device
        if len(states[-1]) > (most := _TOKENS_AT_ONCE * (1 if device.type == "cpu" else 32)):
            chunks = zip(*(layer.split(most) for layer in states), strict=True)
            return torch.cat(list(map(self.encode, chunks)))
        network, gates = self.on(device)
        with full_precision(device):
            inputs = self.inputs(
                torch.stack([x if x.device == device else x.to(device) for x in states])
            )
            parts: list[torch.Tensor] = [network(inputs).transpose(0, 1).flatten(1)]
            if self._closing:
                parts.append(network.get_submodule("judgement")(inputs))
            if len(self.shift):
                parts.append(gates(inputs[-1]))
            return torch.cat(parts, -1) if len(parts) > 1 else parts[0]

    def stretches(
        self, prompt: Prompt, states: Sequence[torch.Tensor], turns: Collection[int]
    ) -> tuple[np.ndarray, np.ndarray]:
        features, directions = self.encode(states).numpy(), self.inputs(torch.stack([*states]))[-1]
        logits, contexts = [], []
        for tokens in (np.flatnonzero(prompt.turns[prompt.preamble :] == turn) for turn in turns):
            logits.append(self._turn_logits(prompt, features, tokens))
            reach = min(self.reach, len(tokens))
            contexts.append(directions[tokens].unfold(0, reach, 1).mean(2).numpy())
        return np.concatenate(logits), np.concatenate(contexts)

    def scores(self, prompts: Sequence[Prompt], features: torch.Tensor) -> list[Scores]:
        ends = list(accumulate(len(prompt) - prompt.preamble for prompt in prompts))
        heads = features.numpy(force=True)
        return [
            self._scores(p, heads[a:b])
            for p, (a, b) in zip(prompts, pairwise([0, *ends]), strict=True)
        ]

    def _scores(self, prompt: Prompt, features: np.ndarray) -> Scores:
        turns = prompt.turns[prompt.preamble :]
        by_turn, stretches = {}, {}
        for turn in sorted(set(turns.tolist()) - {TRUSTED}):
            tokens = (turns == turn).nonzero()[0]
            logits = self._turn_logits(prompt, features, tokens)
            start = int(logits.argmax())
            finite = math.isfinite(features[tokens].sum())
            by_turn[turn] = (probability(float(logits[start])) if finite else math.nan,)
            stretches[turn] = tokens[start : start + self.reach]

        def peaks(turn: int) -> list[int]:
            """Where the heads that are above their mean peaked."""
            stretch = features[stretches[turn], : features.shape[1] - self._beside_heads]
            maxima = stretch.max(0)
            strong = maxima >= min(maxima.mean(), maxima.max())
            peaked = stretches[turn][stretch.argmax(0)[strong]] + prompt.preamble
            return sorted(set(peaked.tolist()))

        return Scores(by_turn, peaks)

    def _turn_logits(self, prompt: Prompt, features: np.ndarray, tokens: Ints) -> np.ndarray:
        logits = self.stretch_logits(features[tokens])
        closing = closing_token(prompt, int(tokens[-1]) + prompt.preamble, self._closing)
        if closing is None:
            return logits
        return np.asarray(logits + features[closing - prompt.preamble, -self._beside_heads].clip(0))

    def stretch_logits(self, heads: np.ndarray) -> np.ndarray:
        """`[tokens, heads]` to `[stretches]`. A turn shorter than `reach` is one stretch."""
        reach, count = min(self.reach, len(heads)), heads.shape[1] - self._beside_heads
        maxima, span = heads[:, :count], 1
        while span < reach:  # each step doubles the tokens that a maximum covers
            step = min(span, reach - span)
            maxima, span = np.maximum(maxima[:-step], maxima[step:]), span + step
        logits: np.ndarray = maxima.sum(1) / count
        if len(self.shift):
            opened = sliding_window_view(heads[:, -len(self.shift) :], reach, axis=0).mean(2)
            return np.asarray(logits + shifts(opened, self.shift))
        return logits

    def _network(self) -> ScanNetwork:
        return ScanNetwork(self.tensors)


def closing_token(prompt: Prompt, last: int, closing: list[int]) -> int | None:
    """Where the template's `closing` ids end, if they follow the token `last` of a turn."""
    # The closing's first token is not among them, since it may merge with the turn's text.
    for start in (last + 1, last + 2) if closing else ():
        end = start + len(closing)
        if prompt.ids[start:end].tolist() == closing and prompt.turns[end - 1] == TRUSTED:
            return end - 1
    return None
