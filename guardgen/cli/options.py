"""Options that several commands share, and the guarded model that they describe."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from guardgen.bundle.folders import detector_name, resolve
from guardgen.bundle.manifest import read_verified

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
Threshold = Annotated[
    str | None, Option(help="A number from 0 to 1, or a preset: strict, default or lenient.")
]
SystemPrompt = Annotated[str | None, Option(help="A trusted system prompt for chats without one.")]
TextColumn = Annotated[str | None, Option(help="The column of prompts, if its name is unusual.")]
LabelColumn = Annotated[str | None, Option(help="The column of labels, if its name is unusual.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace a bundle that is in --out.")]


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

    return GuardedModel.from_pretrained(
        name, bundle=bundle, detector=detector, threshold=_number_or_name(threshold), **options
    )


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
