"""An opt-in log of verdicts, one JSON object a line."""

import json
import os
import threading
from collections.abc import Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path

from guardgen.bundle.store import Bundle
from guardgen.errors import GuardError
from guardgen.guard.judging import Ruling

FORMAT = 1


class AuditLog:
    """Appends to `path`. Only with `text=True` does a line hold the message that gave its score."""

    def __init__(self, path: str | os.PathLike[str], *, text: bool = False) -> None:
        self.path = Path(path).expanduser().absolute()
        self.text = text
        self._lock = threading.Lock()
        self._append("")  # a bad path should fail now, and not at the first request

    def write(self, bundle: Bundle, rulings: Sequence[Ruling]) -> None:
        shared = {
            "format": FORMAT,
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "bundle": bundle.identity,
            "scorer": bundle.scorer,
        }
        entries = (
            shared | asdict(ruling.verdict) | ({"text": ruling.text()} if self.text else {})
            for ruling in rulings
        )
        self._append("".join(f"{json.dumps(entry)}\n" for entry in entries))

    def _append(self, lines: str) -> None:
        # Opened anew each time, so that the log can be rotated. Only its owner may read it.
        try:
            with self._lock, open(self.path, "ab", opener=_private) as file:
                file.write(lines.encode())
        except OSError as error:
            raise GuardError(
                f"Cannot write the audit log {self.path}: {error.strerror}. Choose a file in a "
                "folder that exists and is writable."
            ) from error


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
