"""`manifest.json`: everything about a bundle but its arrays. Reading it needs no torch."""

import hashlib
import json
from numbers import Real
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue, ValidationError

from guardgen.errors import BundleError, InputError

FORMAT = 4
MANIFEST, WEIGHTS, CARD = "manifest.json", "weights.safetensors", "README.md"

DetectorName = Literal["tokenscan", "aligntree", "latentshield"]
DEFAULT_DETECTOR: DetectorName = "tokenscan"


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Binding(_Record):
    """The model that a bundle was trained on. The canaries' states are among the arrays."""

    name: str
    dtype: str
    width: int
    depth: int
    token_ids: list[int]  # of a fixed text
    rendered_chat: str  # of a fixed chat
    canary_ids: list[list[int]]
    canary_layer: int


class Threshold(_Record):
    value: float = Field(ge=0, le=1)
    rule: str
    # Measured on the held-out rows:
    safe_flagged: float
    unsafe_caught: float | None  # None if there are no rows of its category


class Credit(_Record):
    source: str
    rows: int
    held_out: bool
    authors: str
    licence: str


class Quality(_Record):
    """A detector's and the n-gram baseline's figures on rows that neither was fitted on."""

    safe_rows: int
    unsafe_rows: int
    auroc: float
    baseline_auroc: float
    baseline_caught: float  # at a threshold set by the same rule as the default one


class Change(_Record):
    """How many of some rows were flagged before a change, and after."""

    name: str
    rows: int
    before: int
    after: int

    @classmethod
    def of(cls, name: str, before: Any, after: Any) -> "Change":
        """From each row's flag."""
        return cls(name=name, rows=len(before), before=int(sum(before)), after=int(sum(after)))

    @property
    def rates(self) -> tuple[float, float]:
        return self.before / self.rows, self.after / self.rows


class Replies(_Record):
    """What differs for the output that judges replies."""

    thresholds: dict[str, Threshold]
    category_thresholds: dict[str, dict[str, Threshold]] = {}
    fitting: dict[str, JsonValue]
    tuning: list[Change] = []


class Manifest(_Record):
    format: int = FORMAT
    detector: DetectorName
    model: Binding
    default_system: bool = True  # whether chats get the template's own system message
    layers: str | None = None  # the dotted path of the model's blocks, where it had to be named
    template_options: dict[str, JsonValue] = {}  # such as `enable_thinking`, as in training
    thresholds: dict[str, Threshold]
    command: str
    fitting: dict[str, JsonValue]
    data: list[Credit]
    quality: Quality
    # By evaluation set or group: rows, and how many of them the default threshold flagged.
    evaluation: dict[str, tuple[int, int]] = {}
    tuning: list[Change] = []  # of the latest `tune`
    categories: list[str] = []  # where there are more than one
    category_thresholds: dict[str, dict[str, Threshold]] = {}  # in place of `thresholds`
    replies: Replies | None = None

    def presets(self, category: str | None) -> dict[str, Threshold]:
        return self.category_thresholds.get(category or "", self.thresholds)

    def threshold(self, choice: float | str | None, category: str | None = None) -> float:
        if choice is None or (isinstance(choice, str) and choice in self.thresholds):
            return self.presets(category)[choice or "default"].value
        if isinstance(choice, bool) or not isinstance(choice, Real) or not 0 <= choice <= 1:
            raise InputError(
                f"threshold={choice!r} must be a number from 0 to 1, or one of this bundle's "
                f"presets: {', '.join(self.thresholds)}."
            )
        return float(choice)


def checksum(fields: dict[str, Any], weights: bytes) -> str:
    """A bundle's identity. It covers the manifest's values, not their layout, and the arrays."""
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode() + weights).hexdigest()


def read_verified(folder: Path) -> tuple[Manifest, bytes]:
    """The manifest and the bytes of the arrays, both known to be as they were saved."""
    fields = read_fields(folder)
    expected = fields.pop("checksum", None)
    try:
        weights = (folder / WEIGHTS).read_bytes()
    except OSError as error:
        raise damaged(folder, f"{WEIGHTS} cannot be read ({error.strerror})") from None
    if checksum(fields, weights) != expected:
        raise damaged(folder, "its checksum is wrong, so a file was cut short or altered")
    try:
        return Manifest.model_validate(fields), weights
    except ValidationError as error:
        first = error.errors()[0]
        raise damaged(folder, f"{MANIFEST} has a bad {first['loc']}: {first['msg']}") from None


def read_fields(folder: Path) -> dict[str, Any]:
    try:
        fields = json.loads((folder / MANIFEST).read_bytes())
    except OSError:
        raise BundleError(
            f"{folder} is not a bundle: it has no readable {MANIFEST}. Give the folder that "
            "`guardgen train --out` wrote."
        ) from None
    except ValueError:
        raise damaged(folder, f"{MANIFEST} is not valid JSON") from None
    if not isinstance(fields, dict) or not isinstance(fields.get("format"), int):
        raise damaged(folder, f"{MANIFEST} names no format")
    if fields["format"] > FORMAT:
        raise BundleError(
            f"The bundle in {folder} has format {fields['format']}, but this release of guardgen "
            f"reads formats up to {FORMAT}. Upgrade guardgen."
        )
    return fields


def damaged(folder: Path, cause: str) -> BundleError:
    return BundleError(
        f"The bundle in {folder} is damaged: {cause}. Copy or download it again, or retrain it "
        "with `guardgen train`. To change its threshold, pass threshold= instead of editing it."
    )
