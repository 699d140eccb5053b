"""Loading a model with its tokenizer by name."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from guardgen.errors import InputError

T = TypeVar("T")

_SHARED_OPTIONS = (
    "revision", "token", "cache_dir", "trust_remote_code", "local_files_only", "subfolder",
)  # fmt: skip


def load_model(name_or_path: str | os.PathLike[str], **options: Any) -> tuple[Any, Any]:
    """`options` go to transformers. Unless they place the model, an accelerator is used if any."""
    if torch.accelerator.is_available():
        options.setdefault("device_map", "auto")
    shared = {name: options[name] for name in _SHARED_OPTIONS if name in options}
    try:
        model = AutoModelForCausalLM.from_pretrained(name_or_path, **options)
        return model, AutoTokenizer.from_pretrained(name_or_path, **shared)
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        raise InputError(
            f"Could not load {name_or_path} as a causal language model; give a Hugging Face name "
            f"or a local folder. transformers says: {cause}"
        ) from error


def on_spare_thread(load: Callable[[], T]) -> T:
    """For a model that another thread will run.

    OpenMP keeps a team of workers for each living thread that has used torch. With more workers
    than cores it puts them to sleep between operations, which slows decoding by a third.
    """
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(load())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()  # a daemon, so that Ctrl-C ends a download
    return result.result()
