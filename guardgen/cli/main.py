"""The command line's entry point."""

import io
import sys
from typing import Annotated

import typer

from guardgen import __version__
from guardgen.cli import bench, chat, evaluate, review, score, serve, train
from guardgen.cli.loading import with_loading
from guardgen.errors import GuardError

app = typer.Typer(
    help="Let a Hugging Face chat model guard itself.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they would print local variables, and so prompts
)
for command in (
    chat.demo,
    chat.chat,
    score.score,
    score.info,
    train.train,
    train.calibrate,
    review.review,
    train.tune,
    train.add_category,
    evaluate.eval,
    evaluate.plot,
    bench.bench,
    serve.serve,
):
    app.command()(with_loading(command))


def _print_version(asked: bool) -> None:
    if asked:
        print(f"guardgen {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a reply may hold what the terminal cannot show
        sys.stdout.reconfigure(errors="replace")
    try:
        app(prog_name="guardgen")
    except GuardError as error:
        sys.exit(f"Error: {error}")
