"""Runs the HTTP server."""

import os
import socket
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import uvicorn
from threadpoolctl import threadpool_limits

from featboost.config import ServeOptions
from featboost.errors import FeatboostError, Option
from featboost.model import Model
from featboost.serve.access import AccessPolicy
from featboost.serve.app import create_app

# Each connection may hold an upload in memory. Any more are answered with 503.
_MAX_CONNECTIONS = 128


def serve(
    model: Model, options: ServeOptions, token: str | None, on_ready: Callable[[str], None]
) -> None:
    """Serve until interrupted. `on_ready` receives the page's URL, with the token if there is one."""
    access = AccessPolicy.from_host(options.host, options.allow_hosts, token)
    # This warm-up also reports at startup a model that cannot run.
    for extractor in model.extractors:
        extractor.embed(np.zeros((1, extractor.size, extractor.size, 3), np.uint8))
    config = uvicorn.Config(
        create_app(model, access, options.max_upload),
        # Its own configuration would close every logging handler in the process.
        log_config=None,
        log_level="warning",
        lifespan="off",
        ws="none",
        server_header=False,
        limit_concurrency=_MAX_CONNECTIONS,
        timeout_graceful_shutdown=5,
    )
    # Requests already run one to a core, and idle BLAS and OpenMP workers spin.
    with _open_listener(options) as listener, threadpool_limits(1), suppress(KeyboardInterrupt):
        host = socket.gethostname() if options.host in ("0.0.0.0", "::", "") else options.host
        link = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/"
        # A browser never sends a link's fragment, so the token stays out of proxies' logs.
        on_ready(f"{link}#token={access.token}" if access.token else link)
        uvicorn.Server(config).run([listener])


def _open_listener(options: ServeOptions) -> socket.socket:
    family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
    try:
        listener = socket.create_server((options.host, options.port), family=family)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "unknown address"
        raise FeatboostError(
            f"Cannot listen on {options.host}, port {options.port}: {cause}.\n"
            f"Choose another {Option('port')} or {Option('host')}; {Option('port', 0)} takes any free port."
        ) from error
    # Headers and body are separate writes, which Nagle's algorithm would delay by 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
