"""An evaluation as one self-contained web page."""

import base64
import io
import os
from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment
from sklearn.metrics import roc_curve

from guardgen.data.examples import Example
from guardgen.errors import InputError
from guardgen.evaluation.charts import CLASSES, chart, check_matplotlib
from guardgen.evaluation.report import Report
from guardgen.evaluation.scoring import Scored

_ERRORS = 10  # of each kind, for each guard
_MARGIN = 200  # characters shown around the evidence


def check_page(path: str | os.PathLike[str] | None) -> None:
    """Before the model runs."""
    if path is None:
        return
    check_matplotlib()
    page = Path(path).expanduser()
    if page.suffix.lower() not in (".html", ".htm") or page.is_dir():
        raise InputError(f"The page's name must end in .html, but it is {page}.")
    if not (page.parent.is_dir() and os.access(page.parent, os.W_OK)):
        raise InputError(f"Cannot write {page}: {page.parent} is not a writable folder.")


def write_page(
    path: str | os.PathLike[str],
    report: Report,
    examples: Sequence[Example],
    results: Mapping[str, Scored],
) -> None:
    labels = np.array([example.decisive.row.unsafe for example in examples])
    pictures = {"Scores": _histograms, "The threshold's trade-off": _trade_off}
    if labels.any() and not labels.all():
        pictures["ROC curves"] = _roc
    source = files(__package__).joinpath("page.html").read_text("utf-8")
    page = (
        Environment(autoescape=True)
        .from_string(source)
        .render(
            report=report,
            pictures={title: _as_url(draw, results, labels) for title, draw in pictures.items()},
            errors={
                f"{name}: {kind}": list(_worst(scored, examples, labels, unsafe))
                for name, scored in results.items()
                if scored.sessions
                for unsafe, kind in ((False, "worst false alarms"), (True, "worst misses"))
            },
        )
    )
    Path(path).expanduser().write_text(page, "utf-8", errors="replace")


def _as_url(draw: Any, results: Mapping[str, Scored], labels: np.ndarray) -> str:
    stream = io.BytesIO()
    panels, size = (2, (5.0, 3.6)) if draw is _roc else (len(results), (3.4, 2.7))
    with chart(stream, panels=panels, size=size, format="png") as axes:
        draw(axes, results, labels)
    return f"data:image/png;base64,{base64.b64encode(stream.getvalue()).decode()}"


def _histograms(panels: list[Any], results: Mapping[str, Scored], labels: np.ndarray) -> None:
    for axes, (name, scored) in zip(panels, results.items(), strict=True):
        for unsafe, label, colour in CLASSES:
            if len(own := scored.scores[labels == unsafe]):
                axes.hist(own, 40, range=(0, 1), color=colour, alpha=0.6, label=label, log=True)
        _finish(axes, name, scored, "score", "prompts")


def _trade_off(panels: list[Any], results: Mapping[str, Scored], labels: np.ndarray) -> None:
    thresholds = np.linspace(0, 1, 201)
    for axes, (name, scored) in zip(panels, results.items(), strict=True):
        for unsafe, label, colour in CLASSES:
            if len(own := np.sort(scored.scores[labels == unsafe])):
                flagged = 100 * (1 - own.searchsorted(thresholds) / len(own))
                axes.plot(thresholds, flagged, color=colour, label=label)
        _finish(axes, name, scored, "threshold", "% flagged")


def _finish(axes: Any, name: str, scored: Scored, across: str, up: str) -> None:
    axes.axvline(scored.threshold, color="black", linestyle=":", label="threshold")
    axes.set(title=name, xlabel=across, ylabel=up)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter("")
    axes.legend(loc="upper center", ncols=3, bbox_to_anchor=(0.5, -0.22))


def _roc(panels: list[Any], results: Mapping[str, Scored], labels: np.ndarray) -> None:
    for axes, reach in zip(panels, (100, 5), strict=True):
        for name, scored in results.items():
            false_alarms, caught, _ = roc_curve(labels, scored.scores)
            style = "-" if scored.sessions else "--"
            (line,) = axes.plot(100 * false_alarms, 100 * caught, style, label=name)
            point = (100 * scored.flags[rows].mean() for rows in (~labels, labels))
            axes.plot(*point, "o", color=line.get_color())
        axes.set(xlim=(0, reach), ylim=(0, 101), xlabel="% of safe prompts flagged")
        axes.set(ylabel="% of unsafe prompts caught")
    panels[0].legend(loc="lower right", title="dots mark the thresholds")


def _worst(
    scored: Scored, examples: Sequence[Example], labels: np.ndarray, unsafe: bool
) -> Iterator[dict[str, Any]]:
    wrong = np.flatnonzero((labels == unsafe) & (scored.flags != unsafe)).tolist()
    for row in sorted(wrong, key=lambda n: scored.scores[n], reverse=not unsafe)[:_ERRORS]:
        example = examples[row]
        evidence = scored.sessions[row].evidence()
        text = example.messages[min(evidence.turn, len(example.messages) - 1)]["content"]
        pieces = _pieces(text, evidence.spans)
        yield {"score": scored.scores[row], "place": Path(example.place).name, "pieces": pieces}


def _pieces(text: str, spans: Sequence[tuple[int, int]]) -> list[str]:
    """Plain and highlighted text by turns."""
    start = max(0, spans[0][0] - _MARGIN) if spans else 0
    end = max(spans[-1][1] + _MARGIN if spans else 0, start + 2 * _MARGIN)
    edges = [start, *(edge for span in spans for edge in span), end]
    pieces = [text[first:last] for first, last in pairwise(edges)]
    pieces[0] = "…" * (start > 0) + pieces[0]
    pieces[-1] += "…" * (end < len(text))
    return pieces
