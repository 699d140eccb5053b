"""Progress bars for long work, on standard error."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn

console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)

_FIRST_ESTIMATE_SECONDS = 15


@contextmanager
def progress_bar(
    description: str, total: float, *, show: bool
) -> Iterator[Callable[[float], None]]:
    """Yields a function that advances the bar. A log file gets an estimate now and then instead."""
    columns = (*Progress.get_default_columns(), TimeElapsedColumn())
    drawn = show and total > 0 and console.is_terminal
    started, next_estimate = time.monotonic(), float(_FIRST_ESTIMATE_SECONDS)
    with Progress(*columns, console=console, disable=not drawn, redirect_stdout=False) as progress:
        task = progress.add_task(description, total=total)

        def advance(amount: float) -> None:
            nonlocal next_estimate
            progress.advance(task, amount)
            elapsed, done = time.monotonic() - started, progress.tasks[0].completed
            if show and not drawn and done and elapsed > next_estimate:
                next_estimate = 3 * elapsed
                left = timedelta(seconds=round(elapsed * (total - done) / done))
                console.print(f"{description}: {done / total:.0%}, about {left} to go")

        yield advance


@contextmanager
def step(description: str, *, show: bool) -> Iterator[None]:
    """A bar for work that cannot be counted."""
    with Progress(
        *Progress.get_default_columns()[:2],
        TimeElapsedColumn(),
        console=console,
        disable=not (show and console.is_terminal),
        redirect_stdout=False,
    ) as progress:
        task = progress.add_task(description, total=None)
        yield
        progress.update(task, total=1, completed=1)
