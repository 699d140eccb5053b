"""Fetching the public sets at pinned commits, checked against their SHA-256."""

import os
from functools import cache
from importlib.resources import files
from pathlib import Path
from urllib.parse import quote

import pooch
from pydantic import BaseModel, TypeAdapter

from guardgen.errors import GuardError
from guardgen.runtime.home import cache_dir

_GITHUB = "https://raw.githubusercontent.com"


class Source(BaseModel):
    authors: str
    licence: str
    repo: str
    commit: str
    files: dict[str, str]  # path in the repository: SHA-256


@cache
def catalogue() -> dict[str, Source]:
    listing = files(__package__).joinpath("sources.json").read_bytes()
    return TypeAdapter(dict[str, Source]).validate_json(listing)


def fetch(name: str) -> list[Path]:
    source = catalogue()[name]
    host = (os.environ.get("GUARDGEN_CORPUS_URL") or _GITHUB).rstrip("/")
    pooch.get_logger().setLevel("WARNING")
    paths = []
    for path, sha256 in source.files.items():
        location = Path(source.repo, source.commit, path)
        target = cache_dir() / "corpus" / location
        url = f"{host}/{quote(location.as_posix())}"
        try:
            pooch.retrieve(url, f"sha256:{sha256}", target.name, target.parent)
        except (OSError, ValueError) as error:
            raise GuardError(
                f"Could not download the {name} set from {url}: {error}\nRun the command again to "
                f"resume, set GUARDGEN_CORPUS_URL to a mirror of {_GITHUB}, or train on your own "
                "files with --data."
            ) from error
        paths.append(target)
    return paths
