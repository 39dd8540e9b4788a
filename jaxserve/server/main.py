"""`jaxserve serve`: takes the port, starts the engine, and serves until either is told to stop."""

import asyncio
import contextlib
import errno
import logging
import os
import signal
import socket
from collections.abc import Iterator

import uvicorn

from jaxserve.checkpoints.hub import find_checkpoint
from jaxserve.config import ServerConfig
from jaxserve.errors import StartupError
from jaxserve.server.app import build_app
from jaxserve.server.engine_client import EngineClient
from jaxserve.server.service import Service
from jaxserve.text.frontend import Frontend

logger = logging.getLogger(__name__)


def serve(config: ServerConfig) -> None:
    # The engine's process imports JAX while the hub is asked, and loads while the tokenizer does.
    with _bind(config) as listener, contextlib.closing(EngineClient()) as engine:
        checkpoint = find_checkpoint(config.model, config.revision, config.download_dir)
        engine.start(config, checkpoint)
        asyncio.run(_run(config, Frontend(config, checkpoint), engine, listener))


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # `_run` handles them. uvicorn would raise them again, and a clean stop would not exit with 0.


async def _run(config: ServerConfig, frontend: Frontend, engine: EngineClient, listener: socket.socket) -> None:
    frontend.limits = await engine.ready()
    engine.use_vocabulary(frontend.vocabulary)
    frontend.vocabulary.prepare()
    api_keys = config.api_key or list(filter(None, [os.environ.get("VLLM_API_KEY")]))
    server = _Server(
        uvicorn.Config(
            build_app(Service(config, frontend, engine), api_keys),
            log_level=config.uvicorn_log_level,
            access_log=not config.disable_uvicorn_access_log,
            lifespan="off",
            timeout_graceful_shutdown=5,  # for a client that has stopped reading
        )
    )

    def stop(*_: object) -> None:
        engine.fail_all("The server is shutting down.")
        server.should_exit = True

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop)
    relay = asyncio.create_task(engine.relay())
    relay.add_done_callback(stop)
    with _port_errors(config):
        listener.listen()  # Only now, so that a probe is refused rather than left waiting while the model loads.
    host = f"[{config.host}]" if ":" in config.host else config.host
    logger.info("Serving %s on http://%s:%d", config.model_names[0], host, listener.getsockname()[1])
    await server.serve([listener])
    if relay.done():
        raise relay.result()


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
