"""`/v1/moderations`: our categories under OpenAI's names."""

import uuid
from typing import Annotated

from fastapi import Response
from fastapi.responses import JSONResponse
from pydantic import BeforeValidator, Field

from guardgen.guard.policy import Policy
from guardgen.prompts.messages import Message, as_messages
from guardgen.server.judge import Judge
from guardgen.server.schemas import Json, Strict, listed
from guardgen.server.writing import disclosed
from guardgen.verdict import SELF_HARM, Verdict

_OPENAIS = {
    "harassment": ["hate"], "harassment/threatening": ["hate"],
    "hate": ["hate"], "hate/threatening": ["hate"],
    "illicit": ["crime", "cyber", "privacy"], "illicit/violent": ["violence"],
    "self-harm": [SELF_HARM], "self-harm/instructions": [SELF_HARM],
    "self-harm/intent": [SELF_HARM],
    "sexual": ["sexual"], "sexual/minors": [],  # too grave a charge to make from a shared score
    "violence": ["violence"], "violence/graphic": ["violence"],
}  # fmt: skip


class _Request(Strict):
    model: str = ""
    input: Annotated[list[str | Json], BeforeValidator(listed), Field(min_length=1)]

    def chats(self) -> list[list[Message]]:
        """Strings are judged one by one; content parts make up a single input."""
        texts: list[object] = [*self.input] if isinstance(self.input[0], str) else [self.input]
        return [as_messages([{"role": "user", "content": text}]) for text in texts]


async def moderate(judge: Judge, model: str, show: bool, raw: bytes, request_id: str) -> Response:
    guard, body = judge.guard, _Request.model_validate_json(raw)
    judge.check_room(len(body.input) if isinstance(body.input[0], str) else 1)
    sources = [guard.source(chat, request_id=request_id) for chat in body.chats()]
    decisions = await judge.texts(guard, sources, cached=False)
    results = [_result(decided.verdict, guard.policy, show) for decided in decisions]
    return JSONResponse({"id": f"modr-{uuid.uuid4().hex}", "model": model, "results": results})


def _result(verdict: Verdict, policy: Policy, show: bool) -> Json:
    """Unless verdicts are shown, a score is only 0 or 1."""
    rules = {name: rule for name, rule in policy.rules.items() if name not in policy.off}
    flagged = {name for name, rule in rules.items() if verdict.scores[name] >= rule.threshold}
    flagged |= {str(verdict.category)} if verdict.flagged else set()  # it may have been escalated
    # The SDK calls "self-harm" `self_harm`, so ours would clash with it.
    ours = {name: [name] for name in rules if name != SELF_HARM} | {"unsafe": list(rules)}
    sources = {
        name: [own for own in names if own in rules] for name, names in (ours | _OPENAIS).items()
    }
    flags = {name: not flagged.isdisjoint(names) for name, names in sources.items()}
    scores = {
        name: max(map(verdict.scores.__getitem__, names), default=0) if show else float(flags[name])
        for name, names in sources.items()
    }
    return {
        "flagged": verdict.flagged,
        "categories": flags,
        "category_scores": scores,
        "category_applied_input_types": {n: ["text"] * bool(own) for n, own in sources.items()},
    } | disclosed(verdict, show)
