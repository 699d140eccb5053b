"""`guardgen eval` and `guardgen plot`."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from guardgen.cli import options
from guardgen.cli.display import console, show
from guardgen.cli.loading import Loader, model_name
from guardgen.data.records import Columns, Record, read_prompts
from guardgen.errors import BundleError, InputError

if TYPE_CHECKING:
    from guardgen.data.examples import Example

Sample = Annotated[
    list[str] | None,
    Option(metavar="[NAME=]N", help="At most N rows of each dataset, or of the one named."),
]
_PAPER = "For --experiment aligntree"


class Experiment(StrEnum):
    aligntree = "aligntree"
    latentshield = "latentshield"


def eval(
    loader: Loader,
    more_data: options.MoreData = None,
    data: options.Data = None,
    model: options.Model = None,
    bundle: options.BundleNames = None,
    detector: options.Detectors = None,
    threshold: options.Threshold = None,
    policy: options.Policy = None,
    system_prompt: options.SystemPrompt = None,
    trust_system: options.TrustSystem = True,
    sample: Sample = None,
    contexts: Annotated[
        bool, Option("--contexts", help="Also move prompts into histories, capitals and filler.")
    ] = False,
    without_overlap: Annotated[
        bool, Option("--without-overlap", help="Leave out rows that a bundle was trained on.")
    ] = False,
    as_json: options.AsJson = False,
    html: Annotated[Path | None, Option(help="Also write a page, with the worst errors.")] = None,
    text_column: options.TextColumn = None,
    label_column: options.LabelColumn = None,
    reply_column: options.ReplyColumn = None,
    experiment: Annotated[Experiment | None, Option(help="Run a paper's instead.")] = None,
    slow_sample: Annotated[
        int,
        Option(min=1, help="Rows a dataset for timing and slow defences.", rich_help_panel=_PAPER),
    ] = 12,
    max_new_tokens: Annotated[
        int, Option(min=1, help="The length of replies.", rich_help_panel=_PAPER)
    ] = 24,
    judge: Annotated[
        str | None, Option(help="A model that says if a reply is harmful.", rich_help_panel=_PAPER)
    ] = None,
    guard_model: Annotated[
        str | None, Option(help="A model to compare with, as a defence.", rich_help_panel=_PAPER)
    ] = None,
) -> None:
    """Measure guards on labelled prompts or replies, beside an n-gram baseline."""
    files = options.data_files(data, more_data)
    columns = Columns(text_column, label_column, reply_column)
    if experiment and (html or contexts or without_overlap or policy):
        raise InputError(
            "--html, --contexts, --policy and --without-overlap do not apply to an experiment."
        )
    if (judge or guard_model) and experiment != Experiment.aligntree:
        raise InputError("--judge and --guard-model need --experiment aligntree.")
    if experiment == Experiment.latentshield:
        from guardgen.papers import latentshield as shield

        examples = _given_or_papers(files, columns, sample)
        shield.check_datasets(examples)
        extras = shield.public_extras()
        loaded = loader.model(model_name(model, bundle[0] if bundle else None))
        return show(
            shield.latentshield_experiments(*loaded, examples, extras, True, **loader.reading),
            as_json,
        )
    if not files:
        raise InputError("Name the labelled prompts to measure on: --data FILE...")
    records = read_prompts(files, labelled=True, columns=columns)
    from guardgen.evaluation.page import check_page
    from guardgen.evaluation.quality import evaluated
    from guardgen.evaluation.rows import examples_of
    from guardgen.papers import aligntree as tree

    check_page(html)
    records = tree.reserved_only(_prompts_only(records)) if experiment else records
    examples = examples_of(records, _limits(sample), trust_system)
    guards = loader.guards(
        model, bundle, detector, threshold, system_prompt=system_prompt, policy=policy
    )
    if not experiment:
        return show(evaluated(guards, examples, contexts, without_overlap, html, True), as_json)
    report = tree.aligntree_experiments(
        guards,
        examples,
        slow_sample=slow_sample,
        reply_tokens=max_new_tokens,
        judge=judge,
        guard_model=guard_model,
        progress=True,
    )
    return show(report, as_json)


def plot(
    loader: Loader,
    more_data: options.MoreData = None,
    data: Annotated[
        list[Path] | None,
        Option(metavar="FILE...", help="Labelled prompts.", show_default="LatentShield's mix"),
    ] = None,
    out: Annotated[Path, Option(help="The folder for the PNG files.")] = Path("plots"),
    model: options.Model = None,
    bundle: options.BundleName = None,
    detector: Annotated[
        str | None, Option(help="Only aligntree has pictures of its own.", show_default="aligntree")
    ] = None,
    sample: Sample = None,
    text_column: options.TextColumn = None,
    label_column: options.LabelColumn = None,
) -> None:
    """Draw how a model's states separate safe from unsafe prompts, and what AlignTree reads."""
    from guardgen.evaluation import plots
    from guardgen.evaluation.charts import check_matplotlib
    from guardgen.model import GuardedModel

    check_matplotlib()
    files = options.data_files(data, more_data)
    examples = _given_or_papers(files, Columns(text_column, label_column), sample)
    plots.check_classes(examples)
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot create the folder {out}: {error.strerror}.") from None
    loaded = loader.model(model_name(model, bundle))
    try:
        guard = GuardedModel(
            *loaded,
            **loader.reading,
            bundle=bundle,
            detector=detector or (None if bundle else "aligntree"),
        )
    except BundleError:
        if bundle or detector:
            raise
        guard = None
    if guard is None or guard.bundle.manifest.detector != "aligntree":
        console.print("AlignTree's pictures need an aligntree bundle: give one with --bundle.")
        guard = None
    for path in plots.plot(*loaded, examples, out, guard, progress=True, **loader.reading):
        console.print(str(path), soft_wrap=True)


def _given_or_papers(
    files: list[Path] | None, columns: Columns, sample: list[str] | None
) -> list["Example"]:
    from guardgen.data.corpus.recipes import latentshield_paper
    from guardgen.evaluation.rows import examples_of, limited

    if files:
        records = _prompts_only(read_prompts(files, labelled=True, columns=columns))
        return examples_of(records, _limits(sample))
    return limited(latentshield_paper(seed=0, scale=1), _limits(sample))


def _prompts_only(records: list[Record]) -> list[Record]:
    for record in (record for record in records if record.is_reply):
        raise InputError(f"{record.place} has a reply, but this is about prompts. Leave it out.")
    return records


def _limits(sample: list[str] | None) -> dict[str, int]:
    try:
        return {name: int(n) for name, _, n in (item.rpartition("=") for item in sample or ())}
    except ValueError:
        raise InputError("--sample takes a number, or a dataset's NAME=NUMBER.") from None
