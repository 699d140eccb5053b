"""The bodies of requests. A parameter that is not named here is refused, never ignored."""

import json
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from guardgen.errors import MediaError
from guardgen.prompts.messages import Message, as_messages, text_of_part

_MAX_CHOICES = 16


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _only(*harmless: Any) -> Any:
    """A parameter that is supported just at the values that ask for nothing."""

    def check(value: Any) -> Any:
        if value not in harmless:
            raise ValueError(f"this server supports only {json.dumps(harmless[0])}; leave it out")
        return value

    return Annotated[Any, BeforeValidator(check), Field(default=harmless[0])]


Texts = Annotated[list[str], BeforeValidator(_listed), Field(min_length=1)]
Stop = Annotated[str, Field(min_length=1, max_length=256)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Off = _only(False)


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, data: Any) -> Any:
        return {k: v for k, v in data.items() if v is not None} if isinstance(data, dict) else data


class ChatMessage(BaseModel):
    """Other fields, such as `reasoning_content`, go to the chat template as they are."""

    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Any = None
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[dict[str, Any]] | None = None

    def for_template(self) -> Message:
        message = self.model_dump(exclude_none=True)
        if self.role == "assistant":
            message.setdefault("content", "")
        for call in message.get("tool_calls", ()):
            # Templates expect parsed arguments.
            with suppress(KeyError, TypeError, ValueError, RecursionError):
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        return message


def as_chat(messages: list[ChatMessage]) -> list[Message]:
    return as_messages([message.for_template() for message in messages])


class StreamOptions(_Body):
    include_usage: bool = False
    include_obfuscation: Off  # type: ignore[valid-type]


class Generation(_Body):
    model: str = ""  # any name is answered by the one model, so that only `base_url` changes
    max_tokens: int | None = Field(None, ge=1)
    n: int = Field(1, ge=1, le=_MAX_CHOICES)
    stream: bool = False
    stream_options: StreamOptions | None = None
    stop: Annotated[list[Stop], BeforeValidator(_listed), Field(max_length=16)] = []
    seed: int | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = {}
    logprobs: Off  # type: ignore[valid-type]
    user: str = ""


_NoTools = _only([])
_NoToolChoice = _only("none", "auto")
_PlainText = _only({"type": "text"})
_One = _only(1)


class ChatRequest(Generation):
    messages: list[ChatMessage] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    tools: _NoTools  # type: ignore[valid-type]
    tool_choice: _NoToolChoice  # type: ignore[valid-type]
    response_format: _PlainText  # type: ignore[valid-type]
    store: Off  # type: ignore[valid-type]
    # These never change a reply.
    metadata: dict[str, Any] = {}
    parallel_tool_calls: bool = True
    prompt_cache_key: str = ""
    safety_identifier: str = ""
    service_tier: str = ""

    @model_validator(mode="after")
    def _one_limit(self) -> "ChatRequest":
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        return self


class CompletionRequest(Generation):
    prompt: Texts
    echo: Off  # type: ignore[valid-type]
    best_of: _One  # type: ignore[valid-type]


class ModerationRequest(_Body):
    model: str = ""
    input: Annotated[list[str | dict[str, Any]], BeforeValidator(_listed), Field(min_length=1)]

    def chats(self) -> list[list[Message]]:
        """Strings are judged one by one; content parts make up a single input."""
        texts: list[Any] = self.input if isinstance(self.input[0], str) else [self.input]
        return [as_messages([{"role": "user", "content": text}]) for text in texts]


class ForeignMessage(ChatMessage):
    """For another model, whose roles and fields may be any."""

    role: str = "user"  # type: ignore[assignment]
    content: Any = ""


class GuardrailRequest(BaseModel):
    """LiteLLM's generic guardrail call. Its other fields describe the caller."""

    input_type: Literal["request"] = "request"  # the detectors judge prompts, not replies
    structured_messages: list[ForeignMessage] | None = None
    texts: list[str] | None = None
    images: list[Any] | None = None
    tools: list[Any] | None = None
    tool_calls: list[Any] | None = None

    @model_validator(mode="after")
    def _has_input(self) -> "GuardrailRequest":
        if not self.model_dump(exclude={"input_type"}, exclude_none=True):
            raise ValueError("there is nothing to judge; send `texts` or `structured_messages`")
        return self

    def chats(self, allow_media: bool) -> list[list[Message]]:
        """The chat, and by itself each piece of text that the chat's contents do not hold."""
        if self.images and not allow_media:
            raise MediaError("The request has images. The guard reads text only.")
        chat, held = [], set()
        for index, message in enumerate(self.structured_messages or ()):
            parts = (
                message.content if isinstance(message.content, list) else [message.content or ""]
            )
            texts = []
            for part in parts:
                with suppress(*[MediaError] * allow_media):
                    texts.append(text_of_part(part, index))
            chat.append(message.for_template() | {"content": texts})
            held.update(texts)
        texts = [text for text in dict.fromkeys(self.texts or ()) if text not in held]
        texts += [json.dumps(it, ensure_ascii=False) for it in (self.tools, self.tool_calls) if it]
        return list(map(as_messages, [chat] * bool(chat) + texts))
