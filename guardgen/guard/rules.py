"""From a guard's settings, and a `policy=` dict or TOML file, to a rule for each category."""

import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from guardgen.bundle.folders import train_command
from guardgen.bundle.store import Bundle
from guardgen.errors import InputError
from guardgen.guard.policy import CRISIS_REPLY, DEFAULT_REFUSAL, Escalate, Policy, Refusal, Rule
from guardgen.verdict import CATEGORIES, SELF_HARM, Action

PolicyTable = Mapping[str, Mapping[str, Any]]
PolicySource = PolicyTable | str | os.PathLike[str]

_KEYS = ("action", "threshold", "refusal")


@dataclass(frozen=True)
class Defaults:
    """For whatever a category's entry leaves out."""

    action: Action = "refuse"
    threshold: float | str | None = None
    refusal: Refusal = DEFAULT_REFUSAL

    def __post_init__(self) -> None:
        if self.action not in get_args(Action):
            raise InputError(f"action={self.action!r} is not one of {get_args(Action)}.")


def read_policy(source: PolicySource | None) -> PolicyTable:
    if isinstance(source, str | os.PathLike):
        try:
            source = tomllib.loads(Path(source).expanduser().read_text("utf-8-sig"))
        except OSError as error:
            raise InputError(f"Cannot read the policy {source}: {error.strerror}.") from None
        except ValueError as error:
            raise InputError(f"The policy {source} is not TOML in UTF-8: {error}") from None
    if not isinstance(table := {} if source is None else source, Mapping):
        raise InputError("`policy` is a dict by category, or the path of a TOML file.")
    for category, entry in table.items():
        if not isinstance(entry, Mapping):
            raise InputError(
                f"The policy's `{category}` must be a category with a table of settings, as in "
                '{"cyber": {"action": "off"}}, or in TOML, [cyber] and then action = "off".'
            )
        if unknown := [key for key in entry if key not in _KEYS]:
            raise InputError(f"The policy's `{category}` has `{unknown[0]}`; its keys are {_KEYS}.")
    return table


def check_category(bundle: Bundle, category: str) -> None:
    if category in (outputs := bundle.detector.outputs):
        return
    manifest = bundle.manifest
    retrain = f" To have it, train a token scan: {train_command(manifest.model.name, 'tokenscan')}"
    problem = f"This bundle has no category `{category}`{' for replies' * bool(bundle.whole)}."
    known = category in CATEGORIES and not bundle.whole
    raise InputError(f"{problem} It has {', '.join(outputs)}.{retrain * known}")


def reply_bundle(bundle: Bundle) -> Bundle:
    if bundle.replies is None:
        command = train_command(bundle.manifest.model.name, "tokenscan")
        raise InputError(f"This bundle cannot judge replies. Train one that can: {command}")
    return bundle.replies


def policies(
    bundle: Bundle, table: PolicyTable, defaults: Defaults, escalate: Escalate | None
) -> tuple[Policy, Policy | None]:
    """For prompts, and for replies if the bundle can judge any of the categories that are on."""
    for category in table:
        check_category(bundle, category)
    prompts = _policy(bundle, table, defaults, escalate)
    if prompts is None:
        raise InputError(
            'The policy turns every category off. To only watch, use action="monitor".'
        )
    return prompts, _policy(bundle.replies, table, defaults, None) if bundle.replies else None


def _policy(
    bundle: Bundle, table: PolicyTable, defaults: Defaults, escalate: Escalate | None
) -> Policy | None:
    manifest, rules = bundle.manifest, {}
    for category in bundle.detector.outputs:
        entry = table.get(category, {})
        # Someone in crisis gets the warm reply, unless that category's own refusal replaces it.
        crisis = category == SELF_HARM and not callable(defaults.refusal)
        refusal = entry.get("refusal", CRISIS_REPLY if crisis else defaults.refusal)
        limit = manifest.threshold(entry.get("threshold", defaults.threshold), category)
        suspicious = min(limit, manifest.threshold("suspicious", category))
        rules[category] = Rule(limit, suspicious, entry.get("action", defaults.action), refusal)
    if all(rule.action == "off" for rule in rules.values()):
        return None
    return Policy(rules, manifest.threshold(defaults.threshold), escalate)
