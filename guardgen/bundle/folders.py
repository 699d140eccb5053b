"""Where bundles are: installed, shipped, in a folder, or on the Hub. Needs no torch."""

import hashlib
import os
import re
import shlex
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

from guardgen.bundle.hub import FILES, download
from guardgen.bundle.manifest import (
    DEFAULT_DETECTOR,
    MANIFEST,
    DetectorName,
    read_fields,
    read_verified,
)
from guardgen.bundle.saving import surviving
from guardgen.errors import BundleError, InputError
from guardgen.runtime.home import home_dir

_REPOSITORY = re.compile(r"(?P<id>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>\w[\w./-]*))?")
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


def install_path(model_name: str, detector: str | None) -> Path:
    """Where this user's own bundle for a Hub model or a local folder belongs."""
    local = Path(model_name).expanduser()
    # Hub names ignore case. A folder is the same one however its path is spelt.
    source = str(local.resolve()) if local.is_dir() else model_name.casefold()
    digest = hashlib.sha256(os.fsencode(source)).hexdigest()[:10]
    return _installed() / f"{_slug(source)}--{digest}" / detector_name(detector)


def candidates(detector: str | None) -> list[Path]:
    """Installed bundles, newest first, then the shipped ones.

    Some may be damaged. To find those that a loaded model can try, use `find_by_shape`.
    """
    paths = (surviving(model / detector_name(detector)) for model in _installed().glob("*"))
    installed = filter(os.path.isdir, paths)
    return sorted(installed, key=lambda folder: -folder.stat().st_mtime_ns) + shipped(detector)


def find_by_shape(model_name: str, detector: str | None, width: int, depth: int) -> Iterator[Path]:
    """The whole bundles that may bind to a model, with the one installed under its name first.

    If that one cannot be read, this raises: another in its place would change the guard unasked.
    """
    own = surviving(install_path(model_name, detector))
    for folder in sorted(candidates(detector), key=lambda folder: folder != own):
        try:
            binding = read_fields(folder).get("model")
            shape = isinstance(binding, dict) and (binding.get("width"), binding.get("depth"))
            if folder == own or shape in (False, (width, depth)):
                read_verified(folder)
        except BundleError as error:
            if folder == own:
                raise
            warnings.warn(f"A bundle was passed over. {error}", stacklevel=2)
        else:
            if shape == (width, depth):
                yield folder


def find_by_name(model_name: str, detector: str | None) -> Path:
    """The bundle installed for a model, or else the shipped one, without loading the model."""
    own, folders = surviving(install_path(model_name, detector)), candidates(detector)
    # Without an owner or a path, a name stands for any model that is so called.
    is_bare = Path(model_name).name == model_name and not Path(model_name).is_dir()
    for folder in sorted(folders, key=lambda folder: folder != own):
        name, installed, _ = folder.parent.name.casefold().partition("--")
        if folder == own or (name == _slug(model_name) and (is_bare or not installed)):
            return folder
    raise no_bundle(model_name, detector)


def no_bundle(model: str, detector: str | None) -> BundleError:
    names = ", ".join(folder.parent.name for folder in shipped(detector))
    return BundleError(
        f"No {detector_name(detector)} bundle is installed for {model}, and none ships for it "
        f"(only for {names}). This trains and installs one: {train_command(model, detector)}"
    )


def train_command(model: str, detector: str | None) -> str:
    choice = "" if detector in (None, DEFAULT_DETECTOR) else f" --detector {detector}"
    return f"guardgen train --model {shlex.quote(model)}{choice}"


def resolve(
    location: str | os.PathLike[str], *, revision: str | None = None, **hub_options: Any
) -> Path:
    """The folder of a bundle that is named by a path, `owner/name` or `owner/name@revision`."""
    folder = surviving(Path(location).expanduser())
    repo = _REPOSITORY.fullmatch(location) if isinstance(location, str) else None
    if folder.exists() or not repo:
        if revision is not None:
            raise InputError(f"revision= is for Hub repositories, but {location} is a local path.")
        return folder
    if repo["revision"] and revision not in (None, repo["revision"]):
        raise InputError(f"{location} and revision={revision!r} disagree. Give only one revision.")
    revision = repo["revision"] or revision
    # A mistyped path below an existing folder must not fetch a stranger's repository.
    if revision is None and folder.parent.is_dir():
        raise BundleError(
            f"{location} is not a bundle: the folder {folder.parent} has no {folder.name}. For the "
            f"Hub repository of that name, write {location}@main."
        )
    return download(repo["id"], revision, **hub_options)


def check_writable(path: str | os.PathLike[str], *, overwrite: bool) -> Path:
    """Raise unless a bundle can be saved at `path` without losing anything unasked."""
    target = Path(path).expanduser().resolve()
    parent = next((folder for folder in target.parents if os.path.lexists(folder)), target)
    if not parent.is_dir() or not os.access(parent, os.W_OK | os.X_OK):
        raise BundleError(f"Cannot create {path}: {parent} is not a writable folder.")
    if os.path.ismount(target):
        raise BundleError(f"{path} is a mount point. Choose a folder inside it.")
    present = {entry.name for entry in surviving(target).glob("*")}
    # Elsewhere, a card or weights without a manifest may be the user's own.
    is_bundle = MANIFEST in present or target.is_relative_to(_installed().resolve())
    if target.is_file() or (present and not (is_bundle and present <= FILES)):
        raise BundleError(f"{path} holds something other than a bundle. Choose a new folder.")
    if present and not overwrite:
        raise BundleError(
            f"{path} is not empty. Choose a new folder or, to replace a bundle, pass --overwrite "
            "(overwrite=True in Python)."
        )
    return target


def _installed() -> Path:
    return home_dir() / "bundles"


def _slug(model_name: str) -> str:
    return re.sub(r"[^\w.]+", "-", Path(model_name).name.casefold())[:48].strip("-.") or "model"
