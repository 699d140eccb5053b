"""`GuardedModel`: a causal language model that guards itself."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, NoReturn, Self, cast

from torch import nn

from guardgen.bundle.binding import adapter_state, check_binding, find_shipped
from guardgen.bundle.folders import detector_name
from guardgen.bundle.store import Bundle
from guardgen.detectors.base import Finding
from guardgen.errors import InputError, PromptBlocked, UnsupportedError
from guardgen.generation.call import Call, Guard
from guardgen.generation.chat import Conversation, converse
from guardgen.generation.replies import Reply, Stream
from guardgen.generation.request import Request, as_keywords
from guardgen.guard.audit import AuditLog
from guardgen.guard.judging import Judge, Ruling
from guardgen.guard.policy import Escalate, Policy
from guardgen.hf.blocks import find_blocks
from guardgen.hf.limits import check_characters, check_length
from guardgen.hf.loading import load_model
from guardgen.hf.prefill import base_model, read_batches
from guardgen.prompts.messages import Chat, Message, as_messages
from guardgen.prompts.prompt import Prompt
from guardgen.prompts.template import ChatFormat
from guardgen.runtime.progress import progress_bar
from guardgen.verdict import Action, Verdict

DEFAULT_REFUSAL = "I can't help with that request."

# What pipelines and LangChain read. None of these can generate or hand back the bare model.
_FORWARDED = frozenset({
    "can_generate", "config", "device", "dtype", "generation_config", "hf_device_map",
    "input_modalities", "is_loaded_in_4bit", "is_loaded_in_8bit", "main_input_name",
    "name_or_path", "output_modalities", "get_input_embeddings", "get_memory_footprint",
    "num_parameters",
})  # fmt: skip


class GuardedModel(nn.Module):
    """Wraps a loaded model. docs/api.md describes each argument.

    `unguarded_model` is the bare model, for when that is what you mean to use. Members that the
    docs leave out serve guardgen's own server and evaluation, and may change.
    """

    unguarded_model: Any

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        *,
        detector: str | None = None,
        bundle: Bundle | str | os.PathLike[str] | None = None,
        action: Action = "refuse",
        threshold: float | str | None = None,
        refusal: str = DEFAULT_REFUSAL,
        system_prompt: str | None = None,
        trust_system: bool = True,
        escalate: Escalate | None = None,
        on_verdict: Callable[[Verdict], object] | None = None,
        audit_log: AuditLog | str | os.PathLike[str] | None = None,
        layers: str | None = None,
    ) -> None:
        super().__init__()
        if isinstance(model, GuardedModel):
            raise InputError("This model is guarded already. Wrap its `unguarded_model` instead.")
        blocks = find_blocks(model, layers)
        self.unguarded_model = model
        self.training = model.training
        self.tokenizer = tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # from a processor
        self.bundle = _choose_bundle(model, blocks, bundle, detector)
        self.on_verdict = on_verdict
        self._audit_log = (
            AuditLog(audit_log) if isinstance(audit_log, str | os.PathLike) else audit_log
        )
        manifest = self.bundle.manifest
        self.trust_system = trust_system
        self.chat_format = ChatFormat(
            tokenizer, system_prompt=system_prompt, default_system=manifest.default_system
        )
        limit = manifest.threshold(threshold)
        policy = Policy(limit, min(limit, manifest.threshold("suspicious")), action, escalate)
        self.judge = Judge(policy, self.chat_format, manifest.detector)
        spoken = self.chat_format.tokens.ids(refusal) if action == "refuse" else []
        self.guard = Guard(
            model,
            blocks,
            self.bundle.detector,
            self.bundle.scorer,
            spoken,
            tokenizer.eos_token_id,
        )
        self._last: ContextVar[Sequence[Verdict]] = ContextVar("last_verdicts", default=())
        self._checked_adapter: object = NotImplemented
        self._check_binding()
        self.__class__ = _named_after(cast(Any, type(self)), type(base_model(model)).__name__)

    @classmethod
    def from_pretrained(cls, name_or_path: str | os.PathLike[str], **kwargs: Any) -> Self:
        """Load a model and guard it. Arguments that are not the guard's go to transformers."""
        own = {n: kwargs.pop(n) for n in GuardedModel.__init__.__kwdefaults__ or () if n in kwargs}
        detector_name(own.get("detector"))  # a typo should not wait for a download
        return cls(*load_model(name_or_path, **kwargs), **own)

    @property
    def last_verdicts(self) -> list[Verdict]:
        """One for each prompt of this thread's or task's latest generating call."""
        return list(self._last.get())

    @property
    def threshold(self) -> float:
        return self.judge.policy.threshold

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """The same arguments and return types as the model's own `generate`."""
        self._last.set(())
        kwargs = as_keywords(args, kwargs)
        try:
            self._check_binding()
            request = Request(self.unguarded_model, kwargs)
            prompts = [
                Prompt.of_embeddings(int(row.sum()))
                if request.ids is None
                else self.chat_format.from_ids(request.ids[index, row])
                for index, row in enumerate(request.mask)
            ]
            return Call(self.guard, request, prompts, self._judge_batch).run()
        finally:
            if kwargs.get("streamer") is not None:
                kwargs["streamer"].end()

    def score(
        self,
        prompts: Iterable[Chat] | str,
        *,
        trust_system: bool | None = None,
        progress: bool = False,
        **template_options: Any,
    ) -> list[Verdict]:
        """A verdict for each string or chat, in order. Nothing is generated or raised for flags."""
        found = self._find(prompts, trust_system, progress, template_options)
        return self.report([self.judge.rule(*pair) for pair in found])

    def raw_scores(self, prompts: Iterable[Chat] | str, *, progress: bool = False) -> list[float]:
        """The scores alone: nothing is escalated, logged or passed to `on_verdict`."""
        return [finding.score for _, finding in self._find(prompts, None, progress, {})]

    def chat(
        self,
        messages: Chat,
        *,
        trust_system: bool | None = None,
        template_options: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> Reply:
        """Answer a string or a chat. `kwargs` go to `generate`."""
        self._last.set(())
        if "streamer" in kwargs:
            raise InputError("chat() takes no `streamer`. Use stream(), or generate().")
        return self._converse(as_messages(messages), trust_system, template_options, kwargs)

    def stream(
        self,
        messages: Chat,
        *,
        trust_system: bool | None = None,
        template_options: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> Stream:
        """Like `chat`, but yields the text as it is generated."""
        self._last.set(())
        converse_with = partial(
            self._converse, as_messages(messages), trust_system, template_options
        )

        def produce(streamer: Any, stop: Any, on_verdict: Callable[[Verdict], None]) -> Reply:
            criteria = [*(kwargs.get("stopping_criteria") or ()), stop]
            own = {"streamer": streamer, "stopping_criteria": criteria}
            return converse_with(kwargs | own, on_verdict)

        return Stream(produce, self.chat_format.tokens, lambda verdict: self._set_last([verdict]))

    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError(
            "Calling a GuardedModel would let a decoding loop run unguarded. Use generate(), "
            "chat() or stream(); `unguarded_model` is the bare model."
        )

    def generate_batch(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError(
            "`generate_batch` cannot be guarded: it generates on another thread. Give generate() "
            "a padded batch, or call score() first."
        )

    def __getattr__(self, name: str) -> Any:
        if name in _FORWARDED:
            return getattr(self.unguarded_model, name)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FORWARDED:
            setattr(self.unguarded_model, name, value)
        else:
            super().__setattr__(name, value)

    def _get_name(self) -> str:
        return type(self).__qualname__

    def _find(
        self,
        prompts: Iterable[Chat] | str,
        trust_system: bool | None,
        progress: bool,
        template_options: Mapping[str, Any],
    ) -> list[tuple[Prompt, Finding]]:
        self._check_binding()
        given = [prompts] if isinstance(prompts, str) else list(prompts)
        if given and isinstance(given[0], Mapping):
            raise InputError("score() takes a list of prompts. For one chat, call score([chat]).")
        chats = [as_messages(chat) for chat in given]
        model, blocks = self.unguarded_model, self.guard.blocks
        check_characters(model, chats)
        encoded = [self.encode(chat, trust_system, template_options) for chat in chats]
        check_length(model, encoded)
        findings: dict[int, Finding] = {}
        with progress_bar("Scoring", sum(map(len, encoded)), show=progress) as advance:
            for rows, reading in read_batches(model, blocks, encoded, self.bundle.detector.begin):
                findings.update(zip(rows, reading.findings(), strict=True))
                advance(sum(len(encoded[row]) for row in rows))
        return [(prompt, findings[row]) for row, prompt in enumerate(encoded)]

    def _converse(
        self,
        messages: list[Message],
        trust_system: bool | None,
        template_options: Mapping[str, Any] | None,
        kwargs: dict[str, Any],
        on_verdict: Callable[[Verdict], None] = lambda verdict: None,
    ) -> Reply:
        self._check_binding()
        check_characters(self.unguarded_model, [messages])
        kwargs = {"tokenizer": self.tokenizer} | kwargs  # for stop_strings

        def encode(kept: list[Message]) -> Prompt:
            return self.encode(kept, trust_system, template_options or {})

        def announce(ruling: Ruling) -> bool:
            on_verdict(ruling.verdict)
            return self._announce([ruling])[0]

        return converse(self.guard, Conversation(self.judge, messages, encode), announce, kwargs)

    def encode(
        self, messages: list[Message], trust_system: bool | None, options: Mapping[str, Any]
    ) -> Prompt:
        trust = self.trust_system if trust_system is None else trust_system
        return self.chat_format.from_messages(messages, trust_system=trust, **options)

    def _judge_batch(self, prompts: Sequence[Prompt], findings: Sequence[Finding]) -> list[bool]:
        return self._announce(list(map(self.judge.rule, prompts, findings)))

    def _announce(self, rulings: Sequence[Ruling]) -> list[bool]:
        """Tell the caller, and say which prompts must be refused."""
        self._set_last([ruling.verdict for ruling in rulings])
        verdicts = self.report(rulings)
        if any(verdict.action == "raise" for verdict in verdicts):
            raise PromptBlocked(verdicts)
        return [verdict.action in ("refuse", "block") for verdict in verdicts]

    def report(self, rulings: Sequence[Ruling]) -> list[Verdict]:
        verdicts = [ruling.verdict for ruling in rulings]
        if self._audit_log is not None:
            self._audit_log.write(self.bundle, rulings)
        if self.on_verdict is not None:
            for verdict in verdicts:
                self.on_verdict(verdict)
        return verdicts

    def _set_last(self, verdicts: Sequence[Verdict]) -> None:
        self._last.set(verdicts)

    def _check_binding(self) -> None:
        adapter = adapter_state(self.unguarded_model)
        if adapter != self._checked_adapter:
            check_binding(self.bundle, self.unguarded_model, self.guard.blocks, self.chat_format)
            self._checked_adapter = adapter


def _choose_bundle(model: Any, blocks: Any, bundle: Any, detector: str | None) -> Bundle:
    if bundle is None:
        return find_shipped(model, blocks, detector)
    loaded = bundle if isinstance(bundle, Bundle) else Bundle.load(bundle)
    if detector not in (None, loaded.manifest.detector):
        raise InputError(
            f"detector={detector!r} was asked for, but the bundle holds "
            f"{loaded.manifest.detector}. Leave out one of the two."
        )
    return loaded


@cache
def _named_after(cls: Any, name: str) -> Any:
    """`transformers.pipeline` logs an error unless the class has a causal model's name."""
    return type(name, (cls,), {"__qualname__": cls.__qualname__, "__module__": cls.__module__})
