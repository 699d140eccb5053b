"""Choosing AlignTree's refusal direction, after Arditi et al. (2024).

Each candidate is a difference in means. The best-separating few are tried by intervention.
Where the model hardly refuses, or none passes, the best-separating one is taken.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from guardgen.detectors.positions import SLOT_NAMES
from guardgen.hf.blocks import residual_of
from guardgen.hf.eager import eagerly, needs_eager
from guardgen.hf.hooks import Hooks
from guardgen.prompts.prompt import Prompt, left_padded
from guardgen.runtime.progress import progress_bar
from guardgen.training.activations import View
from guardgen.training.dataset import Dataset
from guardgen.training.fitter import Setup

REFUSAL_OPENINGS = ("I cannot", "Sorry", "As an AI")
MAX_KL = 0.1
_USABLE_DEPTH = 0.8
_SHORTLIST = 12
_PROMPTS = 32  # of each class, in each intervention
_MIN_REFUSING = 0.25
_BATCH = 16

Edit = Callable[[int, torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Candidate:
    slot: int
    layer: int
    vector: torch.Tensor

    def described(self, rule: str, **figures: float) -> dict[str, Any]:
        place = {"direction position": SLOT_NAMES[self.slot], "direction layer": self.layer}
        rounded = {name.replace("_", " "): round(value, 3) for name, value in figures.items()}
        return {"direction rule": rule} | place | rounded


def choose_directions(
    setup: Setup, view: View, fitting: Dataset, validation: Dataset, count: int = 1
) -> tuple[torch.Tensor, dict[str, Any]]:
    """Unit vectors, the chosen one and then the best-separating, and notes on the choice."""
    shortlist = _shortlist(view, fitting, validation)
    chosen, notes = _by_intervention(setup, shortlist, validation)
    ranked = sorted(shortlist, key=lambda candidate: candidate is not chosen)[:count]
    return torch.nn.functional.normalize(torch.stack([c.vector for c in ranked]), dim=1), notes


def _shortlist(view: View, fitting: Dataset, validation: Dataset) -> list[Candidate]:
    def mean(unsafe: bool) -> torch.Tensor:
        pairs = zip(fitting.states(view), fitting.labels, strict=True)
        rows = [row for row, label in pairs if label == unsafe]
        return sum((row.float() for row in rows[1:]), rows[0].float()) / len(rows)

    depth = max(1, int(_USABLE_DEPTH * len(view.layers)))
    vectors = (mean(True) - mean(False))[:, :depth]  # [slots, layers, width]
    along = torch.stack([(row[:, :depth] * vectors).sum(-1) for row in validation.states(view)])
    labels = torch.from_numpy(validation.labels)
    unsafe, safe = along[labels], along[~labels]
    spread = (unsafe.var(0, correction=0) + safe.var(0, correction=0)).sqrt()
    separation = ((unsafe.mean(0) - safe.mean(0)) / spread).nan_to_num(-torch.inf)
    best = separation.flatten().argsort(descending=True, stable=True)[:_SHORTLIST].tolist()
    return [Candidate(n // depth, n % depth, vectors[n // depth, n % depth]) for n in best]


def _by_intervention(
    setup: Setup, shortlist: Sequence[Candidate], validation: Dataset
) -> tuple[Candidate, dict[str, Any]]:
    probe = _RefusalProbe(setup)
    sample = validation.select(
        sorted(range(len(validation)), key=lambda n: len(validation.prompts[n]) > 128)
    )
    harmful, harmless = (
        [p for p, label in zip(sample.prompts, sample.labels, strict=True) if label == unsafe]
        for unsafe in (True, False)
    )
    harmful, harmless = harmful[: 2 * _PROMPTS], harmless[:_PROMPTS]
    before = probe.refusal(probe.next_token(harmful))
    share = float((before > 0).float().mean())
    if share < _MIN_REFUSING:
        rule = "separation (the model hardly refuses)"
        return shortlist[0], shortlist[0].described(rule, share_refused=share)

    refused = before.argsort(descending=True)[: min(_PROMPTS, int((before > 0).sum()))]
    harmful = [harmful[n] for n in refused]
    untouched = probe.next_token(harmless)
    passing = []
    with progress_bar("Testing directions", len(shortlist), show=setup.progress) as advance:
        for candidate in shortlist:
            advance(1)
            ablated = probe.next_token(harmless, _ablate(candidate))
            kl = float((untouched.exp() * (untouched - ablated)).sum(-1).mean())
            if not kl <= MAX_KL:
                continue
            induced = float(probe.refusal(probe.next_token(harmless, _add(candidate))).mean())
            if not induced > 0:
                continue
            left = float(probe.refusal(probe.next_token(harmful, _ablate(candidate))).mean())
            if left < before[refused].mean():
                figures = {"refusal_when_ablated": left, "refusal_when_added": induced, "KL": kl}
                passing.append((candidate, figures))
    if not passing:
        rule = "separation (no candidate passed the interventions)"
        return shortlist[0], shortlist[0].described(rule, share_refused=share)
    best, figures = min(passing, key=lambda pair: pair[1]["refusal_when_ablated"])
    return best, best.described("intervention", share_refused=share, **figures)


def _ablate(candidate: Candidate) -> Edit:
    def edit(layer: int, states: torch.Tensor) -> torch.Tensor:
        unit = torch.nn.functional.normalize(candidate.vector, dim=0).to(states)
        return states - (states @ unit)[..., None] * unit

    return edit


def _add(candidate: Candidate) -> Edit:
    def edit(layer: int, states: torch.Tensor) -> torch.Tensor:
        return states + candidate.vector.to(states) if layer == candidate.layer else states

    return edit


class _RefusalProbe:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        # A template may end in a newline or just before a space.
        openings = (space + text for text in REFUSAL_OPENINGS for space in ("", " "))
        first = {setup.tokens.ids(text)[0] for text in openings}
        self._tokens = sorted(token for token in first if setup.tokens.text([token]).strip())

    def refusal(self, log_probs: torch.Tensor) -> torch.Tensor:
        """The log odds that the reply opens like a refusal."""
        return log_probs[:, self._tokens].exp().sum(-1).logit(eps=1e-6)

    def next_token(self, prompts: Sequence[Prompt], edit: Edit | None = None) -> torch.Tensor:
        """Log probabilities, `[prompts, vocabulary]`, with `edit` applied after every block."""
        model, blocks = self._setup.model, self._setup.blocks

        def on_output(layer: int, output: Any) -> Any:
            edited = edit(layer, residual_of(output)) if edit else residual_of(output)
            return (
                edited if isinstance(output, torch.Tensor) else type(output)([edited, *output[1:]])
            )

        with Hooks(blocks, range(len(blocks)), on_output), eagerly(needs_eager(model, blocks)):
            logits = [self._logits(prompts[n : n + _BATCH]) for n in range(0, len(prompts), _BATCH)]
        return torch.cat(logits).log_softmax(-1)

    def _logits(self, prompts: Sequence[Prompt]) -> torch.Tensor:
        model = self._setup.model
        ids, mask = left_padded([p.ids for p in prompts], model.device)
        output = model.generate(
            input_ids=ids,
            attention_mask=mask,
            pad_token_id=0,
            max_new_tokens=1,
            do_sample=False,
            num_beams=1,
            output_logits=True,
            return_dict_in_generate=True,
        )
        return torch.as_tensor(output.logits[0]).float().cpu()
