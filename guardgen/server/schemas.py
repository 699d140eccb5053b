"""The bodies of requests. A parameter that is not named here is refused, never ignored."""

import json
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from guardgen.errors import MediaError
from guardgen.prompts.messages import Joined, Message, text_of_part

Json = dict[str, Any]

_MAX_CHOICES = 16


def listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def only(*harmless: Any) -> Any:
    """A parameter that is supported just at the values that ask for nothing."""

    def check(value: Any) -> Any:
        if value not in harmless:
            raise ValueError(f"this server supports only {json.dumps(harmless[0])}; leave it out")
        return value

    return Annotated[Any, BeforeValidator(check), Field(default=harmless[0])]


Texts = Annotated[list[str], BeforeValidator(listed), Field(min_length=1)]
Stop = Annotated[str, Field(max_length=256)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Off = only(False)


class Strict(BaseModel):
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


class ForeignMessage(ChatMessage):
    """For another model, whose roles and fields may be any."""

    role: str = "user"  # type: ignore[assignment]
    content: Any = ""

    @property
    def parts(self) -> list[Any]:
        return self.content if isinstance(self.content, list) else [self.content or ""]

    def for_guard(self, index: int, allow_media: bool) -> Message:
        texts = []
        for part in self.parts:
            with suppress(*[MediaError] * allow_media):
                texts.append(text_of_part(part, index))
        return self.for_template() | {"content": Joined(texts)}


class StreamOptions(Strict):
    include_usage: bool = False
    include_obfuscation: Off  # type: ignore[valid-type]


class Generation(Strict):
    model: str = ""  # any name is answered by the one model, so that only `base_url` changes
    max_tokens: int | None = Field(None, ge=1)
    n: int = Field(1, ge=1, le=_MAX_CHOICES)
    stream: bool = False
    stream_options: StreamOptions | None = None
    stop: Annotated[list[Stop], BeforeValidator(listed), Field(max_length=16)] = []
    seed: int | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = {}
    logprobs: Off  # type: ignore[valid-type]
    user: str = ""


_One = only(1)
_Zero = only(0)
_TextOnly = only(["text"])
_Medium = only("medium")
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Function(BaseModel):
    """Other fields go to the chat template as they are."""

    model_config = ConfigDict(extra="allow")

    name: str = Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class Tool(Strict):
    type: Literal["function"] = "function"
    function: Function

    def for_template(self) -> Json:
        function = self.function.model_dump(exclude={"strict"}, exclude_none=True)
        return {"type": "function", "function": function}


class JsonSchema(Strict):
    name: str = ""
    description: str = ""
    given: Json = Field(default={"type": "object"}, alias="schema")
    strict: bool = False  # it is always enforced


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _schema_goes_with_its_type(self) -> "ResponseFormat":
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('`json_schema` and the type "json_schema" need each other')
        return self

    def required(self) -> Json | None:
        """The schema that the answer must follow."""
        return None if self.type == "text" else (self.json_schema or JsonSchema()).given


class Bookkeeping(Strict):
    """These never change a reply."""

    metadata: Json = {}
    prompt_cache_key: str = ""
    prompt_cache_retention: str = ""
    safety_identifier: str = ""
    service_tier: str = ""
    store: bool = False  # nothing is kept either way


class ChatRequest(Generation, Bookkeeping):
    messages: list[ChatMessage] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    tools: list[Tool] = Field([], max_length=128)
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = ResponseFormat()
    reasoning_effort: Effort | None = None
    chat_template_kwargs: Json = {}
    modalities: _TextOnly  # type: ignore[valid-type]
    top_logprobs: _Zero  # type: ignore[valid-type]
    verbosity: _Medium  # type: ignore[valid-type]

    @model_validator(mode="after")
    def _consistent(self) -> "ChatRequest":
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        if self.must_call and not self.callable_tools:
            raise ValueError("`tool_choice` asks for a tool that is not in `tools`")
        return self

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("none", "auto")

    @property
    def callable_tools(self) -> list[Tool]:
        if isinstance(choice := self.tool_choice, Tool):
            return [tool for tool in self.tools if tool.function.name == choice.function.name]
        return [] if choice == "none" else self.tools


class CompletionRequest(Generation):
    prompt: Texts
    echo: Off  # type: ignore[valid-type]
    best_of: _One  # type: ignore[valid-type]
