"""The server's engine process, so that HTTP and tokenising never share a GIL with the step loop."""

import concurrent.futures
import contextlib
import gc
import logging
import operator
import os
import pickle
import queue
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxserve.engine.engine import Engine
from jaxserve.engine.request import Request, Update
from jaxserve.engine_process import wire
from jaxserve.engine_process.heartbeat import Heartbeat
from jaxserve.engine_process.memory import MemoryGauge
from jaxserve.errors import JaxserveError, RequestError, explaining_out_of_memory
from jaxserve.logs import REPLICA_VARIABLE, take_over_logs
from jaxserve.text.grammar.guide import GuideSpec, ReplyGuide, Vocabulary

logger = logging.getLogger(__name__)

Commands = queue.SimpleQueue[wire.Command]


def main(connection: socket.socket) -> None:
    for ending in (signal.SIGINT, signal.SIGTERM):  # systemd signals every process, and the server may want to drain.
        signal.signal(ending, signal.SIG_IGN)
    gc.disable()  # Start-up makes many objects that stay, and collecting among them only slows it.
    take_over_logs()
    commands, outbox = Commands(), _Outbox(connection)
    threading.Thread(target=_receive, args=(connection, commands), daemon=True).start()
    try:
        engine = _start(commands)
        gc.freeze()  # Nor should a step ever wait for a walk over them.
        gc.enable()
        outbox.send(wire.Ready(engine.limits))
        outbox.heartbeat.start()
        with explaining_out_of_memory():
            _serve(engine, commands, outbox)
    except JaxserveError as error:
        outbox.send(wire.Refused(str(error)))
        threading.Event().wait()  # Closing with commands unread could discard that message, so the server ends us.


def _start(commands: Commands) -> Engine:
    from jaxserve.startup.start import start_engine  # Slow, so only now that the server's death would be noticed.

    gc.freeze()  # Sizing the model collects once.
    config, checkpoint = commands.get().arguments
    logging.getLogger("jaxserve").setLevel(config.log_level)
    return start_engine(config, checkpoint, warm_up=not config.enforce_eager)


def _serve(engine: Engine, commands: Commands, outbox: "_Outbox") -> None:
    dispatcher = _Dispatcher(engine, commands, outbox)
    while True:
        if not engine.busy:
            dispatcher.handle(dispatcher.wait())
        while not commands.empty():
            dispatcher.handle(commands.get())
        dispatcher.report(engine.step())


class _Outbox:
    def __init__(self, connection: socket.socket) -> None:
        self._connection, self._lock = connection, threading.Lock()
        self.heartbeat = Heartbeat(lambda: self.send(wire.Busy()))

    def send(self, event: wire.Event) -> None:
        with self._lock:
            self._connection.sendall(wire.frame(event))


class _Dispatcher:
    """A request with a grammar joins the engine once another thread has compiled it, so no step waits for that."""

    def __init__(self, engine: Engine, commands: Commands, outbox: _Outbox) -> None:
        self._engine, self._commands, self._outbox = engine, commands, outbox
        self._memory = MemoryGauge()
        self._compilers = concurrent.futures.ThreadPoolExecutor(4)
        self._compiling: dict[int, concurrent.futures.Future[list[ReplyGuide]]] = {}

    def report(self, updates: list[Update]) -> None:
        stats = self._engine.stats()
        stats.memory = self._memory.latest(is_idle=not self._engine.busy)
        self._outbox.send(wire.Progress(updates, stats))

    def wait(self) -> wire.Command:
        with self._outbox.heartbeat.busy_with("a grammar") if self._compiling else contextlib.nullcontext():
            return self._commands.get()

    def handle(self, command: wire.Command) -> None:
        getattr(self, command.name)(*command.arguments)

    def use_vocabulary(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        vocabulary.prepare()

    def abort(self, request_ids: list[int]) -> None:
        for request_id in request_ids:
            self._engine.abort(request_id)
            if (compiling := self._compiling.pop(request_id, None)) and compiling not in self._compiling.values():
                compiling.cancel()

    def pause(self, request_id: int) -> None:
        self._engine.pause(request_id)

    def resume(self, request_ids: list[int]) -> None:
        for request_id in request_ids:
            self._engine.resume(request_id)

    def call(self, name: str, arguments: tuple[Any, ...]) -> None:
        try:
            with self._outbox.heartbeat.busy_with("a call"):
                outcome = (_profile if name == "profile" else operator.attrgetter(name)(self._engine))(*arguments)
        except JaxserveError as error:
            outcome = error
        except Exception:
            logger.exception("The engine failed in %s.", name)
            outcome = JaxserveError(f"The engine failed in {name}: see the server's log.")
        self._outbox.send(wire.Return(pickle.dumps(outcome)))

    def add(self, requests: list[Request], spec: GuideSpec | None) -> None:
        if spec is None or spec.grammar is None:
            for request in requests:
                self._join(request, ReplyGuide(spec, self._vocabulary, request) if spec else None)
            return
        # On one thread, or samples would take all.
        guides = self._compilers.submit(lambda: [ReplyGuide(spec, self._vocabulary, request) for request in requests])
        self._compiling |= dict.fromkeys((request.id for request in requests), guides)
        guides.add_done_callback(lambda _: self._commands.put(wire.Command("add_guided", (requests, guides))))

    def add_guided(self, requests: list[Request], guides: concurrent.futures.Future[list[ReplyGuide]]) -> None:
        for at, request in enumerate(requests):
            if not self._compiling.pop(request.id, None):  # It was aborted.
                continue
            if error := guides.exception():
                self._fail(request, f"The grammar failed to compile: {error}")
            else:
                self._join(request, guides.result()[at])

    def _join(self, request: Request, guide: ReplyGuide | None) -> None:
        try:
            self._engine.add(request, guide)
        except RequestError as error:
            self._fail(request, str(error), error.param)

    def _fail(self, request: Request, message: str, param: str | None = None) -> None:
        self.report([Update(request.id, [], finish_reason="error", error=message, error_param=param)])


def _profile(folder: Path | None) -> None:
    """Starts a trace into `folder`, or ends it. It is no method of the engine, which imports no JAX."""
    from jax import profiler

    if folder and (replica := os.environ.get(REPLICA_VARIABLE)):
        folder /= f"replica-{replica}"  # A trace is named after its host and its second.
    try:
        profiler.start_trace(folder) if folder else profiler.stop_trace()
    except (RuntimeError, OSError) as error:
        raise RequestError(f"The profiler failed: {error}") from None


def _receive(connection: socket.socket, commands: Commands) -> None:
    """Ends the process when the server goes, even in the middle of loading or compiling."""
    with _then_exit(), connection.makefile("rb") as stream:
        while header := stream.read(wire.LENGTH.size):
            (length,) = wire.LENGTH.unpack(header)
            if len(body := stream.read(length)) == length:
                commands.put(pickle.loads(body))


@contextlib.contextmanager
def _then_exit() -> Iterator[None]:
    """At once: an orderly exit would wait for threads and other hosts, and the server would wait for it."""
    try:
        with contextlib.suppress(ConnectionError):
            yield
    except BaseException:
        logger.exception("The engine failed.")
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    with _then_exit():
        main(socket.socket(fileno=int(sys.argv[1])))
