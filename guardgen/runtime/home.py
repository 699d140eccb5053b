"""Where guardgen keeps what it can download or compute again."""

import os
from pathlib import Path


def cache_dir() -> Path:
    return Path(os.environ.get("GUARDGEN_CACHE") or "~/.cache/guardgen").expanduser()
