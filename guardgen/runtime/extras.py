"""Optional dependencies."""

from importlib import import_module
from typing import Any

from guardgen.errors import InputError


def require(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(
            f"This needs {(error.name or module).split('.')[0]}. Install the `{extra}` extra: "
            f'pip install ".[{extra}]" in a guardgen checkout.'
        ) from None
