"""`guardgen train`."""

from pathlib import Path
from typing import Annotated, get_args

from rich.markdown import Markdown
from typer import Argument, Option

from guardgen.bundle.card import render_quality
from guardgen.bundle.folders import check_writable
from guardgen.bundle.manifest import DetectorName
from guardgen.cli import options
from guardgen.cli.display import console
from guardgen.errors import InputError
from guardgen.files.prompts import Columns

Data = Annotated[list[Path] | None, Option(metavar="FILE...", help="Labelled prompts.")]
# An option takes one value, so the files after the first of `--data a b` arrive as arguments.
MoreData = Annotated[list[Path] | None, Argument(hidden=True, metavar="")]


def data_files(data: list[Path] | None, more: list[Path] | None) -> list[Path] | None:
    if more and not data:
        raise InputError(f"Unexpected argument {more[0]}. Put --data before the files.")
    return data and [*data, *(more or ())]


def train(
    model: Annotated[str, Option(help="A Hugging Face name or a local folder.")],
    more_data: MoreData = None,
    out: Annotated[Path, Option(help="The folder to write.")] = Path("my-guard"),
    detector: Annotated[
        str | None,
        Option(
            help="tokenscan, aligntree, latentshield, or all (a subfolder each).",
            show_default="tokenscan",
        ),
    ] = None,
    data: Data = None,
    with_corpus: Annotated[
        bool, Option("--with-corpus", help="Add the public corpus to --data.")
    ] = False,
    recipe: Annotated[
        str, Option(help="default, aligntree-paper or latentshield-paper.")
    ] = "default",
    size: Annotated[
        str, Option(help="How much of the corpus: small, default or large.")
    ] = "default",
    seed: Annotated[int, Option(min=0, help="The same seed gives the same bundle.")] = 0,
    layers: Annotated[str | None, Option(help="The dotted path of the model's blocks.")] = None,
    text_column: options.TextColumn = None,
    label_column: options.LabelColumn = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Train a bundle for any causal model. Run it again to resume after an interruption."""
    files = data_files(data, more_data)
    folders = (
        {name: out / name for name in get_args(DetectorName)}
        if detector == "all"
        else {detector: out}
    )
    for folder in folders.values():
        check_writable(folder, overwrite=overwrite)
    options.quieten_loading()
    from guardgen.training.train import Plan, train_bundles

    plan = Plan(recipe, size, seed, files, with_corpus, Columns(text_column, label_column))
    names = [plan.detector(name) for name in folders]
    bundles = train_bundles(model, None, names, plan, layers=layers, progress=True)
    for bundle, folder in zip(bundles, folders.values(), strict=True):
        bundle.save(folder, overwrite=overwrite)
        console.print(
            f"\nSaved {bundle.manifest.detector} in {folder}", style="bold", soft_wrap=True
        )
        console.print(Markdown(render_quality(bundle.manifest)))
