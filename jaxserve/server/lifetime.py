"""Serves HTTP from when the engine is ready until it dies or a signal comes."""

import asyncio
import contextlib
import gc
import logging
import signal
import socket
import ssl
import time
from collections.abc import Callable, Iterator

import uvicorn

from jaxserve.config import ServerConfig
from jaxserve.errors import JaxserveError
from jaxserve.server.adapters import read_modules
from jaxserve.server.app import build_app
from jaxserve.server.engine_client import EngineClient
from jaxserve.server.service import Service
from jaxserve.server.status import log_status
from jaxserve.text.frontend import Frontend

logger = logging.getLogger(__name__)

_LINGER_SECONDS = 2  # for which probes get a 503 from a server whose engine is gone


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # `run` handles them. uvicorn would raise them again, and a clean stop would not exit with 0.


async def run(
    config: ServerConfig,
    frontend: Frontend,
    engine: EngineClient,
    listen: Callable[[], socket.socket],
    tls: ssl.SSLContext | None,
) -> None:
    service = await ready_service(config, frontend, engine)
    server = _http_server(service, tls)
    gc.freeze()  # No stream should wait for a walk over all that start-up made.
    signals = asyncio.Queue[int]()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    listener = listen()  # Only now, so that a probe is refused rather than left waiting while the model loads.
    host, scheme = f"[{config.host}]" if ":" in config.host else config.host, "https" if tls else "http"
    logger.info("Serving %s on %s://%s:%d", config.model_names[0], scheme, host, listener.getsockname()[1])

    ending = asyncio.create_task(_until_the_end(service, signals))
    ending.add_done_callback(lambda _: setattr(server, "should_exit", True))
    await server.serve([listener])
    await ending


async def ready_service(config: ServerConfig, frontend: Frontend, engine: EngineClient) -> Service:
    engine.use_vocabulary(frontend.vocabulary)
    frontend.vocabulary.prepare()
    modules = read_modules(config)
    frontend.limits = await engine.ready()
    service = Service(config, frontend, engine)
    service.adapters.add_modules(modules)
    return service


def _http_server(service: Service, tls: ssl.SSLContext | None) -> uvicorn.Server:
    settings = uvicorn.Config(
        build_app(service),
        log_level=service.config.uvicorn_log_level,
        log_config=None,  # Its lines go to our handler.
        access_log=False,  # `Monitor` has more to say.
        lifespan="off",
        ws="none",
        timeout_graceful_shutdown=2,  # for a client that has stopped reading
    )
    settings.load()
    settings.ssl = tls
    return _Server(settings)


async def _until_the_end(service: Service, signals: asyncio.Queue[int]) -> None:
    """Returns after a signal and its drain, and raises if the engine fails."""
    failure, drained = asyncio.create_task(service.engine.relay()), asyncio.create_task(_drain(service, signals))
    status = asyncio.create_task(log_status(service))
    await asyncio.wait([failure, drained], return_when=asyncio.FIRST_COMPLETED)
    status.cancel()
    if failure.done():
        logger.error("The engine is gone, so the server stops.")  # The cause follows, with no time.
        service.engine.close()  # A stuck one would keep the device.
        await asyncio.sleep(_LINGER_SECONDS)
        raise JaxserveError(failure.result())
    service.engine.fail_all("The server is shutting down.")


async def _drain(service: Service, signals: asyncio.Queue[int]) -> None:
    """Waits for a signal, then for the requests in flight, until time runs out or a second signal comes."""
    await signals.get()
    service.is_draining = True
    timeout = service.config.shutdown_timeout
    if timeout and service.in_flight:
        logger.info("Draining %d requests for up to %g s. Another signal ends them now.", service.in_flight, timeout)
    deadline = time.monotonic() + timeout
    while service.in_flight and signals.empty() and time.monotonic() < deadline:  # noqa: ASYNC110
        await asyncio.sleep(0.05)
