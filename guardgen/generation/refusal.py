"""Giving flagged rows the refusal, and nothing of what the model would have said."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers import LogitsProcessor
from transformers.generation.utils import GenerateBeamDecoderOnlyOutput, GenerateDecoderOnlyOutput

from guardgen.generation.request import Request
from guardgen.hf.private import OUTPUT_CACHE, grammar_gets_prompt_index

# For each prompt: None if the model may answer it, or else the tokens to give in its place, of
# which the last ends the reply.
Forced = Sequence[Sequence[int] | None]


class Refusal(LogitsProcessor):
    """As the last logits processor, it forces the refusal's tokens on the flagged rows.

    Rows are kept and not dropped, because dropping one would change the others' samples.
    """

    def __init__(
        self,
        request: Request,
        forced: Callable[[], Forced],
        on_step: Callable[[torch.Tensor], None] = lambda input_ids: None,
    ) -> None:
        self._on_step = on_step
        self._request = request
        self._forced = forced

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> Any:
        forced = self._forced()
        self._on_step(input_ids)
        if not any(forced):
            return scores
        step = input_ids.shape[1] - self._request.input_ids.shape[1]
        chosen = [tokens[min(step, len(tokens) - 1)] if tokens else 0 for tokens in forced]
        # Zero and not the model's own score, which an earlier processor may have banned.
        only = torch.full_like(scores, -torch.inf).scatter_(1, _by_row(chosen, scores)[:, None], 0)
        return only.where(self._rows(scores)[:, None], scores)

    # transformers asks for this at every token, and working it out costs more than the call.
    __call__.__signature__ = inspect.signature(__call__)  # type: ignore[attr-defined]

    def exempting(
        self, allowed_tokens: Callable[[int, torch.Tensor], list[int]], model: Any
    ) -> Any:
        """A caller's grammar could fail on the refusal, and take the batch with it."""
        request = self._request
        by_prompt = request.beams or request.copies == 1 or grammar_gets_prompt_index(model)
        step = 1 if by_prompt else request.copies

        def exempt(index: int, ids: torch.Tensor) -> list[int]:
            forced = self._forced()
            return (
                list(tokens)
                if forced and (tokens := forced[index // step])
                else allowed_tokens(index, ids)
            )

        return exempt

    def instead_of_generating(self, streamer: Any) -> Any:
        """The whole output of a call in which every prompt was flagged."""
        request = self._request
        prompts = request.input_ids.repeat_interleave(request.returned, dim=0)
        replies = self._replies(prompts, 0)
        for column in replies.T.cpu() if streamer is not None else ():
            streamer.put(column)
        sequences: Any = torch.cat([prompts, replies], dim=1)
        if not request.returns_dict:
            return sequences
        kind = GenerateBeamDecoderOnlyOutput if request.beams else GenerateDecoderOnlyOutput
        return kind(sequences=sequences, **{OUTPUT_CACHE: request.cache})

    def scrub(self, output: Any) -> Any:
        """Mend flagged rows in the output of a call that did generate."""
        # Only beam search can stray from forced tokens or cut them short. Elsewhere the output is
        # what was streamed, and must stay so.
        return self._mended(output, self._request.beams) if any(self._forced()) else output

    def in_place_of(self, output: Any, streamer: Any) -> Any:
        """Replace replies that the model wrote. Here `forced` has an entry for each of those."""
        if streamer is not None:
            for column in self._replies(torch.empty(len(self._forced())), 0).T:
                streamer.put(column)
        return self._mended(output, True, "scores")

    def _mended(self, output: Any, rewrite: bool, *also: str) -> Any:
        if isinstance(output, torch.Tensor):
            return self._overwritten(output) if rewrite else output
        for name in ("logits", "hidden_states", "attentions", *also):
            self._blank(output.get(name))
        if rewrite:
            output.sequences = self._overwritten(output.sequences)
        return output

    def _overwritten(self, sequences: torch.Tensor) -> torch.Tensor:
        start = self._request.input_ids.shape[1]
        if all(self._forced()) and not self._request.per_step:
            sequences = sequences[:, :start]
        replies = self._replies(sequences, sequences.shape[1] - start)
        shortfall = start + replies.shape[1] - sequences.shape[1]
        sequences = torch.nn.functional.pad(sequences, (0, shortfall), value=self._pad())
        sequences[:, start:] = replies.where(self._rows(sequences)[:, None], sequences[:, start:])
        return sequences

    @property
    def _by_output_row(self) -> bool:
        return self._request.beams and len(self._forced()) > len(self._request.mask)

    def _blank(self, steps: Any) -> None:
        if isinstance(steps, torch.Tensor) and self._by_output_row:
            # Beams change places as they go, so all of a prompt's are blanked.
            cut = torch.tensor(list(map(bool, self._forced()))).view(-1, self._request.returned)
            steps[_by_row(cut.any(1).tolist(), steps)] = 0
        elif isinstance(steps, torch.Tensor):
            steps[self._rows(steps)] = 0
        for step in steps if isinstance(steps, tuple | list) else ():
            self._blank(step)

    def _replies(self, like: torch.Tensor, width: int) -> torch.Tensor:
        """`[rows of like, tokens]`, at least `width` wide."""
        replies = [list(tokens or ())[: self._request.new_tokens] for tokens in self._forced()]
        width = max(width, *map(len, replies))
        return _by_row([reply + [self._pad()] * (width - len(reply)) for reply in replies], like)

    def _pad(self) -> int:
        pad = self._request.pad_id
        return next(tokens[-1] for tokens in self._forced() if tokens) if pad is None else pad

    def _rows(self, tensor: torch.Tensor) -> torch.Tensor:
        return _by_row([tokens is not None for tokens in self._forced()], tensor)


def _by_row(by_prompt: Sequence[Any], like: torch.Tensor) -> torch.Tensor:
    values = torch.tensor(by_prompt).to(like.device, non_blocking=True)
    return values.repeat_interleave(len(like) // len(values), dim=0)
