"""`jaxserve serve`: takes the port and starts the engine, with whatever is slow running side by side."""

import asyncio
import contextlib
import functools
import signal
import sys

from jaxserve.config import ServerConfig
from jaxserve.server.engine_client import EngineClient
from jaxserve.server.listening import bind, listen
from jaxserve.server.tls import tls_context
from jaxserve.server.tracing import export_protocol
from jaxserve.text.frontend import Frontend
from jaxserve.weights.hub import find_checkpoint


def serve(config: ServerConfig) -> None:
    tls = tls_context(config)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # Until it serves. A container's first process has none.
    _ = config.api_keys, config.adapters  # A blank key, or a bad entry, is refused before minutes of loading.
    # The engine's process imports JAX while the hub is asked, and loads while the tokenizer does.
    with bind(config) as listener, contextlib.closing(EngineClient(config)) as engine:
        from jaxserve.server.lifetime import run  # The web libraries are slow to import too.

        frontend = start_loading(config, engine)
        asyncio.run(run(config, frontend, engine, functools.partial(listen, config, listener), tls))


def start_loading(config: ServerConfig, engine: EngineClient) -> Frontend:
    if config.otlp_traces_endpoint:
        export_protocol(config.otlp_traces_endpoint)
    checkpoint = find_checkpoint(config.model, config.revision, config.download_dir)
    # Whatever the frontend refuses is refused before a download begins.
    frontend = Frontend(config, checkpoint) if checkpoint.awaits_weights else None
    engine.start(checkpoint)
    return frontend or Frontend(config, checkpoint)
