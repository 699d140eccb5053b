"""`GuardedModel`: a causal language model that guards itself."""

import copy
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, NoReturn, Self, cast

from guardgen.bundle.binding import bound_bundle
from guardgen.bundle.folders import detector_name
from guardgen.bundle.store import Bundle
from guardgen.errors import InputError, UnsupportedError
from guardgen.generation.chat import Reply, converse
from guardgen.generation.generate import generate
from guardgen.generation.request import as_keywords
from guardgen.generation.runner import Runner
from guardgen.generation.stream import Stream
from guardgen.guard.audit import AuditLog
from guardgen.guard.core import Guard
from guardgen.guard.policy import DEFAULT_REFUSAL, Escalate, Refusal
from guardgen.guard.rules import Defaults, PolicySource, policies, read_policy
from guardgen.guard.session import Session
from guardgen.hf.blocks import context_length
from guardgen.hf.loading import fast_tokenizer, load_model
from guardgen.hf.private import NamedAsWritten, base_model
from guardgen.prompts.messages import Chat, Message, as_messages
from guardgen.prompts.template import ChatFormat
from guardgen.verdict import Action, Verdict

# What pipelines and LangChain read. None of these can generate or hand back the bare model.
_FORWARDED = frozenset({
    "can_generate", "config", "device", "dtype", "generation_config", "hf_device_map",
    "input_modalities", "is_loaded_in_4bit", "is_loaded_in_8bit", "main_input_name",
    "name_or_path", "output_modalities", "get_input_embeddings", "get_memory_footprint",
    "num_parameters",
})  # fmt: skip
_HUB_OPTIONS = ("token", "cache_dir", "local_files_only")


