"""LiteLLM's generic guardrail, before a call and after it."""

import json
from functools import partial
from typing import Any, Literal

from fastapi import Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel, model_validator

from guardgen.errors import MediaError
from guardgen.guard.policy import Decided
from guardgen.prompts.messages import Joined, Message, Trusted, as_messages
from guardgen.server.history import History
from guardgen.server.judge import Judge
from guardgen.server.schemas import ForeignMessage, Json
from guardgen.server.writing import blocked

_UNREADABLE = "The prompt has an image, a sound or a file that the content filter cannot read."
_REMOVED = Trusted("(This message was removed.)")


class _Request(BaseModel):
    """Its other fields describe the caller."""

    input_type: Literal["request", "response"] = "request"
    structured_messages: list[ForeignMessage] | None = None
    texts: list[str] | None = None
    images: list[Any] | None = None
    tools: list[Any] | None = None
    tool_calls: list[Any] | None = None

    @model_validator(mode="after")
    def _has_input(self) -> "_Request":
        if all(value is None for name, value in self if name != "input_type"):
            raise ValueError("there is nothing to judge; send `texts` or `structured_messages`")
        return self


async def guardrail(judge: Judge, allow_media: bool, raw: bytes, request_id: str) -> Response:
    body = _Request.model_validate_json(raw)
    try:
        if body.images and not allow_media:
            raise MediaError
        messages = enumerate(body.structured_messages or ())
        chat = [message.for_guard(index, allow_media) for index, message in messages]
    except MediaError:  # not an error, which LiteLLM may be set to pass unchecked
        return JSONResponse({"action": "BLOCKED", "blocked_reason": _UNREADABLE})
    stage = _before if body.input_type == "request" else _after
    return JSONResponse(await stage(judge, body, chat, request_id))


async def _before(judge: Judge, body: _Request, chat: list[Message], request_id: str) -> Json:
    """The chat, and by itself each piece of text that the chat's contents do not hold."""
    source, texts = partial(judge.guard.source, request_id=request_id), body.texts or []
    held = {part for message in chat for part in message["content"].parts}
    loose = [text for text in dict.fromkeys(texts) if text not in held]
    loose += [json.dumps(it, ensure_ascii=False) for it in (body.tools, body.tool_calls) if it]
    judge.check_room(len(loose) + bool(chat))
    owners = _owners(chat, texts)

    def blank(turn: int) -> Message:
        """LiteLLM lets only `texts` be changed, so whatever else it holds is still judged."""
        own = {text for text, owner in zip(texts, owners, strict=True) if owner == turn}
        parts = (_REMOVED if part in own else part for part in chat[turn]["content"].parts)
        return chat[turn] | {"content": Joined(parts)}

    history = History(source(chat), blank)
    others = [History(source(as_messages(text))) for text in loose]
    answer = _answer(await judge.chats([history] * bool(chat) + others))
    if answer["action"] == "BLOCKED" or not history.without:
        return answer
    left = [_REMOVED if n in history.without else t for t, n in zip(texts, owners, strict=True)]
    return {"action": "GUARDRAIL_INTERVENED", "texts": left}


async def _after(judge: Judge, body: _Request, chat: list[Message], request_id: str) -> Json:
    """Each text is a choice of the reply."""
    guard = judge.guard.replies or judge.guard.for_replies()
    replies: list[Message] = [{"content": text} for text in dict.fromkeys(body.texts or ())]
    replies += [{"content": "", "tool_calls": body.tool_calls}] * bool(body.tool_calls)
    judge.check_room(len(replies))
    chats = [[*chat, {"role": "assistant"} | reply] for reply in replies] or [chat] * bool(chat)
    sources = [guard.source(own, request_id=request_id) for own in chats]
    return _answer(await judge.texts(guard, sources, cached=True))


def _owners(chat: list[Message], texts: list[str]) -> list[int | None]:
    """The message of each text, if the texts are exactly the chat's. Else none can be changed."""
    parts = [(n, part) for n, m in enumerate(chat) for part in m["content"].parts if part]
    if [part for _, part in parts] != list(filter(None, texts)):
        return [None] * len(texts)
    turns = (turn for turn, _ in parts)
    return [next(turns) if text else None for text in texts]


def _answer(decisions: list[Decided]) -> Json:
    for decided in decisions:
        if not decided.allowed:
            # A refusal may be meant for someone in crisis.
            reason = decided.refusal or blocked(decided.verdict)
            return {"action": "BLOCKED", "blocked_reason": reason}
    return {"action": "NONE"}
