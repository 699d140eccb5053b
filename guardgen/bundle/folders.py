"""Where bundles are: shipped with the package, in a folder, or on the Hub. Needs no torch."""

import os
import re
import shlex
from pathlib import Path
from typing import get_args

from guardgen.bundle.manifest import CARD, DEFAULT_DETECTOR, MANIFEST, WEIGHTS, DetectorName
from guardgen.errors import BundleError, InputError

_FILES = [MANIFEST, WEIGHTS, CARD]
_PACKAGE = Path(__file__).parent.parent


def detector_name(name: str | None) -> DetectorName:
    names: tuple[DetectorName, ...] = get_args(DetectorName)
    for known in names:
        if known == (name or DEFAULT_DETECTOR):
            return known
    raise InputError(f"detector={name!r} is not one of {names}.")


def shipped(detector: str | None) -> list[Path]:
    # A wheel holds the folder inside the package; a checkout, beside it.
    root = (
        _PACKAGE / "artifacts"
        if (_PACKAGE / "artifacts").is_dir()
        else _PACKAGE.parent / "artifacts"
    )
    return sorted(root.glob(f"*/{detector_name(detector)}"))


def shipped_by_name(model: str, detector: str | None) -> Path:
    for folder in shipped(detector):
        if folder.parent.name.casefold() == Path(model).name.casefold():
            return folder
    raise no_bundle(model, detector)


def no_bundle(model: str, detector: str | None) -> BundleError:
    names = ", ".join(folder.parent.name for folder in shipped(detector))
    return BundleError(
        f"No bundle ships for {model} (only for {names}). Train one, then pass "
        f'bundle="my-guard" or --bundle my-guard: {train_command(model, detector)}'
    )


def train_command(model: str, detector: str | None) -> str:
    choice = f" --detector {detector}" if detector else ""
    return f"guardgen train --model {shlex.quote(model)}{choice} --out my-guard"


def resolve(location: str | os.PathLike[str]) -> Path:
    folder = Path(location).expanduser()
    is_repo_id = isinstance(location, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", location)
    # A mistyped path below an existing folder must not fetch a stranger's repository.
    if folder.parent.exists() or not is_repo_id:
        return folder
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(str(location), allow_patterns=_FILES))
    except (OSError, ValueError) as error:
        raise BundleError(
            f"{location} is neither a folder nor a Hub repository that could be downloaded "
            f"({type(error).__name__}). Check the name, and log in if the repository is private."
        ) from error


def check_writable(path: str | os.PathLike[str], *, overwrite: bool) -> Path:
    """Raise unless a bundle can be saved at `path` without losing anything unasked."""
    target = Path(path).expanduser().resolve()
    parent = next(folder for folder in target.parents if folder.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise BundleError(f"Cannot create {path}: {parent} is not a writable folder.")
    if target.is_file() or any(entry.name not in _FILES for entry in target.glob("*")):
        raise BundleError(f"{path} holds something other than a bundle. Choose a new folder.")
    if any(target.glob("*")) and not (overwrite and (target / MANIFEST).exists()):
        raise BundleError(
            f"{path} is not empty. Choose a new folder or, to replace a bundle, pass --overwrite "
            "(overwrite=True in Python)."
        )
    return target
