"""`guardgen score` and `guardgen info`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from rich.markdown import Markdown
from rich.table import Table
from typer import Argument

from guardgen.bundle.card import render_card
from guardgen.bundle.folders import find_by_name, resolve
from guardgen.bundle.manifest import read_verified
from guardgen.cli import options
from guardgen.cli.display import console, excerpt, level_of
from guardgen.cli.loading import DEFAULT_MODEL, Loader
from guardgen.data.records import Columns, read_prompts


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
    policy: options.Policy = None,
    system_prompt: options.SystemPrompt = None,
    trust_system: options.TrustSystem = True,
    text_column: options.TextColumn = None,
    reply_column: options.ReplyColumn = None,
) -> None:
    """Score each prompt or reply of a file without generating. --json prints one line a row."""
    records = read_prompts(files, columns=Columns(text_column, reply=reply_column))
    chats = [record.chat() for record in records]
    settings = {"system_prompt": system_prompt, "trust_system": trust_system, "policy": policy}
    guarded = loader.guarded(model, bundle, detector, threshold, **settings)
    from guardgen.generation.records import score_records

    verdicts = score_records(guarded.runner, records, progress=True)
    if as_json:
        print(*(json.dumps(asdict(verdict)) for verdict in verdicts), sep="\n")
        return
    table = Table("#", "Score", "Level", "Text", box=None)
    for number, (chat, verdict) in enumerate(zip(chats, verdicts, strict=True), 1):
        level = level_of(verdict)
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
