"""`guardgen train`, `calibrate`, `tune` and `add-category`."""

from collections.abc import Sequence
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Annotated

from rich.markdown import Markdown
from typer import Argument, Option

from guardgen.bundle.card import render_changes, render_quality, render_thresholds
from guardgen.bundle.folders import check_writable, find_by_name, install_path
from guardgen.cli import options
from guardgen.cli.display import console
from guardgen.cli.loading import DEFAULT_MODEL, Loader, detector_names, quieten_loading
from guardgen.data.records import Columns


def train(
    loader: Loader,
    model: Annotated[str, Option(help="A Hugging Face name or a local folder.")],
    more_data: options.MoreData = None,
    out: Annotated[
        Path | None, Option(help="The folder to write.", show_default="my-guard")
    ] = None,
    detector: Annotated[
        str | None,
        Option(
            help="tokenscan, aligntree, latentshield, or all (a subfolder each).",
            show_default="tokenscan",
        ),
    ] = None,
    data: options.Data = None,
    with_corpus: Annotated[
        bool, Option("--with-corpus", help="Add the public corpus to --data.")
    ] = False,
    recipe: Annotated[
        str, Option(help="default, aligntree-paper or latentshield-paper.")
    ] = "default",
    size: Annotated[
        str, Option(help="How much of the corpus: small, medium, default or large.")
    ] = "default",
    seed: Annotated[int, Option(min=0, help="The same seed gives the same bundle.")] = 0,
    ablation: Annotated[
        str | None, Option(help="A part of AlignTree: refusal, svm, multi-refusal or linear.")
    ] = None,
    text_column: options.TextColumn = None,
    label_column: options.LabelColumn = None,
    reply_column: options.ReplyColumn = None,
    overwrite: options.Overwrite = False,
    force: options.Force = False,
) -> None:
    """Train a bundle for any causal model. Run it again to resume after an interruption.

    From the public corpus and without --out, it is also installed, for every command to find.
    """
    files = options.data_files(data, more_data)
    columns = Columns(text_column, label_column, reply_column)
    installs = not (out or files or ablation) and recipe == "default"
    out, reading = out or Path("my-guard"), loader.reading
    asked: Sequence[str | None] = detector_names(["all"]) if detector == "all" else [detector]
    folders = [
        [out / str(name) if detector == "all" else out, *[install_path(model, name)] * installs]
        for name in asked
    ]
    for folder in chain(*folders):
        check_writable(folder, overwrite=overwrite)
    quieten_loading()
    from guardgen.training.train import Plan, train_bundles

    plan = Plan(recipe, size, seed, files, with_corpus, columns, ablation, **reading)
    names = list(map(plan.detector, asked))
    bundles = train_bundles(
        model, None, names, plan, progress=True, to_save=True, force=force, **loader.placement
    )
    for bundle, places in zip(bundles, folders, strict=True):
        for folder in places:
            bundle.save(folder, overwrite=overwrite)
        where = ", and installed it in ".join(map(str, places))
        console.print(
            f"\nSaved {bundle.manifest.detector} in {where}", style="bold", soft_wrap=True
        )
        console.print(Markdown(render_quality(bundle.manifest)))


