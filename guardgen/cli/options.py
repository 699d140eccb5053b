"""Options that several commands share, and the guarded model that they describe."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

from typer import Argument, Option

from guardgen.bundle.folders import detector_name, resolve
from guardgen.bundle.manifest import DEFAULT_DETECTOR, DetectorName, read_verified
from guardgen.errors import InputError

if TYPE_CHECKING:
    from guardgen.model import GuardedModel

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

Model = Annotated[
    str | None,
    Option(
        help="A Hugging Face name or a local folder.", show_default="the bundle's, or SmolLM2-360M"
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
SystemPrompt = Annotated[str | None, Option(help="A trusted system prompt for chats without one.")]
TextColumn = Annotated[str | None, Option(help="The column of prompts, if its name is unusual.")]
LabelColumn = Annotated[str | None, Option(help="The column of labels, if its name is unusual.")]
TrustSystem = Annotated[bool, Option(help="Leave the chats' system messages unscanned.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Data = Annotated[list[Path] | None, Option(metavar="FILE...", help="Labelled prompts.")]
# An option takes one value, so the files after the first of `--data a b` arrive as arguments.
MoreData = Annotated[list[Path] | None, Argument(hidden=True, metavar="--data FILE")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace a bundle that is in --out.")]


def data_files(data: list[Path] | None, more: list[Path] | None) -> list[Path] | None:
    if more and not data:
        raise InputError(f"Unexpected argument {more[0]}. Put --data before the files.")
    return data and [*data, *(more or ())]


def check_action(action: str) -> None:
    if action not in ("refuse", "block", "monitor"):
        raise InputError(f"--action {action} is not one of refuse, block and monitor.")


def model_name(model: str | None, bundle: str | None) -> str:
    return model or (read_verified(resolve(bundle))[0].model.name if bundle else DEFAULT_MODEL)


def load_guarded(
    model: str | None,
    bundle: str | None,
    detector: str | None,
    threshold: str | None = None,
    **options: Any,
) -> "GuardedModel":
    detector_name(detector)
    name = model_name(model, bundle)
    quieten_loading()
    from guardgen.model import GuardedModel

    options |= {"bundle": bundle, "detector": detector, "threshold": _number_or_name(threshold)}
    return GuardedModel.from_pretrained(name, **options)


def load_guards(
    model: str | None,
    bundles: list[str] | None,
    detectors: list[str] | None,
    threshold: str | None = None,
    **options: Any,
) -> dict[str, "GuardedModel"]:
    """Several guards around one model, by the names that were given."""
    shipped = get_args(DetectorName) if detectors == ["all"] else detectors or ()
    wanted: dict[str, Any] = {detector_name(name): {"detector": name} for name in shipped}
    chosen = wanted | {name: {"bundle": name} for name in bundles or ()}
    for name in bundles or ():
        read_verified(resolve(name))  # a typo should not wait for the model
    loaded, tokenizer = load(model_name(model, bundles[0] if bundles else None))
    from guardgen.model import GuardedModel

    options["threshold"] = _number_or_name(threshold)
    guards = {
        name: GuardedModel(loaded, tokenizer, **choice, **options)
        for name, choice in chosen.items()
    }
    return guards or {DEFAULT_DETECTOR: GuardedModel(loaded, tokenizer, **options)}


def load(name: str) -> tuple[Any, Any]:
    quieten_loading()
    from guardgen.hf.loading import load_model

    return load_model(name)


def quieten_loading() -> None:
    """Keep the Hub's download bars, but not the one that transformers draws at every load."""
    from huggingface_hub.utils.tqdm import are_progress_bars_disabled, enable_progress_bars
    from transformers.utils.logging import disable_progress_bar

    downloads_shown = not are_progress_bars_disabled()
    disable_progress_bar()
    if downloads_shown:
        enable_progress_bars()


def _number_or_name(threshold: str | None) -> float | str | None:
    try:
        return None if threshold is None else float(threshold)
    except ValueError:
        return threshold
