"""From an HTTP request to jobs: who may ask, and how much."""

import asyncio
import secrets
from collections.abc import Sequence
from typing import TypeVar

from fastapi import Request
from pydantic import BaseModel, ValidationError

from guardgen.generation.chat import Conversation
from guardgen.generation.request import token_ids
from guardgen.hf.blocks import text_config
from guardgen.hf.limits import MAX_CHARACTERS_A_TOKEN, context_length
from guardgen.model import GuardedModel
from guardgen.prompts.messages import Message, as_messages
from guardgen.prompts.prompt import Prompt
from guardgen.server.errors import ApiError
from guardgen.server.jobs import Job, Reply, Writer
from guardgen.server.sampling import Sampler
from guardgen.server.schemas import ChatRequest, CompletionRequest, Generation, as_chat
from guardgen.server.settings import KEY_VARIABLE, Settings, is_loopback

Body = TypeVar("Body", bound=BaseModel)


def authorise(request: Request, settings: Settings) -> None:
    if not settings.api_key:
        # A web page can point its own name at 127.0.0.1, and then call this server.
        addresses = [request.url.hostname or "", *(request.scope.get("server") or ())[:1]]
        if not all(map(is_loopback, addresses)):
            message = f"Without {KEY_VARIABLE} set, the server answers only at localhost."
            raise ApiError(403, "host_not_allowed", message)
        return
    given = request.headers.get("x-api-key") or request.headers.get("authorization", "")[7:]
    if not secrets.compare_digest(given.encode("latin-1"), settings.api_key.encode()):
        raise ApiError(401, "invalid_api_key", "Send the API key as `Authorization: Bearer KEY`.")


async def read_body(request: Request, kind: type[Body], settings: Settings) -> Body:
    limit = settings.max_body_bytes
    too_large = ApiError(413, "request_too_large", f"A body may have at most {limit} bytes.")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    # A web page may post other types to any address without the browser asking first.
    if not request.headers.get("content-type", "").lower().startswith("application/json"):
        raise ApiError(415, "unsupported_media_type", "Send `Content-Type: application/json`.")
    body = bytearray()
    try:
        async with asyncio.timeout(settings.body_seconds):
            async for chunk in request.stream():
                body += chunk
                if len(body) > limit:
                    raise too_large
        return kind.model_validate_json(body)
    except TimeoutError:
        message = f"The body did not arrive within {settings.body_seconds:g} seconds."
        raise ApiError(408, "request_timeout", message) from None
    except ValidationError as error:
        raise ApiError.of_validation(error) from None


class Intake:
    """Everything that could go wrong with a prompt should go wrong here, before it has company."""

    def __init__(self, guarded: GuardedModel, settings: Settings) -> None:
        self._guarded = guarded
        self._settings = settings
        self._context = context_length(guarded.unguarded_model)
        self._max_prompt = min(settings.max_prompt_tokens, self._context)
        ends = token_ids(guarded.generation_config.eos_token_id)
        self._end_ids = {*ends, guarded.tokenizer.eos_token_id}

    def verdicts(self, chats: Sequence[list[Message]]) -> list[Job]:
        self._check_count(len(chats))
        return [Job(self._conversation(chat)) for chat in chats]

    def chat(self, body: ChatRequest) -> list[Job]:
        self._check_count(body.n)
        chat = as_chat(body.messages)
        return [self._job(body, chat, None, choice) for choice in range(body.n)]

    def completion(self, body: CompletionRequest) -> list[Job]:
        self._check_count(len(body.prompt) * body.n)
        pairs = [(text, choice) for text in body.prompt for choice in range(body.n)]
        return [self._job(body, as_messages(text), text, choice) for text, choice in pairs]

    def _job(self, body: Generation, chat: list[Message], text: str | None, choice: int) -> Job:
        guarded, conversation = self._guarded, self._conversation(chat)
        raw = None if text is None else guarded.chat_format.from_text(text)
        prompt = raw or conversation.prompt
        vocabulary = text_config(guarded.unguarded_model).vocab_size
        if not all(0 <= token < vocabulary for token in body.logit_bias):
            message = f"Token ids run from 0 to {vocabulary - 1}."
            raise ApiError(400, "invalid_value", message, "logit_bias")
        sampler = Sampler(body, guarded.generation_config, prompt.ids.tolist(), choice)
        max_tokens = self._max_tokens(body, prompt)
        writer = Writer(guarded.chat_format.tokens, max_tokens, body.stop, self._end_ids)
        return Job(conversation, Reply(sampler, writer, raw))

    def _conversation(self, chat: list[Message]) -> Conversation:
        def encode(messages: list[Message]) -> Prompt:
            return self._guarded.encode(messages, self._settings.trust_system, {})

        limit, characters = self._max_prompt, sum(len(message["content"]) for message in chat)
        size = f"{characters} characters in {len(chat)} messages"
        if characters <= limit * MAX_CHARACTERS_A_TOKEN and len(chat) <= limit:
            conversation = Conversation(self._guarded.judge, chat, encode)
            if len(conversation.prompt) <= limit:
                return conversation
            size = f"{len(conversation.prompt)} tokens"
        message = f"The prompt has {size}, but the limit is {limit} tokens. Shorten it."
        raise ApiError(400, "context_length_exceeded", message)

    def _max_tokens(self, body: Generation, prompt: Prompt) -> int:
        limit, room = self._settings.max_new_tokens, self._context - len(prompt)
        if (body.max_tokens or 0) > limit:
            message = f"This server writes at most {limit} tokens a reply. Ask for fewer."
            raise ApiError(400, "invalid_value", message, "max_tokens")
        if (body.max_tokens or 1) > room:
            message = (
                f"The model's context holds {self._context} tokens, and the prompt leaves {room} "
                "for the reply. Shorten the prompt, or lower max_tokens."
            )
            raise ApiError(400, "context_length_exceeded", message, "max_tokens")
        return body.max_tokens or min(limit, room)

    def _check_count(self, count: int) -> None:
        if count > (limit := self._settings.max_queue):
            message = f"One request may hold {limit} prompts, but this has {count}. Split it."
            raise ApiError(400, "too_many_prompts", message)
