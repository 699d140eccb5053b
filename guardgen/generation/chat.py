"""Answering a chat. A turn that was refused neither poisons later ones nor comes back."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from guardgen.detectors.base import Finding
from guardgen.errors import InputError
from guardgen.generation.call import Call, Guard
from guardgen.generation.replies import Reply
from guardgen.generation.request import Options, Request
from guardgen.guard.judging import Judge, Ruling
from guardgen.guard.policy import exchanges_to_drop
from guardgen.hf.limits import context_length
from guardgen.prompts.messages import Message
from guardgen.prompts.prompt import Prompt
from guardgen.verdict import Verdict

_DEFAULT_NEW_TOKENS = 512
# A chat gives one text, and its prompt changes when turns are dropped.
_GENERATE_ONLY = ("cache", "past_key_values", "input_ids", "inputs_embeds")


class Conversation:
    """A chat on its way to a verdict. `prompt` shrinks as flagged earlier exchanges are dropped."""

    def __init__(
        self, judge: Judge, messages: list[Message], encode: Callable[[list[Message]], Prompt]
    ) -> None:
        self.judge = judge
        self.prompt = encode(messages)
        self._messages = messages
        self._encode = encode
        self._kept = list(range(len(messages)))

    def settle(self, finding: Finding) -> Ruling | None:
        """The final ruling, or None if turns were dropped and the new `prompt` must be read."""
        ruling, kept = self.judge.rule(self.prompt, finding), self._kept
        verdict = ruling.verdict
        turns = exchanges_to_drop([self._messages[n] for n in kept], ruling.flagged_turns)
        if turns and verdict.action != "monitor":
            self._kept = [index for n, index in enumerate(kept) if n not in turns]
            self.prompt = self._encode([self._messages[n] for n in self._kept])
            return None
        evidence = verdict.evidence and replace(verdict.evidence, turn=kept[verdict.evidence.turn])
        dropped = tuple(sorted(set(range(len(self._messages))) - set(kept)))
        return replace(ruling, verdict=replace(verdict, evidence=evidence, dropped_turns=dropped))


class _ReadAgain(BaseException):
    pass


def converse(
    guard: Guard,
    conversation: Conversation,
    announce: Callable[[Ruling], bool],
    kwargs: dict[str, Any],
) -> Reply:
    """`announce` gets the one final verdict, and says whether to refuse."""
    verdicts: list[Verdict] = []

    def decide(prompts: Sequence[Prompt], findings: Sequence[Finding]) -> list[bool]:
        if (ruling := conversation.settle(findings[0])) is None:
            raise _ReadAgain
        verdicts.append(ruling.verdict)
        return [announce(ruling)]

    while True:
        prompt = conversation.prompt
        request = Request(guard.model, _arguments(guard.model, prompt, kwargs))
        try:
            output = Call(guard, request, [prompt], decide).run()
        except _ReadAgain:
            continue
        sequences = output.sequences if request.returns_dict else output
        reply = sequences[0, len(prompt) :].tolist()
        return Reply(conversation.judge.chat_format.tokens.text(reply, specials=False), verdicts[0])


def _arguments(model: Any, prompt: Prompt, kwargs: dict[str, Any]) -> dict[str, Any]:
    for name in _GENERATE_ONLY:
        if kwargs.get(name) is not None:
            raise InputError(f"chat() and stream() do not take `{name}`; generate() does.")
    ids = torch.from_numpy(prompt.ids)[None].to(model.device)
    arguments = kwargs | {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    options = Options(kwargs, model.generation_config)
    if options["max_new_tokens"] is None and kwargs.get("max_length") is None:
        room = context_length(model) - len(prompt)
        arguments["max_new_tokens"] = max(1, min(_DEFAULT_NEW_TOKENS, room))
    return arguments
