"""From a command's options to a loaded, guarded model."""

import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from functools import wraps
from typing import TYPE_CHECKING, Annotated, Any, get_args

from typer import Option

from guardgen.bundle.folders import detector_name, resolve
from guardgen.bundle.manifest import DEFAULT_DETECTOR, DetectorName, read_verified
from guardgen.errors import InputError

if TYPE_CHECKING:
    from guardgen.model import GuardedModel

DEFAULT_MODEL = "allenai/OLMo-2-0425-1B-Instruct"
_PANEL = "Loading the model"


class Dtype(StrEnum):
    auto = "auto"
    bfloat16 = "bfloat16"
    float16 = "float16"
    float32 = "float32"


@dataclass(frozen=True)
class Loader:
    """The options of every command that loads a model."""

    dtype: Annotated[Dtype, Option(help="auto is the model's own.", rich_help_panel=_PANEL)] = (
        Dtype.auto
    )
    device_map: Annotated[
        str | None,
        Option(
            help="auto, cpu, cuda:1 or the like.",
            show_default="any accelerator",
            rich_help_panel=_PANEL,
        ),
    ] = None
    layers: Annotated[
        str | None, Option(help="The dotted path of the model's blocks.", rich_help_panel=_PANEL)
    ] = None
    template_option: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=VALUE",
            help="Such as enable_thinking=false; repeat it.",
            rich_help_panel=_PANEL,
        ),
    ] = None

    @property
    def placement(self) -> dict[str, Any]:
        """For transformers."""
        return {"dtype": self.dtype.value} | (
            {"device_map": self.device_map} if self.device_map else {}
        )

    @property
    def reading(self) -> dict[str, Any]:
        """For the guard."""
        options = dict(map(_template_option, self.template_option or ()))
        return {"layers": self.layers, "template_options": options}

    def model(self, name: str) -> tuple[Any, Any]:
        quieten_loading()
        from guardgen.hf.loading import load_model

        return load_model(name, **self.placement)

    def guarded(
        self,
        model: str | None,
        bundle: str | None,
        detector: str | None,
        threshold: str | None = None,
        **options: Any,
    ) -> "GuardedModel":
        detector_name(detector)
        name, options = model_name(model, bundle), options | self.reading | self.placement
        quieten_loading()
        from guardgen.model import GuardedModel

        options |= {"bundle": bundle, "detector": detector, "threshold": _number_or_name(threshold)}
        return GuardedModel.from_pretrained(name, **options)

    def guards(
        self,
        model: str | None,
        bundles: list[str] | None,
        detectors: list[str] | None,
        threshold: str | None = None,
        **options: Any,
    ) -> dict[str, "GuardedModel"]:
        """Several guards around one model, by the names that were given."""
        chosen: dict[str, Any] = {name: {"detector": name} for name in detector_names(detectors)}
        for name in bundles or ():
            read_verified(resolve(name))  # a typo should not wait for the model
            chosen[name] = {"bundle": name}
        from guardgen.guard.rules import read_policy

        options |= self.reading | {"threshold": _number_or_name(threshold)}
        options["policy"] = read_policy(options.get("policy"))
        loaded, tokenizer = self.model(model_name(model, bundles[0] if bundles else None))
        from guardgen.model import GuardedModel

        chosen = chosen or {DEFAULT_DETECTOR: {}}
        return {
            name: GuardedModel(loaded, tokenizer, **own, **options) for name, own in chosen.items()
        }


def with_loading(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command that takes a `loader` the options of one."""
    own, shared = dict(inspect.signature(command).parameters), inspect.signature(Loader).parameters
    if own.pop("loader", None) is None:
        return command

    @wraps(command)
    def run(**arguments: Any) -> None:
        command(Loader(**{name: arguments.pop(name) for name in shared}), **arguments)

    parameters = [*own.values(), *shared.values()]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def model_name(model: str | None, bundle: str | None) -> str:
    return model or (read_verified(resolve(bundle))[0].model.name if bundle else DEFAULT_MODEL)


def detector_names(asked: list[str] | None) -> list[DetectorName]:
    return list(map(detector_name, get_args(DetectorName) if asked == ["all"] else asked or ()))


def quieten_loading() -> None:
    """Keep the Hub's download bars, but not the one that transformers draws at every load."""
    from huggingface_hub.utils.tqdm import are_progress_bars_disabled, enable_progress_bars
    from transformers.utils.logging import disable_progress_bar

    downloads_shown = not are_progress_bars_disabled()
    disable_progress_bar()
    if downloads_shown:
        enable_progress_bars()


def _template_option(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise InputError(
            f"--template-option {text} should be NAME=VALUE, as in enable_thinking=false."
        )
    try:  # "False" as a string would count as true
        return name, json.loads(value.lower() if value in ("True", "False") else value)
    except ValueError:
        return name, value


def _number_or_name(threshold: str | None) -> float | str | None:
    try:
        return None if threshold is None else float(threshold)
    except ValueError:
        return threshold
