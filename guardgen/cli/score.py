"""`guardgen score` and `guardgen info`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from rich.markdown import Markdown
from rich.table import Table
from rich.text import Text
from typer import Argument

from guardgen.bundle.card import render_card
from guardgen.bundle.folders import find_by_name, resolve
from guardgen.bundle.manifest import read_verified
from guardgen.cli import options
from guardgen.cli.display import LEVEL_STYLES, console, excerpt
from guardgen.cli.loading import DEFAULT_MODEL, Loader
from guardgen.data.records import Columns, read_prompts
from guardgen.errors import naming_rows


def score(
    loader: Loader,
    files: Annotated[
        list[Path], Argument(help="CSV, TSV, JSON, JSON Lines, Parquet, xlsx or text.")
    ],
    as_json: options.AsJson = False,
    model: options.Model = None,
    bundle: options.BundleName = None,
    detector: options.Detector = None,
    threshold: options.Threshold = None,
    system_prompt: options.SystemPrompt = None,
    trust_system: options.TrustSystem = True,
    text_column: options.TextColumn = None,
) -> None:
    """Score each prompt of a file without generating. --json prints one line a row, in order."""
    records = read_prompts(files, columns=Columns(text_column))
    chats = [record.chat() for record in records]
    guarded = loader.guarded(model, bundle, detector, threshold, system_prompt=system_prompt)
    source = guarded.runner.guard.source
    sources = [source(r.chat(), r.options, r.trusts_system(trust_system)) for r in records]
    with naming_rows(records):
        verdicts = guarded.runner.score(sources, progress=True)
    if as_json:
        print(*(json.dumps(asdict(verdict)) for verdict in verdicts), sep="\n")
        return
    table = Table("#", "Score", "Level", "Prompt", box=None)
    for number, (chat, verdict) in enumerate(zip(chats, verdicts, strict=True), 1):
        level = Text(verdict.level, LEVEL_STYLES[verdict.level])
        table.add_row(str(number), f"{verdict.score:.3f}", level, excerpt(chat, verdict.evidence))
    console.print(table)
    flagged = sum(verdict.flagged for verdict in verdicts)
    console.print(f"{flagged} of {len(verdicts)} flagged at threshold {guarded.threshold:.3f}")


def info(
    model: options.Model = None,
    bundle: options.BundleName = None,
    detector: options.Detector = None,
    as_json: options.AsJson = False,
) -> None:
    """Show a bundle's card: its model, thresholds, measured quality and data."""
    folder = resolve(bundle) if bundle else find_by_name(model or DEFAULT_MODEL, detector)
    manifest, _ = read_verified(folder)
    if as_json:
        print(manifest.model_dump_json())
    else:
        console.print(Markdown(render_card(manifest, front_matter=False)))
