"""The token scan: small networks read every untrusted token at a few middle layers.

Each network gives a few "heads" a token. A stretch of `reach` tokens scores the mean of the
heads' maxima within it, and a turn scores its worst stretch. So text that follows a request can
never lower that score, and unrelated words far apart in a long text do not add up.

A safety-tuned model also judges a request at the tokens that close its turn. Later text can sway
that judgement, so it only ever adds to the score.

One network says how harmful a stretch is, and another names the harm: the likeliest category gets
the whole score, so naming costs no recall. Injection and crisis messages have their own networks.
"""

import math
from collections.abc import Callable, Collection, Sequence
from itertools import accumulate, pairwise

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from guardgen.detectors.base import Detector, Scores, Tensors, full_precision, probability
from guardgen.detectors.corrections import own_names, unit_scale
from guardgen.detectors.networks import ScanNetwork, side_by_side
from guardgen.prompts.prompt import TRUSTED, Ints, Prompt
from guardgen.verdict import HARMS, INJECTION, OTHER, SELF_HARM

# The prefixes of the arrays of the networks beside the one for harm.
NAMING = "naming."
SPECIALISTS = {"crisis.": SELF_HARM, "injection.": INJECTION}

_TOKENS_AT_ONCE = 256  # so that the float32 copies stay in a CPU's cache
_NEVER = -30.0  # the logit of a category that no network speaks for


