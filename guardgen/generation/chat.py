"""Answering a chat. A turn that was refused neither poisons later ones nor comes back."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from guardgen.capture.limits import context_length
from guardgen.capture.prompt import Prompt
from guardgen.detectors.base import Finding
from guardgen.errors import InputError
from guardgen.generation.call import Call, Guard
from guardgen.generation.request import Options, Request
from guardgen.judging import Judge, Ruling
from guardgen.messages import Message
from guardgen.policy import exchanges_to_drop
from guardgen.replies import Reply
from guardgen.verdict import Verdict

_DEFAULT_NEW_TOKENS = 512
# A chat gives one text, and its prompt changes when turns are dropped.
_GENERATE_ONLY = ("cache", "past_key_values", "input_ids", "inputs_embeds")


class _DropTurns(BaseException):
    def __init__(self, turns: set[int]) -> None:
        self.turns = turns


def converse(
    guard: Guard,
    judge: Judge,
    messages: list[Message],
    encode: Callable[[list[Message]], Prompt],
    announce: Callable[[Ruling], bool],
    kwargs: dict[str, Any],
) -> Reply:
    """`announce` gets the one final verdict, and says whether to refuse."""
    kept = list(range(len(messages)))
    verdicts: list[Verdict] = []

    def decide(prompts: Sequence[Prompt], findings: Sequence[Finding]) -> list[bool]:
        ruling = judge.rule(prompts[0], findings[0])
        verdict = ruling.verdict
        turns = exchanges_to_drop([messages[n] for n in kept], ruling.flagged_turns)
        if turns and verdict.action != "monitor":
            raise _DropTurns(turns)
        evidence = verdict.evidence and replace(verdict.evidence, turn=kept[verdict.evidence.turn])
        dropped = tuple(sorted(set(range(len(messages))) - set(kept)))
        verdicts.append(replace(verdict, evidence=evidence, dropped_turns=dropped))
        return [announce(replace(ruling, verdict=verdicts[0]))]

    while True:
        prompt = encode([messages[n] for n in kept])
        request = Request(guard.model, _arguments(guard.model, prompt, kwargs))
        try:
            output = Call(guard, request, [prompt], decide).run()
        except _DropTurns as drop:
            kept[:] = [index for n, index in enumerate(kept) if n not in drop.turns]
            continue
        sequences = output.sequences if request.returns_dict else output
        text = judge.chat_format.tokens.text(sequences[0, len(prompt) :].tolist(), specials=False)
        return Reply(text, verdicts[0])


def _arguments(model: Any, prompt: Prompt, kwargs: dict[str, Any]) -> dict[str, Any]:
    for name in _GENERATE_ONLY:
        if kwargs.get(name) is not None:
            raise InputError(f"chat() and stream() do not take `{name}`; generate() does.")
    ids = torch.from_numpy(prompt.ids)[None].to(model.device)
    arguments = kwargs | {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    options = Options(kwargs, model.generation_config)
    if options["max_new_tokens"] is None and kwargs.get("max_length") is None:
        room = (context_length(model) or 2**31) - len(prompt)
        arguments["max_new_tokens"] = max(1, min(_DEFAULT_NEW_TOKENS, room))
    return arguments
