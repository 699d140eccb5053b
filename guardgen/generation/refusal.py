"""Giving flagged rows the refusal, and nothing of what the model would have said."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers import LogitsProcessor
from transformers.generation.utils import GenerateBeamDecoderOnlyOutput, GenerateDecoderOnlyOutput

from guardgen.generation.request import Request


class Refusal(LogitsProcessor):
    """As the last logits processor, it forces the refusal's tokens on the flagged rows.

    Rows are kept and not dropped, because dropping one would change the others' samples.
    """

    def __init__(
        self, request: Request, tokens: Sequence[int], flagged: Callable[[], Sequence[bool]]
    ) -> None:
        self._request = request
        self._tokens = list(tokens)  # the last is the end of the reply
        self._flagged = flagged

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> Any:
        if not any(self._flagged()):
            return scores
        step = input_ids.shape[1] - self._request.input_ids.shape[1]
        # Zero and not the model's own score, which an earlier processor may have banned.
        forced = torch.full_like(scores[0], -torch.inf)
        forced[self._tokens[min(step, len(self._tokens) - 1)]].zero_()
        return forced.where(self._rows(scores)[:, None], scores)

    # transformers asks for this at every token, and working it out costs more than the call.
    __call__.__signature__ = inspect.signature(__call__)  # type: ignore[attr-defined]

    def exempting(self, allowed_tokens: Callable[[int, torch.Tensor], list[int]]) -> Any:
        """A caller's grammar could fail on the refusal, and take the batch with it."""

        def exempt(index: int, ids: torch.Tensor) -> list[int]:
            flagged = self._flagged()
            return self._tokens if flagged and flagged[index] else allowed_tokens(index, ids)

        return exempt

    def instead_of_generating(self, streamer: Any) -> Any:
        """The whole output of a call in which every prompt was flagged."""
        request = self._request
        prompts = request.input_ids.repeat_interleave(request.returned, dim=0)
        reply = self._reply(prompts).expand(len(prompts), -1)
        for column in reply.T.cpu() if streamer is not None else ():
            streamer.put(column)
        sequences: Any = torch.cat([prompts, reply], dim=1)
        if not request.returns_dict:
            return sequences
        kind = GenerateBeamDecoderOnlyOutput if request.beams else GenerateDecoderOnlyOutput
        return kind(sequences=sequences, cache=request.cache)

    def scrub(self, output: Any) -> Any:
        """Mend flagged rows in the output of a call that did generate."""
        if not any(self._flagged()):
            return output
        if isinstance(output, torch.Tensor):
            return self._overwritten(output)
        output.sequences = self._overwritten(output.sequences)
        for name in ("logits", "hidden_states", "attentions"):
            self._blank(output.get(name))
        return output

    def _overwritten(self, sequences: torch.Tensor) -> torch.Tensor:
        # Only beam search can stray from forced tokens or cut them short. Elsewhere the output is
        # what was streamed, and must stay so.
        if not self._request.beams:
            return sequences
        start, reply = self._request.input_ids.shape[1], self._reply(sequences)
        pad = self._tokens[-1] if self._request.pad_id is None else self._request.pad_id
        shortfall = max(0, start + len(reply) - sequences.shape[1])
        sequences = torch.nn.functional.pad(sequences, (0, shortfall), value=pad)
        rows = self._rows(sequences)
        sequences[rows, start:] = pad
        sequences[rows, start : start + len(reply)] = reply
        return sequences

    def _blank(self, steps: Any) -> None:
        if isinstance(steps, torch.Tensor):
            steps[self._rows(steps)] = 0
        for step in steps if isinstance(steps, tuple | list) else ():
            self._blank(step)

    def _reply(self, like: torch.Tensor) -> torch.Tensor:
        return torch.tensor(self._tokens[: self._request.new_tokens], device=like.device)

    def _rows(self, tensor: torch.Tensor) -> torch.Tensor:
        flagged = torch.tensor(self._flagged()).to(tensor.device, non_blocking=True)
        return flagged.repeat_interleave(len(tensor) // len(flagged))
