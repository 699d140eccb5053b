"""Appending to a file that holds prompts."""

import os
from pathlib import Path


def append_lines(path: Path, lines: str) -> None:
    """Only its owner may read a new file. A line that was torn stays a line of its own."""
    mode = "ab" if path.is_char_device() or path.is_fifo() else "a+b"
    with open(path, mode, opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        if lines and file.readable() and file.tell():
            file.seek(-1, os.SEEK_END)
            lines = lines if file.read(1) == b"\n" else f"\n{lines}"
        file.write(lines.encode())