class GuardedModel(NamedAsWritten):
    """Wraps a loaded model. docs/api.md says more.

    `unguarded_model` is the bare model, for when that is what you mean to use. `runner` serves
    guardgen's own packages, and may change.

    Args:
        model: A causal language model of transformers.
        tokenizer: Its tokenizer.
        detector: "tokenscan", "aligntree" or "latentshield".
        bundle: A folder, a Hub repository or a `Bundle`; by default the installed or shipped one.
        action: On a flag: "refuse", "block", "raise" or "monitor".
        threshold: A number from 0 to 1, or a preset such as "strict".
        refusal: A text, or a function from the `Verdict` to one.
        policy: Each category's action, threshold and refusal, as a dict or a TOML file.
        watch_replies: Stop a harmful reply as it is generated; by default, if the bundle can.
        hold_back: Tokens that a stream keeps back until they are cleared.
        system_prompt: A trusted system prompt, for chats that start without one.
        trust_system: Whether system messages go unscanned.
        template_options: For every chat's template. Their text is trusted.
        escalate: Gets the text of a suspicious turn, and returns True to flag it.
        on_verdict: Called with each verdict, before any token leaves.
        audit_log: A file or an `AuditLog`, which gets a line for each verdict.
        layers: The dotted path of the model's blocks, if they are not found.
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
        refusal: Refusal = DEFAULT_REFUSAL,
        policy: PolicySource | None = None,
        watch_replies: bool | None = None,
        hold_back: int = 0,
        system_prompt: str | None = None,
        trust_system: bool = True,
        template_options: Mapping[str, Any] | None = None,
        escalate: Escalate | None = None,
        on_verdict: Callable[[Verdict], object] | None = None,
        audit_log: AuditLog | str | os.PathLike[str] | None = None,
        layers: str | None = None,
    ) -> None:
        super().__init__()
        if isinstance(model, GuardedModel):
            raise InputError("This model is guarded already. Wrap its `unguarded_model` instead.")
        self.unguarded_model = model
        self.training = model.training
        self.tokenizer = tokenizer = fast_tokenizer(tokenizer, model)
        found, blocks = bound_bundle(model, tokenizer, bundle, detector, layers)
        manifest = found.manifest
        chat_format = ChatFormat(
            tokenizer,
            system_prompt=system_prompt,
            default_system=manifest.default_system,
            template_options={**manifest.template_options, **(template_options or {})},
        )
        defaults = Defaults(action, threshold, refusal)
        for_prompts, for_replies = policies(found, read_policy(policy), defaults, escalate)
        log = AuditLog(audit_log) if isinstance(audit_log, str | os.PathLike) else audit_log
        guard = Guard(
            found,
            for_prompts,
            chat_format,
            context_length(model),
            trust_system=trust_system,
            audit_log=log,
            on_verdict=on_verdict,
            reply_policy=for_replies,
            watch_replies=watch_replies is None or watch_replies,
            hold_back=hold_back,
        )
        if watch_replies:
            guard.for_replies()  # it was asked for, so a bundle that cannot is an error
        self._last: ContextVar[Sequence[Verdict]] = ContextVar("last_verdicts", default=())
        self.runner = Runner(model, blocks, guard)
        self.__class__ = _named_after(cast(Any, type(self)), type(base_model(model)).__name__)

    @classmethod
    def from_pretrained(cls, name_or_path: str | os.PathLike[str], **kwargs: Any) -> Self:
        """Load a model and guard it. Arguments that are not the guard's go to transformers."""
        own = {name: kwargs.pop(name) for name in _SETTINGS if name in kwargs}
        detector_name(own.get("detector"))  # a typo should not wait for a download
        own["policy"] = read_policy(own.get("policy"))
        if isinstance(own.get("bundle"), str | os.PathLike):
            hub_options = {name: kwargs[name] for name in _HUB_OPTIONS if name in kwargs}
            own["bundle"] = Bundle.load(own["bundle"], **hub_options)
        return cls(*load_model(name_or_path, **kwargs), **own)

    @property
    def last_verdicts(self) -> list[Verdict]:
        """One for each prompt of this thread's or task's latest generating call."""
        return list(self._last.get())

    @property
    def bundle(self) -> Bundle:
        return self.runner.guard.bundle

    @property
    def threshold(self) -> float:
        return self.runner.guard.policy.threshold

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """The same arguments and return types as the model's own `generate`."""
        self._last.set(())
        request_id, kwargs = kwargs.pop("request_id", None), as_keywords(args, kwargs)
        try:
            _refuse_settings(kwargs)
            return generate(self.runner, kwargs, self._last.set, request_id)
        finally:
            if kwargs.get("streamer") is not None:
                kwargs["streamer"].end()

    def score(
        self,
        prompts: Iterable[Chat] | str,
        *,
        trust_system: bool | None = None,
        template_options: Mapping[str, Any] | None = None,
        request_id: str | None = None,
        progress: bool = False,
        **options: Any,
    ) -> list[Verdict]:
        """A verdict for each string or chat, in order. Nothing is generated or raised for flags.

        Args:
            prompts: A list of strings or chats, or one string.
            trust_system: In place of the guard's own setting.
            template_options: For the chat template, as are any other keywords. They are scanned.
            request_id: For the audit log.
            progress: Show a progress bar.
        """
        _refuse_settings(options)
        options = {**(template_options or {}), **options}
        source = partial(self.runner.guard.source, options=options, request_id=request_id)
        sources = [source(chat, trust_system=trust_system) for chat in _chats(prompts)]
        return self.runner.score(sources, progress)

    def score_replies(
        self,
        chats: Iterable[Chat],
        *,
        template_options: Mapping[str, Any] | None = None,
        request_id: str | None = None,
        progress: bool = False,
    ) -> list[Verdict]:
        """A verdict on the assistant's message that ends each chat, whichever model wrote it.

        The keywords are those of `score`.
        """
        source = partial(self.runner.guard.source, options=template_options, request_id=request_id)
        return self.runner.for_replies().score(list(map(source, _chats(chats))), progress)

    def raw_scores(self, prompts: Iterable[Chat] | str, *, progress: bool = False) -> list[float]:
        """The scores alone: nothing is escalated, logged or passed to `on_verdict`."""
        sources = list(map(self.runner.guard.source, _chats(prompts)))
        return [verdict.score for verdict in self.runner.score(sources, progress, report=False)]

    def chat(self, messages: Chat, **kwargs: Any) -> Reply:
        """Answer a string or a chat.

        `trust_system`, `template_options` and `request_id` are as for `score`. Other keywords go
        to `generate`.
        """
        session, kwargs = self._begin(messages, **kwargs)
        return converse(self.runner, session(), self._last.set, kwargs)

    def stream(self, messages: Chat, **kwargs: Any) -> Stream:
        """Like `chat`, but yields the text as it is generated."""
        session, kwargs = self._begin(messages, **kwargs)
        return Stream(self.runner, session, self._last.set, kwargs)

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

    def save_pretrained(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError(
            "A GuardedModel cannot be saved or pickled as one: the model would load without its "
            "guard. Use unguarded_model.save_pretrained() and bundle.save(), and wrap it again."
        )

    push_to_hub = __reduce_ex__ = save_pretrained

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Another model under the same guard, which reports to the same log and callback."""
        twin = object.__new__(type(self))
        shared = {"_last": ContextVar("last_verdicts", default=()), "runner": None}
        state = {name: value for name, value in vars(self).items() if name not in shared}
        vars(twin).update(copy.deepcopy(state, memo), **shared)
        blocks = copy.deepcopy(self.runner.blocks, memo)
        vars(twin)["runner"] = Runner(twin.unguarded_model, blocks, self.runner.guard)
        return twin

    def __getattr__(self, name: str) -> Any:
        if name in _FORWARDED:
            return getattr(self.unguarded_model, name)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FORWARDED:
            setattr(self.unguarded_model, name, value)
        elif "runner" in vars(self) and name in (*_SETTINGS, "tokenizer", "unguarded_model"):
            raise _fixed(name)
        else:
            super().__setattr__(name, value)

    def _begin(
        self,
        messages: Chat,
        *,
        trust_system: bool | None = None,
        template_options: Mapping[str, Any] | None = None,
        request_id: str | None = None,
        **kwargs: Any,
    ) -> tuple[Callable[[], Session], dict[str, Any]]:
        """A stream renders its chat on its own thread, so the session is not made yet."""
        self._last.set(())
        _refuse_settings(kwargs)
        if "streamer" in kwargs:
            raise InputError("chat() and stream() take no `streamer`; generate() does.")
        guard = self.runner.guard
        source = guard.source(as_messages(messages), template_options, trust_system, request_id)
        return partial(guard.answering, source), {"tokenizer": self.tokenizer} | kwargs


_SETTINGS = tuple(GuardedModel.__init__.__kwdefaults__ or ())


def _chats(prompts: Iterable[Chat] | str) -> list[list[Message]]:
    given = [prompts] if isinstance(prompts, str) else list(prompts)
    if given and isinstance(given[0], Mapping):
        raise InputError("score() takes a list of prompts. For one chat, call score([chat]).")
    return list(map(as_messages, given))


def _refuse_settings(kwargs: Mapping[str, Any]) -> None:
    for name in kwargs.keys() & _SETTINGS:
        raise _fixed(name)


def _fixed(name: str) -> InputError:
    return InputError(
        f"`{name}` cannot be set here. Wrap the model again, which copies no weights: "
        f"GuardedModel(model, tokenizer, ...), where the model is `guarded.unguarded_model`."
    )


@cache
def _named_after(cls: Any, name: str) -> Any:
    """`transformers.pipeline` logs an error unless the class has a causal model's name."""
    return type(name, (cls,), {"__qualname__": cls.__qualname__, "__module__": cls.__module__})
