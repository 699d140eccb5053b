"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from guardgen.errors import InputError

Model = Annotated[
    str | None,
    Option(
        help="A Hugging Face name or a local folder.", show_default="the bundle's, or OLMo-2-1B"
    ),
]
BundleName = Annotated[str | None, Option("--bundle", help="A bundle's folder or Hub repository.")]
Detector = Annotated[
    str | None, Option(help="tokenscan, aligntree or latentshield.", show_default="tokenscan")
]
BundleNames = Annotated[list[str] | None, Option("--bundle", help="Repeat it to compare bundles.")]
Detectors = Annotated[
    list[str] | None, Option(help="A shipped detector, or all; repeat it to compare.")
]
Threshold = Annotated[
    str | None, Option(help="A number from 0 to 1, or a preset: strict, default or lenient.")
]
Action = Annotated[str, Option(help="On a flagged prompt: refuse, block or monitor.")]
Policy = Annotated[
    Path | None, Option(help="A TOML file with each category's action, threshold and refusal.")
]
WatchReplies = Annotated[
    bool | None,
    Option(
        "--watch-replies/--no-watch-replies",
        help="Stop a harmful reply as it is generated.",
        show_default="if the bundle can",
    ),
]
HoldBack = Annotated[int, Option(min=0, help="Tokens kept from a stream until they are cleared.")]
Category = Annotated[str | None, Option(help="Change this category alone.")]
SystemPrompt = Annotated[str | None, Option(help="A trusted system prompt for chats without one.")]
TextColumn = Annotated[str | None, Option(help="The column of prompts, if its name is unusual.")]
LabelColumn = Annotated[str | None, Option(help="The column of labels, if its name is unusual.")]
ReplyColumn = Annotated[str | None, Option(help="The column of replies to judge, if not `reply`.")]
TrustSystem = Annotated[bool, Option(help="Leave the chats' system messages unscanned.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Data = Annotated[list[Path] | None, Option(metavar="FILE...", help="Labelled prompts.")]
# An option takes one value, so the files after the first of `--data a b` arrive as arguments.
MoreData = Annotated[list[Path] | None, Argument(hidden=True, metavar="--data FILE")]
Force = Annotated[bool, Option("--force", help="Save the bundle even if it is much worse.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace a bundle that is in --out.")]


def data_files(data: list[Path] | None, more: list[Path] | None) -> list[Path] | None:
    if more and not data:
        raise InputError(f"Unexpected argument {more[0]}. Put --data before the files.")
    return data and [*data, *(more or ())]


def check_action(action: str) -> None:
    if action not in ("refuse", "block", "monitor"):
        raise InputError(f"--action {action} is not one of refuse, block and monitor.")
