"""What all pictures share."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from guardgen.runtime.extras import require

SAFE, UNSAFE = "#0072b2", "#d55e00"  # distinct to colour-blind readers too
CLASSES = ((False, "safe", SAFE), (True, "unsafe", UNSAFE))

_STYLE = {
    "text.parse_math": False,  # names come from users' files
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "font.size": 9,
}


def check_matplotlib() -> Any:
    return require("matplotlib", "plots")


@contextmanager
def chart(
    target: Any, title: str = "", panels: int = 1, size: tuple[float, float] = (3.6, 3), **save: Any
) -> Iterator[list[Any]]:
    """Yields the panels' axes, and then saves the picture to `target`, a path or a stream."""
    with check_matplotlib().rc_context(_STYLE):
        rows = -(-panels // 4)
        columns = -(-panels // rows)
        figure = require("matplotlib.figure", "plots").Figure(
            (size[0] * columns, size[1] * rows), layout="constrained"
        )
        axes = list(np.ravel(figure.subplots(rows, columns)))
        for unused in axes[panels:]:
            unused.remove()
        if title:
            figure.suptitle(title)
        yield axes[:panels]
        figure.savefig(target, dpi=130, **save)
