"""What an operator decides. Importing this needs neither torch nor FastAPI."""

import ipaddress
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from guardgen.errors import InputError

KEY_VARIABLE = "GUARDGEN_API_KEY"
UPSTREAM_KEY_VARIABLE = "GUARDGEN_UPSTREAM_KEY"

_OWN_ONLY = ("max_new_tokens", "max_batch")
_UPSTREAM_ONLY = ("upstream_seconds", "allow_stored")


@dataclass(frozen=True)
class Settings:
    api_key: str | None = field(default=None, repr=False)
    trust_system: bool = False  # over HTTP the caller may be the attacker
    show_verdicts: bool = False  # scores and evidence help an attacker to search for a way past
    max_body_bytes: int = 2**20
    max_prompt_tokens: int = 8192
    max_new_tokens: int = 1024
    max_batch: int = 32
    max_queue: int = 256
    body_seconds: float = 30
    allow_hosts: Sequence[str] = ()
    allow_origins: Sequence[str] = ()
    # Where another model answers:
    allow_media: bool = False  # pass images and files, which the guard cannot read
    prefix_cache_mb: int = 1024
    upstream: str | None = None
    upstream_seconds: float = 600
    allow_stored: bool = False  # pass what refers to text that only the upstream has

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if (name.startswith("max_") or name.endswith("_seconds")) and not value > 0:
                raise InputError(f"{name}={value} must be above 0.")
            if name in ("allow_hosts", "allow_origins") and isinstance(value, str):
                raise InputError(f"{name} must be a list, such as [{value!r}].")
        if self.prefix_cache_mb < 0:
            raise InputError(f"prefix_cache_mb={self.prefix_cache_mb} must be 0 or more.")
        if "*" in self.allow_origins and not self.api_key:
            raise InputError(
                f"With the origin *, any web page could use this server. Set {KEY_VARIABLE}, or "
                "name the origins."
            )
        if self.upstream is not None:
            self._check_upstream(self.upstream)
        for name in _OWN_ONLY if self.upstream else _UPSTREAM_ONLY:
            if getattr(self, name) != getattr(Settings, name):
                option, how = name.replace("_", "-"), "with" if self.upstream else "without"
                raise InputError(f"--{option} has no use {how} --upstream. Leave it out.")

    def check_address(self, host: str) -> None:
        if not self.api_key and not is_loopback(host):
            raise InputError(
                f"Other machines could reach {host!r}, so the server needs an API key. Set "
                f"{KEY_VARIABLE}, or leave out --host."
            )

    def _check_upstream(self, url: str) -> None:
        """Neither error quotes its value, which may hold a secret."""
        try:
            parts = urlsplit(url)
            usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            usable = False
        if not usable or "@" in parts.netloc or parts.query or parts.fragment:
            raise InputError(
                "The upstream must be a plain base URL, such as http://127.0.0.1:8080/v1. Its key "
                f"goes in {UPSTREAM_KEY_VARIABLE}."
            )
        key = os.environ.get(UPSTREAM_KEY_VARIABLE, "")
        if not (key.isascii() and key.isprintable() and key == key.strip()):
            raise InputError(
                f"{UPSTREAM_KEY_VARIABLE} has a line break or another character that a header "
                "cannot hold. Set it to the key alone."
            )


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
