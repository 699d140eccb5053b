"""All the text of a request that another server will answer."""

import json
from collections.abc import Collection, Sequence
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from guardgen.errors import MediaError
from guardgen.prompts.messages import Message, as_messages
from guardgen.server.completions import CompletionWriter
from guardgen.server.errors import ApiError
from guardgen.server.items import Items, message_of
from guardgen.server.responses import ResponseWriter
from guardgen.server.schemas import ForeignMessage, Json, listed, only
from guardgen.server.settings import Settings
from guardgen.server.writing import Writer
from guardgen.verdict import Verdict

# No model is shown these. Any other parameter could be put into its prompt, so it is read.
_NOT_TEXT = frozenset({
    "include", "logit_bias", "metadata", "modalities", "prompt_cache_key", "prompt_cache_retention",
    "safety_identifier", "service_tier", "stop", "stream_options", "truncation", "user",
})  # fmt: skip
_ENCODED = ("audio", "input_embeds", "input_ids", "prompt_embeds", "prompt_token_ids")
_STORED = ("conversation", "previous_response_id", "prompt", "web_search_options")
_Never = only(None, False)


class Asked(BaseModel):
    model_config = ConfigDict(extra="allow")
    path: ClassVar[str]

    model: str | None = None
    stream: bool | None = None
    n: int | None = Field(None, ge=1, le=128)
    tools: list[Json] | None = None

    def chats(self, settings: Settings) -> list[list[Message]]:
        raise NotImplementedError

    def without(self, body: Json, turns: Collection[int]) -> Json:
        raise NotImplementedError

    def writer(self, verdicts: Sequence[Verdict], show: bool) -> Writer:
        streaming = self._extra.get("stream_options")
        return CompletionWriter(
            verdicts,
            show,
            self.model or "",
            is_chat=isinstance(self, AskedChat),
            n=self.n or 1,
            include_usage=isinstance(streaming, dict) and bool(streaming.get("include_usage")),
        )

    def options(self, settings: Settings) -> Json:
        """The tools, and as documents the parameters that we do not know."""
        documents = []
        for name, value in self._extra.items():
            if name in _ENCODED and value:
                _unreadable(settings, f"`{name}` is not text")
            elif name in _STORED and value is not None:
                _stored(settings, f"`{name}`")
            if name not in (*_NOT_TEXT, *_ENCODED) and isinstance(value, str | list | dict):
                text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
                documents.append({"title": name, "text": text})
        if any(tool.get("type") not in (None, "function", "custom") for tool in self.tools or ()):
            _stored(settings, "A built-in tool")
        return {k: v for k, v in {"tools": self.tools, "documents": documents}.items() if v}

    @property
    def _extra(self) -> Json:
        return self.model_extra or {}


class AskedChat(Asked):
    path = "chat/completions"

    messages: list[ForeignMessage] = Field(min_length=1)

    def chats(self, settings: Settings) -> list[list[Message]]:
        return [_chat(self.messages, settings)]

    def without(self, body: Json, turns: Collection[int]) -> Json:
        return body | {"messages": [m for n, m in enumerate(body["messages"]) if n not in turns]}


class AskedCompletion(Asked):
    path = "completions"

    prompt: Annotated[list[Any], BeforeValidator(listed), Field(min_length=1)]

    def chats(self, settings: Settings) -> list[list[Message]]:
        prompts = [self.prompt] if isinstance(self.prompt[0], int) else self.prompt
        if not all(isinstance(prompt, str) for prompt in prompts):
            _unreadable(settings, "`prompt` has token ids, or something else that is not text")
        return [as_messages(prompt if isinstance(prompt, str) else "") for prompt in prompts]


class AskedResponse(Asked):
    path = "responses"

    input: Items = []
    instructions: str | None = None
    background: _Never  # type: ignore[valid-type]  # its reply would not come this way

    def chats(self, settings: Settings) -> list[list[Message]]:
        system: Message = {"role": "system", "content": self.instructions}
        messages = [system] * bool(self.instructions)
        for index, item in enumerate(self.input):
            if item.get("encrypted_content") or item.keys() <= {"id", "type"}:
                _stored(settings, f"Item {index} of `input`")
            message = message_of(item, index) if item.keys() - {"id"} else None
            if message is None and '"image_url":' in json.dumps(item):
                _unreadable(settings, f"Item {index} of `input` has an image")
                message = {"role": "tool", "content": ""}
            elif message is None:
                message = {"role": "tool", "content": json.dumps(item, ensure_ascii=False)}
            messages.append(message)
        return [_chat([ForeignMessage(**message) for message in messages or [{}]], settings)]

    def without(self, body: Json, turns: Collection[int]) -> Json:
        items = enumerate(self.input, bool(self.instructions))
        return body | {"input": [item for n, item in items if n not in turns]}

    def writer(self, verdicts: Sequence[Verdict], show: bool) -> Writer:
        return ResponseWriter(verdicts[0], show, self.model or "", dict(self))


def unambiguous(raw: bytes) -> Json:
    """Parsers differ on a key that comes twice, and Go's also on one in another case."""

    def checked(pairs: list[tuple[str, Any]]) -> Json:
        if len({key.casefold() for key, _ in pairs}) < len(pairs):
            message = (
                "An object has a key twice, so the upstream could read what the guard did not."
            )
            raise ApiError(400, "invalid_value", f"{message} Send each once, in one spelling.")
        return dict(pairs)

    return dict(json.loads(raw, object_pairs_hook=checked))


def _chat(messages: Sequence[ForeignMessage], settings: Settings) -> list[Message]:
    chat = []
    for index, message in enumerate(messages):
        try:
            chat.append(message.for_guard(index, settings.allow_media))
        except MediaError:
            _unreadable(settings, f"Message {index} has an image, a sound or a file")
    return chat


def _unreadable(settings: Settings, what: str) -> None:
    if not settings.allow_media:
        message = f"{what}, which the guard cannot read. Send text, or serve with --allow-media."
        raise ApiError(400, "unreadable_content", message)


def _stored(settings: Settings, what: str) -> None:
    if not settings.allow_stored:
        message = (
            f"{what} stands for text that only the upstream has, which the guard cannot read. Send "
            "the whole chat, or serve with --allow-stored."
        )
        raise ApiError(400, "unreadable_content", message)
