"""Starts the servers and the router of scripts/serve-replicas, and stops them all when it ends."""

import argparse
import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
import typing
import urllib.request
from collections.abc import Iterator

from jaxserve.config import ServerConfig
from jaxserve.config.flags import parse_flags
from jaxserve.errors import JaxserveError, StartupError
from jaxserve.logs import take_over_logs
from jaxserve.server.gpu_assignment import assign_gpus, visible_gpus
from jaxserve.server.listening import bind, listen
from scripts.lib.router import Policy, Router

LOOPBACK = "127.0.0.1"
STOP_SECONDS = 30  # beyond --shutdown-timeout


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "scripts/serve-replicas",
        usage="%(prog)s CONFIG [--replicas N] [--policy P] [flags of 'jaxserve serve']",
        allow_abbrev=False,
    )
    parser.add_argument("CONFIG", help="a YAML file of serve's flags, such as configs/replicas.yaml")
    parser.add_argument("--replicas", type=int, metavar="N", help="by default, as many as the GPUs hold, or 2 on CPU")
    parser.add_argument(
        "--policy",
        choices=typing.get_args(Policy),
        default="round_robin",
        help="cache_aware keeps a conversation on the replica that has its prefix",
    )
    given, flags = parser.parse_known_args([word for word in argv if word != "--"])
    flags = ["--config", given.CONFIG, *flags]
    config = parse_flags(ServerConfig, flags)
    environments = environments_for(config, given.replicas)
    ports = range(config.port + 1, config.port + 1 + len(environments))
    if config.nnodes > 1:
        raise StartupError("Each replica runs on this host alone, so --nnodes cannot apply.")
    if config.ssl_certfile:
        raise StartupError("The router speaks plain HTTP, so --ssl-certfile cannot apply. Put a TLS proxy before it.")
    if not config.port or ports[-1] > 65535:
        raise StartupError(f"--port must be a real port with {len(ports)} more after it, not {config.port}.")
    urls = [f"http://{LOOPBACK}:{port}" for port in ports]
    router = Router(config, urls, given.policy)

    # The router stops last, and carries the replicas' streams until they have drained.
    with (
        bind(config) as listener,
        contextlib.ExitStack() as cleanup,
        stopped_at_exit(config.shutdown_timeout) as started,
    ):
        replicas = {}
        for url, port, environment in zip(urls, ports, environments, strict=True):
            command = [sys.executable, "-P", "-m", "jaxserve", "serve", *flags, f"--host={LOOPBACK}", f"--port={port}"]
            replicas[url] = subprocess.Popen(command, env=os.environ | environment, start_new_session=True)
            started.append(replicas[url])
            say(f"The replica at {url} is process {replicas[url].pid}. {' '.join(map('='.join, environment.items()))}")
        wait_until_healthy(replicas)
        routing = threading.Thread(target=asyncio.run, args=(router.run(listen(config, listener)),), daemon=True)
        routing.start()
        cleanup.callback(routing.join)
        cleanup.callback(router.stop)
        say(f"The router is serving on {config.host}, port {config.port}.")
        watch(routing, replicas)


def say(message: str) -> None:
    print(f"serve-replicas: {message.strip()}", file=sys.stderr, flush=True)


def environments_for(config: ServerConfig, count: int | None) -> list[dict[str, str]]:
    gpus, each = visible_gpus(), config.tensor_parallel_size * config.data_parallel_size
    if count is None:
        count = max(len(gpus) // each, 1) if gpus else 2
    if count < 1:
        raise StartupError(f"--replicas must be at least 1, not {count}.")
    return assign_gpus(gpus, each, count)


def wait_until_healthy(replicas: dict[str, subprocess.Popen]) -> None:
    """The router would give up on a replica that takes long to download or compile, and wait for one that has died."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    starting = set(replicas)
    while starting:
        time.sleep(0.5)
        for url, process in replicas.items():
            if process.poll() is not None:
                raise StartupError(f"The replica at {url} did not start.")
        for url in list(starting):
            with contextlib.suppress(OSError), direct.open(f"{url}/health", timeout=5):
                starting.remove(url)


def watch(routing: threading.Thread, replicas: dict[str, subprocess.Popen]) -> None:
    running = dict(replicas)
    while running:
        time.sleep(0.5)
        if not routing.is_alive():
            raise StartupError("The router has failed.")
        for url in [url for url, process in running.items() if process.poll() is not None]:
            say(f"The replica at {url} exited with status {running.pop(url).returncode}. {len(running)} still run.")
    raise StartupError("Every replica has exited.")


@contextlib.contextmanager
def stopped_at_exit(drain_seconds: float) -> Iterator[list[subprocess.Popen]]:
    """Start each in a session of its own: Ctrl-C would otherwise reach it twice, and a second signal ends a drain."""
    processes: list[subprocess.Popen] = []
    endings = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    for ending in endings:
        signal.signal(ending, lambda *_: sys.exit(0))
    try:
        yield processes
    finally:
        for ending in endings:
            signal.signal(ending, signal.SIG_IGN)  # A second signal must not leave some of them running.
        stop(processes, drain_seconds + STOP_SECONDS)


def stop(processes: list[subprocess.Popen], seconds: float) -> None:
    for process in processes:
        process.terminate()
    deadline = time.monotonic() + seconds
    for process in processes:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(max(deadline - time.monotonic(), 0))
        process.kill()


if __name__ == "__main__":
    take_over_logs()
    try:
        main(sys.argv[1:])
    except JaxserveError as error:
        sys.exit(f"serve-replicas: error: {error}")
