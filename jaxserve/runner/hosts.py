"""Several hosts as one engine. Host 0 sends every plan to the others, and all launch the same programs in turn.

The hosts first meet over a `Link` to `--master-port`. It carries the plans, and its end is how a host
learns that another has died: a collective would wait for ever.
"""

import atexit
import contextlib
import logging
import os
import queue
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import jax
import msgspec
import numpy as np

from jaxserve.config import EngineConfig
from jaxserve.engine.guide import Constraint
from jaxserve.engine.plan import Plan, Result, Runner
from jaxserve.errors import JaxserveError, StartupError
from jaxserve.runner import link
from jaxserve.runner.link import Link

logger = logging.getLogger(__name__)

_MEETING_SECONDS = 600
_SILENCE_SECONDS = 30  # after which a host that has not closed its connection counts as dead
_GRACE_SECONDS = 2  # for an error that all hosts share to be reported before they end one another
_HANDSHAKE_SECONDS = 30
# Hosts that autotune together would wait for one that found the program in its cache. Hosts that autotune apart could
# round differently, and then route or sample differently. So none does, and cuBLAS picks its kernels by rule.
_COMPILE_ALONE = "--xla_gpu_shard_autotuning=false", "--xla_gpu_autotune_level=0", "--xla_gpu_enable_triton_gemm=false"


class Hosts:
    """This host's connections: from host 0 to each of the others, or from one of them to host 0."""

    def __init__(self, config: EngineConfig) -> None:
        self.count, self.rank, self._master = config.nnodes, config.node_rank, config.master_addr
        if self.rank >= self.count:
            raise StartupError(f"--node-rank must be below --nnodes, which is {self.count}, not {self.rank}.")
        if config.tensor_parallel_size % self.count:
            raise StartupError(
                f"--tensor-parallel-size counts the devices of all hosts, so {config.tensor_parallel_size} must be a "
                f"multiple of --nnodes {self.count}."
            )
        self._address = config.master_addr, config.master_port
        self._peers: list[_Peer] = []
        self._stopped_ranks = queue.SimpleQueue[int]()

    def meet(self, local_devices: int) -> None:
        """Must come before JAX starts."""
        has_tls, secret = jax.__version_info__ >= (0, 11, 2), link.shared_secret()
        if not has_tls and listening_address(self._master) in ("0.0.0.0", "::"):
            raise StartupError(
                "Beyond loopback, --master-addr needs JAX 0.11.2, whose coordinator keeps strangers out."
            )
        links = {0: self._connect(secret)} if self.rank else self._accept(secret)
        self._peers = [_Peer(links[rank], self._stopped_ranks.put) for rank in sorted(links)]
        self.agree({"--nnodes": self.count, "--tensor-parallel-size": local_devices * self.count})
        with self._listen(0) if self.rank == 0 else socket.socket() as probe:
            own_port = probe.getsockname()[1]
        port, credentials = self.gather(None if self.rank else (own_port, link.coordinator_credentials()))[0]
        if has_tls:
            _use_mutual_tls(credentials)
        os.environ["XLA_FLAGS"] = " ".join([os.environ.get("XLA_FLAGS", ""), *_COMPILE_ALONE]).strip()
        jax.config.update("jax_num_cpu_devices", local_devices)
        jax.distributed.initialize(
            _with_port(self._master, port),
            self.count,
            self.rank,
            local_device_ids=list(range(local_devices)),
            heartbeat_timeout_seconds=_SILENCE_SECONDS,
            shutdown_timeout_seconds=_GRACE_SECONDS,
            coordinator_bind_address=_with_port(listening_address(self._master), port),
        )
        atexit.register(os._exit, 1)  # A host only ever fails or is killed, and JAX's farewell would then abort.

    def gather(self, value: Any) -> list[Any]:
        """Every host's value, by rank, on every host."""
        if self.rank:
            self.send(value)
            return self._peers[0].receive(list)
        values = [value, *(peer.receive(Any) for peer in self._peers)]
        self.send(values)
        return values

    def agree(self, facts: Mapping[str, Any]) -> None:
        """Hosts that differ would hang in a collective, or add up parts of different models."""
        first, *others = self.gather({name: repr(fact) for name, fact in facts.items()})
        for rank, theirs in enumerate(others, 1):
            for name in first:
                if theirs.get(name) != first[name]:
                    both = f"host 0 has {first[name]}, and host {rank} has {theirs.get(name)}"
                    if self.rank == 0:  # Its end is that of JAX's coordinator, which aborts the others unheard.
                        time.sleep(_GRACE_SECONDS)
                    raise StartupError(f"The hosts disagree on {name}: {both}.")

    def send(self, message: Any) -> None:
        body = msgspec.msgpack.encode(message, enc_hook=lambda array: (array.dtype.str, array.shape, array.tobytes()))
        for peer in self._peers:
            peer.send(body)

    def follow(self, runner: Runner) -> NoReturn:
        """Repeats host 0's calls. Only host 0 reads the results; waiting for them here brings errors to light."""
        wait: Callable[[], Any] = lambda: None  # noqa: E731
        while True:
            runner.forward(plan := self._peers[0].receive(Plan))
            wait()
            wait = runner.sample(plan, self._peers[0].receive(dict[int, Constraint]))

    @contextlib.contextmanager
    def naming_a_stopped_host(self) -> Iterator[None]:
        """A collective may fail a moment before the end of a connection shows why."""
        try:
            yield
        except Exception as error:
            if self._peers and not isinstance(error, JaxserveError):
                with contextlib.suppress(queue.Empty):
                    raise _stopped(self._stopped_ranks.get(timeout=_GRACE_SECONDS)) from error
            raise

    def _listen(self, port: int) -> socket.socket:
        family = socket.AF_INET6 if ":" in self._master else socket.AF_INET
        return socket.create_server((listening_address(self._master), port), family=family)

    def _accept(self, secret: bytes) -> dict[int, Link]:
        links, arrivals = dict[int, Link](), queue.SimpleQueue[Link]()

        def greet(connection: socket.socket, address: tuple[str, int]) -> None:
            """On a thread, so that a caller which says nothing keeps no host waiting."""
            connection.settimeout(_HANDSHAKE_SECONDS)
            try:
                arrivals.put(Link(connection, secret, 0))
            except (OSError, link.UnprovedError) as error:  # The first is a health probe, perhaps.
                if isinstance(error, link.UnprovedError):
                    logger.warning("Turned away %s, which lacks the hosts' secret. %s", address[0], link.SECRET_REMEDY)
                connection.close()

        logger.info("Waiting on %s:%d for the other hosts.", *self._address)
        try:
            listener = self._listen(self._address[1])
        except OSError as error:
            raise StartupError(f"Host 0 cannot listen on {self._flags}: {error}.") from None
        deadline = time.monotonic() + _MEETING_SECONDS
        with listener:
            listener.settimeout(0.1)
            while missing := sorted(set(range(1, self.count)) - links.keys()):
                if time.monotonic() > deadline:
                    raise StartupError(f"Host {missing[0]} did not come within {_MEETING_SECONDS} s.")
                if arrivals.empty():
                    with contextlib.suppress(OSError):
                        threading.Thread(target=greet, args=listener.accept(), daemon=True).start()
                elif (rank := (arrival := arrivals.get()).rank) in missing:
                    links[rank] = arrival
                else:
                    raise StartupError(f"A host came with --node-rank {rank}, but those still to come are {missing}.")
        return links

    def _connect(self, secret: bytes) -> Link:
        logger.info("Looking for host 0 at %s:%d.", *self._address)
        deadline = time.monotonic() + _MEETING_SECONDS
        while True:
            try:
                return Link(socket.create_connection(self._address, _HANDSHAKE_SECONDS), secret, self.rank)
            except link.UnprovedError:
                raise StartupError(f"The host on {self._flags} has another secret. {link.SECRET_REMEDY}") from None
            except OSError as error:
                if time.monotonic() > deadline:
                    raise StartupError(f"Host 0 did not answer on {self._flags}: {error}.") from None
                time.sleep(0.5)

    @property
    def _flags(self) -> str:
        return "--master-addr {} --master-port {}".format(*self._address)


