"""An opt-in log of verdicts, one JSON object a line."""

import json
import os
import threading
from collections.abc import Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from transformers.utils.chat_template_utils import get_json_schema

from guardgen.bundle.store import Bundle
from guardgen.errors import GuardError
from guardgen.guard.session import Session
from guardgen.runtime.appending import append_lines

FORMAT = 2


class AuditLog:
    """Appends to `path`. Only with `text=True` does a line hold the prompt."""

    def __init__(self, path: str | os.PathLike[str], *, text: bool = False) -> None:
        self.path = Path(path).expanduser().absolute()
        self.text = text
        self._lock = threading.Lock()
        self._failed = False
        self.check()  # a bad path should fail now, and not at the first request

    def check(self) -> None:
        """Raise unless it can be written. After a failure, only a write shows that it can."""
        self._append("\n" * self._failed)

    def write(self, bundle: Bundle, sessions: Sequence[Session], system_prompt: str | None) -> None:
        of_replies = any(session.verdict.stage == "reply" for session in sessions)
        scorer = bundle.replies if of_replies and bundle.replies else bundle
        shared = {
            "format": FORMAT,
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "bundle": bundle.identity,
            "scorer": scorer.scorer,
        }
        entries = (shared | self._entry(session, system_prompt) for session in sessions)
        self._append("".join(f"{json.dumps(entry, default=_schema)}\n" for entry in entries))

    def _entry(self, session: Session, system_prompt: str | None) -> dict[str, Any]:
        source = session.source
        entry = {"id": session.request_id, "trust_system": source.trust_system}
        entry |= asdict(session.verdict)
        if not self.text:
            return entry
        texts: dict[str, Any] = {"messages": source.messages, "system_prompt": system_prompt}
        options = {name: value for name, value in source.options.items() if name != "tools"}
        texts |= {"tools": source.options.get("tools"), "template_options": options}
        return entry | {"text": session.text()} | {k: v for k, v in texts.items() if v}

    def _append(self, lines: str) -> None:
        try:
            with self._lock:  # opened anew each time, so that the log can be rotated
                append_lines(self.path, lines)
        except OSError as error:
            self._failed = True
            raise GuardError(
                f"Cannot write the audit log {self.path}: {error.strerror}. Choose a file in a "
                "folder that exists, is writable and has room."
            ) from error
        self._failed = False


def _schema(value: Any) -> Any:
    """A tool may be given as a function, and a mapping need not be a dict."""
    return get_json_schema(value) if callable(value) else dict(value)
