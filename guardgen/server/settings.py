"""What an operator decides. Importing this needs neither torch nor FastAPI."""

import ipaddress
from dataclasses import dataclass, field

from guardgen.errors import InputError

KEY_VARIABLE = "GUARDGEN_API_KEY"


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
    allow_media: bool = False  # for LiteLLM: pass images and files, which the guard cannot read

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name.startswith(("max_", "body_")) and not value > 0:
                raise InputError(f"{name}={value} must be above 0.")

    def check_address(self, host: str) -> None:
        if not self.api_key and not is_loopback(host):
            raise InputError(
                f"Other machines could reach {host!r}, so the server needs an API key. Set "
                f"{KEY_VARIABLE}, or leave out --host."
            )


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