class Leader:
    """Host 0's runner."""

    def __init__(self, runner: Runner, hosts: Hosts) -> None:
        self._runner, self._hosts = runner, hosts

    @property
    def compilations(self) -> int:
        return self._runner.compilations

    def forward(self, plan: Plan) -> None:
        self._hosts.send(plan)
        with self._hosts.naming_a_stopped_host():
            self._runner.forward(plan)

    def sample(self, plan: Plan, constraints: Mapping[int, Constraint]) -> Callable[[], Result]:
        self._hosts.send(constraints)
        with self._hosts.naming_a_stopped_host():
            return self._hosts.naming_a_stopped_host()(self._runner.sample(plan, constraints))


class _Peer:
    def __init__(self, link: Link, on_stop: Callable[[int], None]) -> None:
        self._rank, self._link, self._on_stop = link.rank, link, on_stop
        self._inbox = queue.SimpleQueue[bytes | None]()
        threading.Thread(target=self._watch, daemon=True).start()

    def send(self, message: bytes) -> None:
        try:
            self._link.send(message)
        except OSError:
            raise _stopped(self._rank) from None

    def receive(self, kind: Any) -> Any:
        if (body := self._inbox.get()) is None:
            raise _stopped(self._rank)
        return msgspec.msgpack.decode(body, type=kind, dec_hook=lambda _, sent: _array(*sent))

    def _watch(self) -> None:
        """Ends the process, whose main thread may be inside a collective."""
        with contextlib.suppress(OSError):
            while True:
                self._inbox.put(self._link.receive())
        logger.error("%s", _stopped(self._rank))
        self._inbox.put(None)
        self._on_stop(self._rank)
        time.sleep(_GRACE_SECONDS)
        os._exit(1)


def _stopped(rank: int) -> StartupError:
    return StartupError(f"Host {rank} has stopped, so this host stops too. Its log has the cause.")


def listening_address(master: str) -> str:
    """The others may know host 0 by a name or an address that is not one of its own, as behind a Kubernetes service."""
    if master in ("localhost", "::1") or master.startswith("127."):
        return master
    return "::" if ":" in master else "0.0.0.0"


def _with_port(address: str, port: int) -> str:
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


def _use_mutual_tls(credentials: bytes) -> None:
    """JAX reads its files again now and then, so this one stays open. It has no name, and goes with the process."""
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(credentials)
        path = f"/dev/fd/{os.dup(file.fileno())}"
    for kind in ("cert", "key", "ca"):
        jax.config.update(f"jax_mtls_{kind}_file", path)
    jax.config.update("jax_mtls_peer_uri_prefix", link.COORDINATOR_URI)


def _array(dtype: str, shape: list[int], content: bytes) -> np.ndarray:
    return np.frombuffer(content, dtype).reshape(shape)
