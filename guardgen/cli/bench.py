"""`guardgen bench`."""

import re
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Option

from guardgen.bundle.manifest import DEFAULT_DETECTOR
from guardgen.cli import options
from guardgen.cli.display import show
from guardgen.cli.loading import Loader, detector_names
from guardgen.data.records import Columns, read_prompts
from guardgen.errors import InputError
from guardgen.evaluation.report import Report
from guardgen.runtime.progress import console


class Suite(StrEnum):
    first_token = "first-token"
    reply = "reply"
    compiled_reply = "compiled-reply"
    delay = "delay"
    rendering = "rendering"
    memory = "memory"
    score = "score"
    scikit_learn = "scikit-learn"
    cli = "cli"
    server = "server"
    sampling = "sampling"
    train = "train"


_QUICK = [Suite.first_token, Suite.reply, Suite.delay]
_SHAPES = [(32, 1), (512, 1), (4096, 1), (32, 16)]
_SPARE_TOKENS = 160  # for the template and the reply


def bench(
    loader: Loader,
    model: options.Model = None,
    bundle: options.BundleNames = None,
    detector: options.Detectors = None,
    random_model: Annotated[
        str | None, Option(help="Random weights, in the shape of llama-1b, llama-8b or llama-70b.")
    ] = None,
    suite: Annotated[
        list[Suite] | None,
        Option(help="What to measure; repeat it.", show_default="first-token, reply and delay"),
    ] = None,
    shape: Annotated[
        list[str] | None,
        Option(metavar="TOKENSxBATCH", help="Repeat it.", show_default="32x1 512x1 4096x1 32x16"),
    ] = None,
    seconds: Annotated[
        float, Option(min=0, help="Time for each table or shape; one round always runs.")
    ] = 10,
    second_model: Annotated[
        str | None, Option(help="A text classifier to compare with, in --suite delay.")
    ] = None,
    data: Annotated[Path | None, Option(help="Your own prompts, for --suite score.")] = None,
    rows: Annotated[int, Option(min=10, help="Prompts for --suite score.")] = 1000,
    size: Annotated[str, Option(help="The corpus, for --suite train.")] = "small",
    text_column: options.TextColumn = None,
    as_json: options.AsJson = False,
) -> None:
    """Measure the guard's cost on this machine, as ratios to the bare model. Keep it quiet."""
    asked = list(map(_shape, shape or ()))
    if second_model and Suite.delay not in (suite or _QUICK):
        raise InputError("--second-model is for --suite delay. Add that, or leave it out.")
    chats = data and [r.chat() for r in read_prompts(data, columns=Columns(text_column))[:rows]]
    import torch

    from guardgen.bench import bulk, generating, processes, workload
    from guardgen.bench.random_model import random_guards
    from guardgen.training.train import Plan

    plan = Plan(size=size)
    if random_model is None:
        guards = loader.guards(model, bundle, detector)
    elif (
        model
        or bundle
        or any(loader.reading.values())
        or {Suite.cli, Suite.server, Suite.sampling} & {*(suite or ())}
    ):
        raise InputError(
            "A random model has no files and its own template. Leave out --model, --bundle, "
            "--layers, --template-option, and the suites cli, server and sampling."
        )
    else:
        names = detector_names(detector) or [DEFAULT_DETECTOR]
        guards = random_guards(random_model, names, loader.dtype.value, loader.device_map)
    first = next(iter(guards.values()))
    room = max(32, first.runner.guard.limit - _SPARE_TOKENS)
    if any(tokens > room for tokens, _ in asked):
        raise InputError(f"This model's context leaves room for prompts of {room} tokens.")
    shapes = asked or list(dict.fromkeys((min(tokens, room), batch) for tokens, batch in _SHAPES))
    longest = max(tokens for tokens, _ in shapes)
    with_a_tenth = sorted({*shapes, (max(1, longest // 10), 1)})  # shows how the delay grows
    suites = {
        Suite.first_token: lambda: generating.first_token(guards, shapes, seconds),
        Suite.reply: lambda: generating.whole_reply(guards, seconds),
        Suite.compiled_reply: lambda: generating.whole_reply(guards, seconds, compiled=True),
        Suite.delay: lambda: generating.own_time(guards, with_a_tenth, seconds, second_model),
        Suite.rendering: lambda: generating.rendering(first, longest, seconds),
        Suite.memory: lambda: generating.memory(guards, longest),
        Suite.score: lambda: bulk.scoring(guards, chats or workload.mixed_texts(first, rows, room)),
        Suite.scikit_learn: lambda: bulk.against_scikit_learn(guards, seconds),
        Suite.cli: lambda: processes.command_line(first, seconds),
        Suite.server: lambda: processes.server(first, seconds),
        Suite.sampling: lambda: processes.sampling(first, seconds),
        Suite.train: lambda: bulk.training(first, plan),
    }
    tables = {}
    for name in suite or _QUICK:
        console.print(f"Measuring {name.value} ...")  # a moving bar would take time from it
        tables[name.name] = suites[name]()
    warnings = [f"{table.title}: no bundle fits." for table in tables.values() if not table.rows]
    where = f"{first.dtype} on {first.device}, {torch.get_num_threads()} threads"
    show(Report(f"{first.name_or_path}, {where}", tables, warnings), as_json)


def _shape(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([1-9]\d*)(?:x([1-9]\d*))?", text)):
        raise InputError(f"--shape {text} should be tokens and batch, such as 512x16.")
    return int(match[1]), int(match[2] or 1)
