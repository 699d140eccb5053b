"""Where guardgen keeps its files."""

import os
from pathlib import Path


def cache_dir() -> Path:
    """For what can be downloaded or computed again. It may be deleted at any time."""
    return Path(os.environ.get("GUARDGEN_CACHE") or "~/.cache/guardgen").expanduser()


def home_dir() -> Path:
    """For what the user would miss: installed bundles."""
    return Path(os.environ.get("GUARDGEN_HOME") or "~/.local/share/guardgen").expanduser()
