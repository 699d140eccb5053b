"""`Guard`: a bundle, a policy and where verdicts go. Every interface starts its sessions here."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from guardgen.bundle.store import Bundle
from guardgen.detectors.replyscan import ReplyScan
from guardgen.errors import InputError, PromptError
from guardgen.guard.audit import AuditLog
from guardgen.guard.policy import Decided, Policy, check_callback
from guardgen.guard.rules import reply_bundle
from guardgen.guard.session import Session, Source
from guardgen.guard.watch import ReplySession
from guardgen.prompts.limits import check_characters, check_length
from guardgen.prompts.messages import Message
from guardgen.prompts.prompt import Prompt
from guardgen.prompts.template import ChatFormat
from guardgen.verdict import Verdict


@dataclass(frozen=True)
class Guard:
    """`limit` is the most tokens in one pass. `index` says which prompt an error is about."""

    bundle: Bundle
    policy: Policy
    chat_format: ChatFormat
    limit: int
    trust_system: bool = True
    audit_log: AuditLog | None = None
    on_verdict: Callable[[Verdict], object] | None = None
    reply_policy: Policy | None = None  # None if the bundle cannot judge replies
    watch_replies: bool = True
    hold_back: int = 0

    def __post_init__(self) -> None:
        check_callback("on_verdict", self.on_verdict)
        if not isinstance(self.hold_back, int) or self.hold_back < 0:
            raise InputError(f"hold_back={self.hold_back!r} must be a number of tokens, 0 or more.")
        if self.hold_back and not self.watch_replies:
            raise InputError("`hold_back` has no use with watch_replies=False. Leave one out.")
        if self.hold_back:
            self.for_replies()

    @cached_property
    def replies(self) -> "Guard | None":
        """The guard of generated replies, if they are watched."""
        return self.for_replies() if self.watch_replies and self.reply_policy else None

    def for_replies(self) -> "Guard":
        bundle = reply_bundle(self.bundle)
        if self.reply_policy is None:
            raise InputError("The policy turns off every category that a reply can have.")
        return replace(
            self, bundle=bundle, policy=self.reply_policy, reply_policy=None, hold_back=0
        )

    def for_scores(self) -> "Guard":
        return replace(self, policy=self.policy.monitoring(), audit_log=None, on_verdict=None)

    def source(
        self,
        messages: Sequence[Message] | None,
        options: Mapping[str, Any] | None = None,
        trust_system: bool | None = None,
        request_id: str | None = None,
    ) -> Source:
        trust = self.trust_system if trust_system is None else trust_system
        return Source(messages, options or {}, trust and messages is not None, request_id)

    def answering(self, source: Source, prompt: Prompt | None = None, index: int = 0) -> Session:
        """For this model to answer a chat, or a `prompt` that someone else rendered."""
        if prompt is None:
            assert source.messages is not None
            check_characters(self.limit, source.messages, index)
            prompt = self.chat_format.from_messages(
                source.messages, trust_system=source.trust_system, options=source.options
            )
        check_length(self.limit, prompt, index)
        prompts = [*self._windows(self.chat_format.undisguised([prompt])), prompt]
        return Session(
            self.bundle.detector, self.policy, self.chat_format, prompts, source, answers=True
        )

    def scoring(self, source: Source, index: int = 0) -> Session:
        """For a verdict alone: another model may answer, with another template and context.

        A guard of replies judges the chat's last message.
        """
        assert source.messages is not None
        check_characters(None, source.messages, index)
        if self.bundle.detector.stage == "prompt":
            prompts = self.chat_format.for_scoring(
                source.messages, trust_system=source.trust_system, options=source.options
            )
        elif source.messages[-1]["role"] == "assistant":
            prompts = [self.chat_format.for_reply(source.messages, options=source.options)]
        else:
            raise PromptError(index, "has no reply to judge. End it with the assistant's message.")
        return self.reading(prompts, source)

    def reading(self, prompts: Sequence[Prompt], source: Source) -> Session:
        prompts = self._windows(prompts)
        return Session(
            self.bundle.detector, self.policy, self.chat_format, prompts, source, answers=False
        )

    def watching(self, asked: Session) -> ReplySession | None:
        """For one reply to an allowed prompt, if replies are watched."""
        if (replies := self.replies) is None:
            return None
        detector = replies.bundle.detector
        assert isinstance(detector, ReplyScan)
        return ReplySession(detector, replies.policy, self.chat_format, asked)

    def report(self, sessions: Sequence[Session]) -> list[Decided]:
        """Call this before any token leaves. If it raises, none may."""
        decisions = [session.decided for session in sessions if session.decided]
        assert len(decisions) == len(sessions)
        if self.audit_log is not None:
            self.audit_log.write(self.bundle, sessions, self.chat_format.system_prompt)
        for decided in decisions if self.on_verdict else ():
            assert self.on_verdict is not None
            if inspect.iscoroutine(result := self.on_verdict(decided.verdict)):
                result.close()
                raise InputError("`on_verdict` returned a coroutine, which nothing would await.")
        return decisions

    def _windows(self, prompts: Sequence[Prompt]) -> list[Prompt]:
        return [window for prompt in prompts for window in prompt.windows(self.limit)]
