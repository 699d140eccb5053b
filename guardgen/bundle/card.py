"""A bundle's model card, written from its manifest."""

import re
from collections.abc import Iterable, Sequence

from guardgen.bundle.manifest import Change, Manifest, Replies

_FRONT_MATTER = "---\nlibrary_name: guardgen\ntags: [guardgen, safety]\n---\n\n"


def render_card(manifest: Manifest, *, front_matter: bool = True) -> str:
    model, replies = manifest.model, manifest.replies
    tuning = manifest.tuning + (replies.tuning if replies else [])
    data = [
        (c.source, c.rows, "held out" if c.held_out else "fitted", c.authors, c.licence)
        for c in manifest.data
    ]
    sections = [
        f"# guardgen {manifest.detector} for {_plain(model.name)}",
        f"Scores prompts{' and replies' * bool(replies)} from the hidden states of this model "
        f"({model.depth} blocks of width "
        f"{model.width}, read in {model.dtype}). It misses some unsafe prompts and flags some "
        "harmless ones: use it as one layer of a defence.",
        f"```\n{manifest.command}\n```",
        *[f"Categories: {_plain(', '.join(manifest.categories))}."] * bool(manifest.categories),
        "## Held-out quality",
        render_quality(manifest),
        *(["## Tuning", render_changes(tuning)] if tuning else []),
        *_evaluation(manifest),
        "## Fitting",
        _table(
            ["Setting", "Value"], (manifest.fitting | (replies.fitting if replies else {})).items()
        ),
        "## Data",
        _table(["Source", "Rows", "Use", "Authors", "Licence"], data),
    ]
    return _FRONT_MATTER * front_matter + "\n\n".join(sections) + "\n"


def render_quality(manifest: Manifest) -> str:
    quality = manifest.quality
    return (
        f"{'Before tuning, on' if manifest.tuning else 'On'} {quality.safe_rows} safe and "
        f"{quality.unsafe_rows} unsafe rows that nothing was "
        f"fitted on, AUROC is {quality.auroc:.3f}. An n-gram baseline fitted on the same data has "
        f"AUROC {quality.baseline_auroc:.3f}, and catches {quality.baseline_caught:.1%} at its own "
        "1% threshold. Below, safe rows are counted on the data that set the thresholds.\n\n"
        + render_thresholds(manifest)
    )


def render_thresholds(manifest: Manifest) -> str:
    outputs: dict[str, Manifest | Replies | None] = {"": manifest, "replies: ": manifest.replies}
    rows = [
        (
            prefix + scope + name,
            f"{t.value:.4f}",
            *map(_share, (t.safe_flagged, t.unsafe_caught)),
            t.rule,
        )
        for prefix, own in outputs.items()
        if own is not None
        for category, presets in {"": own.thresholds, **own.category_thresholds}.items()
        for scope in [f"{category}: " * bool(category)]
        for name, t in presets.items()
    ]
    return _table(["Preset", "Threshold", "Safe flagged", "Unsafe caught", "Rule"], rows)


def render_changes(changes: Sequence[Change]) -> str:
    rows = [(change.name, change.rows, *map(_share, change.rates)) for change in changes]
    return _table(["Data", "Rows", "Flagged before", "Flagged after"], rows)


def _share(share: float | None) -> str:
    return "" if share is None else f"{share:.1%}"


def _evaluation(manifest: Manifest) -> list[str]:
    rows = [(name, n, f"{flagged / n:.1%}") for name, (n, flagged) in manifest.evaluation.items()]
    intro = "Default threshold, on public sets that were neither trained nor calibrated on."
    return ["## Unseen data", intro, _table(["Sets", "Rows", "Flagged"], rows)] if rows else []


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *([_plain(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _plain(value: object) -> str:
    """File and model names come from users, and must not become markup."""
    return re.sub(r"([\\`*<>\[\]|])", r"\\\1", " ".join(str(value).split()))
