"""`jaxserve serve`: takes the port and starts the engine, with whatever is slow running side by side."""

import asyncio
import contextlib
import errno
import functools
import resource
import signal
import socket
import sys
from collections.abc import Iterator

from jaxserve.checkpoints.hub import find_checkpoint
from jaxserve.config import ServerConfig
from jaxserve.errors import StartupError
from jaxserve.server.engine_client import EngineClient
from jaxserve.server.tls import tls_context
from jaxserve.text.frontend import Frontend


def serve(config: ServerConfig) -> None:
    tls = tls_context(config)
    _allow_many_connections()
    signal.signal(
        signal.SIGTERM, lambda *_: sys.exit(0)
    )  # Until it serves. A container's first process has no default.
    _ = config.api_keys  # A blank key is refused before minutes of loading.
    # The engine's process imports JAX while the hub is asked, and loads while the tokenizer does.
    with _bind(config) as listener, contextlib.closing(EngineClient(config)) as engine:
        from jaxserve.server.lifetime import run  # The web libraries are slow to import too.

        checkpoint = find_checkpoint(config.model, config.revision, config.download_dir)
        # Whatever the frontend refuses is refused before a download begins.
        frontend = Frontend(config, checkpoint) if checkpoint.awaits_weights else None
        engine.start(checkpoint)
        frontend = frontend or Frontend(config, checkpoint)
        asyncio.run(run(config, frontend, engine, functools.partial(_listen, config, listener), tls))


def _allow_many_connections() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < 65536:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (65536 if hard < 0 else min(hard, 65536), hard))


def _listen(config: ServerConfig, listener: socket.socket) -> socket.socket:
    with _port_errors(config):
        listener.listen()
    return listener


@contextlib.contextmanager
def _bind(config: ServerConfig) -> Iterator[socket.socket]:
    """Binding comes first, so that a port in use is reported before minutes of loading."""
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    # Naming the protocol makes asyncio turn Nagle's algorithm off, which would delay streamed tokens.
    with socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        with _port_errors(config):
            listener.bind((config.host, config.port))
        yield listener


@contextlib.contextmanager
def _port_errors(config: ServerConfig) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise StartupError(
                f"Port {config.port} is already in use. Stop what holds it, or choose another --port."
            ) from None
        raise StartupError(f"Cannot listen on --host {config.host} --port {config.port}: {error.strerror}.") from None