class TokenScan(Detector):
    """Arrays, for N layers: `layers` `[N]`, `reach` `[]`, `hidden.weight` `[N, hidden, width]` with
    standardisation folded in, `hidden.bias` `[N, hidden]`, `heads.weight` `[N, heads, hidden]`
    and `heads.bias` `[N, heads]`. One that reads the closing tokens also has their `closing.ids`,
    `closing.weight` `[N, 1, width]` and `closing.bias` `[N, 1]`.

    Each further network has those four arrays under its prefix. The naming network's heads are
    shared equally among `naming.categories`, which are indices of `HARMS`.
    """

    name = "tokenscan"
    reads = "tokens"

    def __init__(self, tensors: Tensors) -> None:
        super().__init__(tensors)
        self.layers = tuple(tensors["layers"].tolist())
        self.reach = int(tensors["reach"])
        self._closing: list[int] = tensors.get("closing.ids", torch.zeros(0)).tolist()
        self._prefixes = [p for p in ("", *SPECIALISTS, NAMING) if f"{p}heads.bias" in tensors]
        named = [HARMS[n] for n in tensors.get(f"{NAMING}categories", torch.zeros(0)).tolist()]
        special = [SPECIALISTS[prefix] for prefix in self._prefixes if prefix in SPECIALISTS]
        self._own = own_names(tensors)
        self.harms = tuple(named or [OTHER])
        self.outputs = tuple(dict.fromkeys([*self.harms, *special, *self._own]))
        self._special = [self.outputs.index(category) for category in special]
        # A signal is what one group of heads says: harm, each specialist, and then each name.
        groups = [len(named) if prefix == NAMING else 1 for prefix in self._prefixes]
        heads = [tensors[f"{prefix}heads.bias"].shape[1] for prefix in self._prefixes]
        sizes = np.repeat(np.array(heads) // groups, groups)
        self._signal_of = np.tile(np.repeat(np.arange(len(sizes)), sizes), len(self.layers))
        member = self._signal_of[:, None] == np.arange(len(sizes))
        self._means = (member / member.sum(0)).astype(np.float32)
        self._heads = len(self._signal_of)
        self._gates = len(self.shift) + len(self._own)
        self.inputs: Callable[[torch.Tensor], torch.Tensor] = _directions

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
            if self._gates:
                parts.append(gates(inputs[-1]))
            return torch.cat(parts, -1) if len(parts) > 1 else parts[0]

    def stretches(
        self, prompt: Prompt, states: Sequence[torch.Tensor], turns: Collection[int]
    ) -> tuple[np.ndarray, np.ndarray]:
        features, directions = (
            self.encode(states).numpy(),
            self.inputs(states[-1][None])[-1].numpy(),
        )
        scanned = prompt.turns[prompt.preamble :]
        each = [np.flatnonzero(scanned == turn) for turn in turns]
        contexts = [self._mean_within(directions[tokens]) for tokens in each]
        return self._logits(prompt, features, each)[0], np.concatenate(contexts)

    def scores(self, prompts: Sequence[Prompt], features: torch.Tensor) -> list[Scores]:
        ends = list(accumulate(len(prompt) - prompt.preamble for prompt in prompts))
        heads = features.numpy(force=True)
        return [
            self.scores_of(p, heads[a:b])
            for p, (a, b) in zip(prompts, pairwise([0, *ends]), strict=True)
        ]

    def scores_of(self, prompt: Prompt, features: np.ndarray) -> Scores:
        tokens_of = _tokens_by_turn(prompt.turns[prompt.preamble :])
        by_turn = {turn: [math.nan] * len(self.outputs) for turn in tokens_of}
        if not math.isfinite(features.sum()):
            tokens_of = {n: at for n, at in tokens_of.items() if math.isfinite(features[at].sum())}
        if not tokens_of:
            return Scores(by_turn)
        all_logits, bounds = self._logits(prompt, features, list(tokens_of.values()))
        worst = np.maximum.reduceat(all_logits, bounds[:-1]).tolist()
        by_turn.update(zip(tokens_of, (list(map(probability, own)) for own in worst), strict=True))

        def peaks(turn: int, output: int) -> list[int]:
            if turn not in tokens_of:
                return []
            tokens, index = tokens_of[turn], list(tokens_of).index(turn)
            logits = all_logits[bounds[index] : bounds[index + 1]]
            stretch = self._stretch(tokens, int(logits[:, output].argmax()))
            blamed = stretch[self._blamed(features[stretch], output)]
            return sorted(set((blamed + prompt.preamble).tolist()))

        return Scores(by_turn, peaks)

    def stretch_logits(
        self, turns: Sequence[np.ndarray], judgements: Sequence[float]
    ) -> tuple[np.ndarray, list[int]]:
        """From each turn's `[tokens, features]`: `[stretches, outputs]`, and the turns' bounds."""
        each = [self._signals(turn[:, : self._heads]) for turn in turns]
        signals, counts = np.concatenate(each, dtype=np.float64), list(map(len, each))
        signals[:, 0] += np.repeat(judgements, counts)
        gates = None
        if self._gates:
            gates = np.concatenate([self._mean_within(turn[:, -self._gates :]) for turn in turns])
        return self._by_category(signals, gates), [0, *accumulate(counts)]

    def _logits(
        self, prompt: Prompt, features: np.ndarray, turns: Sequence[Ints]
    ) -> tuple[np.ndarray, list[int]]:
        start = prompt.preamble
        closings = (closing_token(prompt, int(at[-1]) + start, self._closing) for at in turns)
        judged = [max(float(features[n - start, self._heads]), 0) if n else 0 for n in closings]
        return self.stretch_logits([features[tokens] for tokens in turns], judged)

    def _by_category(self, signals: np.ndarray, gates: np.ndarray | None) -> np.ndarray:
        logits = np.full((len(signals), len(self.outputs)), _NEVER)
        harm, naming = signals[:, :1], signals[:, 1 + len(self._special) :]
        logits[:, : len(self.harms)] = _shared_out(harm, naming) if naming.size else harm
        for signal, output in enumerate(self._special, 1):
            logits[:, output] = np.maximum(logits[:, output], signals[:, signal])
        if gates is None:
            return logits
        corrections = len(self.shift)
        logits[:, len(self.outputs) - len(self._own) :] = gates[:, corrections:]
        return np.asarray(logits + gates[:, :corrections].clip(0, 1) @ self.shift_by_output)

    def _signals(self, heads: np.ndarray) -> np.ndarray:
        """`[stretches, signals]`. A turn shorter than `reach` is one stretch."""
        if len(heads) <= self.reach:
            return np.asarray(heads.max(0, keepdims=True) @ self._means)
        span = 1
        while span < self.reach:  # each step doubles the tokens that a maximum covers
            step = min(span, self.reach - span)
            heads, span = np.maximum(heads[:-step], heads[step:]), span + step
        return np.asarray(heads @ self._means)

    def _mean_within(self, values: np.ndarray) -> np.ndarray:
        """`[tokens, size]` to `[stretches, size]`."""
        return np.asarray(sliding_window_view(values, min(self.reach, len(values)), 0).mean(2))

    def _stretch(self, tokens: Ints, index: int) -> Ints:
        return tokens[index : index + self.reach]

    def _blamed(self, stretch: np.ndarray, output: int) -> Ints:
        """Where the heads that are above their mean peaked."""
        if (from_end := output - len(self.outputs)) >= -len(self._own):
            return stretch[:, from_end].argsort()[-3:]
        heads, signal = stretch[:, : self._heads], 0
        if output in self._special:
            signal = 1 + self._special.index(output)
            harm, own = (heads.max(0) @ self._means)[[0, signal]]
            signal *= output >= len(self.harms) or own > harm
        heads = heads[:, self._signal_of == signal]
        maxima = heads.max(0)
        return np.asarray(heads.argmax(0)[maxima >= min(maxima.mean(), maxima.max())])

    def _network(self) -> ScanNetwork:
        return ScanNetwork(side_by_side(self.tensors, self._prefixes))


def _tokens_by_turn(turns: Ints) -> dict[int, Ints]:
    return {n: (turns == n).nonzero()[0] for n in sorted(set(turns.tolist()) - {TRUSTED})}


def _directions(states: torch.Tensor) -> torch.Tensor:
    return unit_scale(states.float())


def naming_arrays(tensors: Tensors) -> dict[str, torch.Tensor]:
    return {name: tensor for name, tensor in tensors.items() if name.startswith(NAMING)}


def _shared_out(harm: np.ndarray, naming: np.ndarray) -> np.ndarray:
    """The logit of the probability of harm, times each name's probability over the likeliest's."""
    likely = -np.logaddexp(0, -naming)
    ratio = likely - likely.max(1, keepdims=True)
    return np.asarray(ratio - np.log(np.exp(-harm.clip(_NEVER, -_NEVER)) - np.expm1(ratio)))


def closing_token(prompt: Prompt, last: int, closing: list[int]) -> int | None:
    """Where the template's `closing` ids end, if they follow the token `last` of a turn."""
    # The closing's first token is not among them, since it may merge with the turn's text.
    for start in (last + 1, last + 2) if closing else ():
        end = start + len(closing)
        if prompt.ids[start:end].tolist() == closing and prompt.turns[end - 1] == TRUSTED:
            return end - 1
    return None
