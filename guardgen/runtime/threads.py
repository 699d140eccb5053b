"""Handing torch's work over to another thread."""

from collections.abc import Callable
from functools import cache

from threadpoolctl import ThreadpoolController

_SOFT = 1  # omp_pause_soft, which keeps OpenMP's settings


def release_workers() -> None:
    """End this thread's idle OpenMP workers; they start again when it next needs them.

    OpenMP keeps a team of workers for each living thread that has used torch. With more workers
    than cores it puts them to sleep between operations, which slows decoding by a third.
    """
    for pause in _pauses():
        pause(_SOFT)


@cache
def _pauses() -> list[Callable[[int], int]]:
    runtimes = ThreadpoolController().select(user_api="openmp").lib_controllers
    found = (getattr(runtime.dynlib, "omp_pause_resource_all", None) for runtime in runtimes)
    return [pause for pause in found if pause is not None]  # OpenMP 5 added it
