"""Serves HTTP from when the engine is ready until it dies or a signal comes."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
from collections.abc import Callable, Iterator

import uvicorn

from jaxserve.config import ServerConfig
from jaxserve.server.app import build_app
from jaxserve.server.engine_client import EngineClient
from jaxserve.server.service import Service
from jaxserve.server.status import log_status
from jaxserve.text.frontend import Frontend

logger = logging.getLogger(__name__)


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # `run` handles them. uvicorn would raise them again, and a clean stop would not exit with 0.


async def run(
    config: ServerConfig, frontend: Frontend, engine: EngineClient, listen: Callable[[], socket.socket]
) -> None:
    engine.use_vocabulary(frontend.vocabulary)
    frontend.vocabulary.prepare()
    frontend.limits = await engine.ready()
    api_keys = config.api_key or list(filter(None, [os.environ.get("VLLM_API_KEY")]))
    service = Service(config, frontend, engine)
    server = _Server(
        uvicorn.Config(
            build_app(service, api_keys),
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
    listener = listen()  # Only now, so that a probe is refused rather than left waiting while the model loads.
    host = f"[{config.host}]" if ":" in config.host else config.host
    logger.info("Serving %s on http://%s:%d", config.model_names[0], host, listener.getsockname()[1])
    status = asyncio.create_task(log_status(service, 10))
    await server.serve([listener])
    status.cancel()
    if relay.done():
        raise relay.result()