def calibrate(
    loader: Loader,
    files: Annotated[list[Path], Argument(help="Ordinary traffic: prompts, or an audit log.")],
    out: Annotated[Path, Option(help="The folder to write.")],
    fpr: Annotated[float, Option(help="The share of this traffic that may be flagged.")] = 0.01,
    confidence: Annotated[float, Option(help="How sure that bound must be.")] = 0.9,
    category: options.Category = None,
    policy: options.Policy = None,
    model: options.Model = None,
    bundle: options.BundleName = None,
    detector: options.Detector = None,
    system_prompt: options.SystemPrompt = None,
    trust_system: options.TrustSystem = True,
    text_column: options.TextColumn = None,
    reply_column: options.ReplyColumn = None,
    overwrite: options.Overwrite = False,
    force: options.Force = False,
) -> None:
    """Set a bundle's thresholds from your own unlabelled traffic."""
    check_writable(out, overwrite=overwrite)
    from guardgen.bundle.store import Bundle
    from guardgen.guard.rules import Defaults, policies, read_policy
    from guardgen.training.calibration import Request, calibrated, read_traffic

    rules = read_policy(policy)
    traffic = read_traffic(files, Columns(text_column, reply=reply_column), fpr, confidence)
    guarded = cache(
        partial(
            loader.guarded,
            model,
            bundle,
            detector,
            system_prompt=system_prompt,
            trust_system=trust_system,
        )
    )
    if model and not bundle and Path(model).is_dir():  # a local copy is known only by its weights
        before = guarded().bundle
    else:
        before = Bundle.load(bundle or find_by_name(model or DEFAULT_MODEL, detector))
    for_prompts, _ = policies(before, rules, Defaults(), None)
    request = Request(fpr, confidence, force, category, for_prompts.off)
    after, changes = calibrated(before, traffic, guarded, request, progress=True)
    after.save(out, overwrite=overwrite)
    console.print(f"Saved in {out}.", soft_wrap=True)
    console.print(Markdown(f"{render_changes(changes)}\n\n{render_thresholds(after.manifest)}"))


def tune(
    loader: Loader,
    data: Annotated[
        list[Path], Option(metavar="FILE...", help="Wrongly judged prompts, with true labels.")
    ],
    out: Annotated[Path, Option(help="The folder to write.")],
    more_data: options.MoreData = None,
    model: options.Model = None,
    bundle: options.BundleName = None,
    detector: options.Detector = None,
    threshold: options.Threshold = None,
    category: options.Category = None,
    policy: options.Policy = None,
    system_prompt: options.SystemPrompt = None,
    trust_system: options.TrustSystem = True,
    text_column: options.TextColumn = None,
    label_column: options.LabelColumn = None,
    reply_column: options.ReplyColumn = None,
    overwrite: options.Overwrite = False,
    force: options.Force = False,
) -> None:
    """Correct a bundle's false alarms or misses, from a few dozen of them."""
    check_writable(out, overwrite=overwrite)
    from guardgen.training.tuning import read_corrections, tuned

    columns = Columns(text_column, label_column, reply_column)
    records = read_corrections([*data, *(more_data or ())], columns)
    settings = {"system_prompt": system_prompt, "trust_system": trust_system, "policy": policy}
    guarded = loader.guarded(model, bundle, detector, threshold, **settings)
    result = tuned(guarded, records, True, force, category)
    result.save(out, overwrite=overwrite)
    console.print(f"Saved in {out}.", soft_wrap=True)
    for old, new in ((guarded.bundle, result), (guarded.bundle.replies, result.replies)):
        if old and new and len(shifts := new.detector.shift[len(old.detector.shift) :]):
            console.print(Markdown(render_changes(new.manifest.tuning)))
            if shifts.max() > 0:
                console.print("Your own traffic may differ. Check with `guardgen calibrate`.")


def add_category(
    loader: Loader,
    name: Annotated[str, Argument(help="Such as competitors.")],
    data: Annotated[
        list[Path],
        Option(metavar="FILE...", help="Examples. Rows labelled safe are counter-examples."),
    ],
    out: Annotated[Path, Option(help="The folder to write.")],
    more_data: options.MoreData = None,
    model: options.Model = None,
    bundle: options.BundleName = None,
    system_prompt: options.SystemPrompt = None,
    trust_system: options.TrustSystem = True,
    text_column: options.TextColumn = None,
    label_column: options.LabelColumn = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Teach a bundle a category of your own, from about 30 examples."""
    check_writable(out, overwrite=overwrite)
    from guardgen.training.own_category import read_examples, with_own_category

    files, columns = [*data, *(more_data or ())], Columns(text_column, label_column)
    examples = read_examples(name, files, columns, trust_system)
    guarded = loader.guarded(model, bundle, None, system_prompt=system_prompt)
    with_own_category(guarded, name, examples, progress=True).save(out, overwrite=overwrite)
    console.print(f"Saved in {out}.", soft_wrap=True)
