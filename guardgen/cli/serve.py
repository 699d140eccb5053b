"""`guardgen serve`."""

import os
import socket
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from guardgen.cli import options
from guardgen.cli.loading import Loader
from guardgen.errors import InputError
from guardgen.runtime.extras import require
from guardgen.runtime.progress import console
from guardgen.server.settings import KEY_VARIABLE, UPSTREAM_KEY_VARIABLE, Settings


def _other(text: str, *names: str) -> Any:
    return Option(*names, help=text, rich_help_panel="Where another model answers")


def serve(
    loader: Loader,
    model: options.Model = None,
    bundle: options.BundleName = None,
    detector: options.Detector = None,
    threshold: options.Threshold = None,
    action: options.Action = "refuse",
    policy: options.Policy = None,
    watch_replies: options.WatchReplies = None,
    hold_back: options.HoldBack = 0,
    refusal: Annotated[str | None, Option(help="What a refused prompt is told.")] = None,
    system_prompt: options.SystemPrompt = None,
    trust_system: Annotated[
        bool, Option("--trust-system", help="Leave clients' system messages unscanned.")
    ] = False,
    show_verdicts: Annotated[
        bool, Option("--show-verdicts", help="Send scores and evidence to clients.")
    ] = False,
    audit_log: Annotated[Path | None, Option(help="Append each verdict to this file.")] = None,
    audit_text: Annotated[
        bool, Option("--audit-text", help="Keep the prompts' text in the audit log.")
    ] = False,
    upstream: Annotated[
        str | None,
        _other(f"Guard the server at this base URL. Its key goes in {UPSTREAM_KEY_VARIABLE}."),
    ] = None,
    upstream_seconds: Annotated[
        float, _other("How long the upstream may be silent.")
    ] = Settings.upstream_seconds,
    allow_media: Annotated[
        bool, _other("Pass images, files and token ids, which go unread.", "--allow-media")
    ] = False,
    allow_stored: Annotated[
        bool, _other("Pass history and tools that only the upstream has.", "--allow-stored")
    ] = False,
    prefix_cache_mb: Annotated[
        int, _other("For what was read of earlier turns.")
    ] = Settings.prefix_cache_mb,
    host: Annotated[str, Option(help=f"Any but loopback needs {KEY_VARIABLE}.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    allow_host: Annotated[
        list[str] | None, Option(help="A name besides localhost that needs no key; repeat it.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, Option(help="A web page's origin that may call the server; repeat it.")
    ] = None,
    shutdown_seconds: Annotated[
        int, Option(min=0, help="How long running requests may go on after SIGTERM.")
    ] = 30,
    max_body_bytes: Annotated[int, Option(help="Of a request.")] = Settings.max_body_bytes,
    max_prompt_tokens: Annotated[int, Option(help="Of a prompt.")] = Settings.max_prompt_tokens,
    max_new_tokens: Annotated[int, Option(help="Of a reply.")] = Settings.max_new_tokens,
    max_batch: Annotated[int, Option(help="Replies generated at once.")] = Settings.max_batch,
    max_queue: Annotated[int, Option(help="Prompts that may wait.")] = Settings.max_queue,
) -> None:
    """Serve a guarded model behind OpenAI's API. Set GUARDGEN_API_KEY to require a key."""
    settings = Settings(
        os.environ.get(KEY_VARIABLE), trust_system, show_verdicts, max_body_bytes,
        max_prompt_tokens, max_new_tokens, max_batch, max_queue, allow_media=allow_media,
        allow_hosts=allow_host or (), allow_origins=allow_origin or (), allow_stored=allow_stored,
        prefix_cache_mb=prefix_cache_mb, upstream=upstream, upstream_seconds=upstream_seconds,
    )  # fmt: skip
    settings.check_address(host)
    options.check_action(action)
    if audit_text and not audit_log:
        raise InputError("--audit-text needs a file to write to. Add --audit-log FILE.")
    uvicorn = require("uvicorn", "server")
    listener = _bind(host, port)  # before the model loads, so that a busy port fails quickly
    create_app = require("guardgen.server.app", "server").create_app
    from guardgen.guard.audit import AuditLog

    chosen: dict[str, Any] = {"action": action, "system_prompt": system_prompt, "policy": policy}
    chosen |= {"watch_replies": watch_replies, "hold_back": hold_back}
    chosen |= {} if refusal is None else {"refusal": refusal}
    log = audit_log and AuditLog(audit_log, text=audit_text)
    guarded = loader.guarded(model, bundle, detector, threshold, audit_log=log, **chosen)
    config = uvicorn.Config(
        create_app(guarded, **vars(settings)),
        log_level="warning",
        access_log=False,
        lifespan="on",
        timeout_graceful_shutdown=shutdown_seconds,
    )
    listener.listen(config.backlog)
    address = f"[{host}]" if ":" in host else host
    served = (
        f"the upstream, guarded by {guarded.name_or_path}," if upstream else guarded.name_or_path
    )
    console.print(f"Serving {served} at http://{address}:{listener.getsockname()[1]}/v1")
    uvicorn.Server(config).run([listener])


def _bind(host: str, port: int) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, 0, socket.SOCK_STREAM)
        family, kind, protocol, _, address = found[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise InputError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Change --host or --port."
        ) from None
    return listener
