"""A bundle's files on the Hugging Face Hub. Needs no torch."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from guardgen.bundle.manifest import CARD, MANIFEST, WEIGHTS
from guardgen.errors import BundleError

FILES = frozenset({MANIFEST, WEIGHTS, CARD})


def download(repo_id: str, revision: str | None, **options: Any) -> Path:
    from huggingface_hub import errors, snapshot_download

    name = f"{repo_id}@{revision}" if revision else repo_id
    try:
        folder = snapshot_download(repo_id, revision=revision, allow_patterns=[*FILES], **options)
    except errors.RevisionNotFoundError as error:
        raise BundleError(f"{repo_id} has no branch, tag or commit {revision!r}.") from error
    except Exception as error:  # the errors of the Hub's transports share no narrower base
        if isinstance(error, errors.LocalEntryNotFoundError) and options.get("local_files_only"):
            raise BundleError(
                f"{name} is neither a folder nor in the Hub's cache, and local_files_only=True "
                "forbids a download. Load it once without that option."
            ) from error
        raise BundleError(
            f"{name} is neither a folder nor a Hub repository that could be downloaded "
            f"({_cause(error)}). Check the name, the connection and the disk, log in if the "
            "repository is private, and try again."
        ) from error
    if not Path(folder, MANIFEST).exists():
        raise BundleError(
            f"The repository {name} is not a bundle: it has no {MANIFEST}. Give one that "
            "`Bundle.push_to_hub` wrote."
        )
    return Path(folder)


def upload(
    repo_id: str,
    files: Mapping[str, bytes],
    message: str,
    *,
    private: bool,
    overwrite: bool,
    token: str | None,
) -> str:
    """Returns the name that loads exactly these files: `owner/name@commit`."""
    from huggingface_hub import CommitOperationAdd, HfApi

    hub = HfApi(token=token)
    try:
        repo_id = hub.create_repo(repo_id, private=private, exist_ok=True).repo_id
        # The Hub leaves the visibility of an existing repository as it is, whatever was asked.
        _check_visibility(repo_id, hub.repo_info(repo_id).private is True, private)
        _check_contents(repo_id, set(hub.list_repo_files(repo_id)) - {".gitattributes"}, overwrite)
        additions = [CommitOperationAdd(name, content) for name, content in files.items()]
        return f"{repo_id}@{hub.create_commit(repo_id, additions, commit_message=message).oid}"
    except BundleError:
        raise
    except Exception as error:
        raise BundleError(
            f"Cannot upload to {repo_id} ({_cause(error)}). Check the name, the connection, and "
            "that your token may write there."
        ) from error


def _check_visibility(repo_id: str, is_private: bool, private: bool) -> None:
    if private and not is_private:
        raise BundleError(
            f"The repository {repo_id} is public, so nothing was uploaded. Choose a private one "
            "or, to publish the bundle, pass private=False."
        )
    if is_private and not private:
        warnings.warn(f"{repo_id} stays private. Publish it in its settings.", stacklevel=4)


def _check_contents(repo_id: str, present: set[str], overwrite: bool) -> None:
    if not present <= {CARD} and not {MANIFEST, WEIGHTS} <= present:
        raise BundleError(
            f"The repository {repo_id} holds something other than a bundle. Choose a new one."
        )
    if present and not overwrite:
        raise BundleError(
            f"The repository {repo_id} is not empty. Choose a new one or, to replace its "
            f"{'bundle' if MANIFEST in present else CARD}, pass overwrite=True."
        )


def _cause(error: Exception) -> str:
    status = getattr(getattr(error, "response", None), "status_code", None)
    return f"HTTP {status}" if status else getattr(error, "strerror", None) or type(error).__name__
