"""The server's engine process, so that HTTP and tokenising never share a GIL with the step loop."""

import concurrent.futures
import contextlib
import gc
import os
import queue
import socket
import sys
import threading
import traceback
from pathlib import Path
from typing import NamedTuple

from jaxserve import engine_wire as wire
from jaxserve.checkpoints.hub import Checkpoint
from jaxserve.engine.engine import Engine
from jaxserve.engine.request import Request
from jaxserve.errors import StartupError
from jaxserve.logs import show_logs
from jaxserve.text.grammar.guide import GuideSpec, ReplyGuide


def main(connection: socket.socket) -> None:
    gc.disable()  # Start-up makes many objects that stay, and collecting among them only slows it.
    show_logs()
    commands = Commands()
    threading.Thread(target=_receive, args=(connection, commands), daemon=True).start()
    from jaxserve.runner.startup import start_engine  # Slow, so only now that the server's death would be noticed.

    start = commands.get()
    assert isinstance(start, wire.Start)
    config = start.config
    checkpoint = Checkpoint(config.model, Path(start.folder), start.from_hub, config.download_dir)
    try:
        engine = start_engine(config, checkpoint, warm_up=not config.enforce_eager)
    except StartupError as error:
        connection.sendall(wire.frame(wire.Refused(str(error))))
        threading.Event().wait()  # Closing with commands unread could discard that message, so the server ends us.
        return
    gc.freeze()  # Nor should a step ever wait for a walk over them.
    gc.enable()
    connection.sendall(wire.frame(wire.Ready(engine.limits)))
    intake = _Intake(engine, commands)
    while True:
        if not engine.busy:
            intake.obey(commands.get())
        while not commands.empty():
            intake.obey(commands.get())
        connection.sendall(wire.frame(wire.Progress(engine.step(), engine.stats())))


class _Guided(NamedTuple):
    request: Request
    guide: concurrent.futures.Future[ReplyGuide]


Commands = queue.SimpleQueue[wire.Command | _Guided]


class _Intake:
    """A request with a grammar joins the engine once another thread has compiled it, so no step waits for that."""

    def __init__(self, engine: Engine, commands: Commands) -> None:
        self._engine, self._commands = engine, commands
        self._compilers = concurrent.futures.ThreadPoolExecutor(4)
        self._compiling: dict[int, concurrent.futures.Future[ReplyGuide]] = {}

    def obey(self, command: wire.Command | _Guided) -> None:
        if isinstance(command, wire.UseVocabulary):
            self._vocabulary = command.vocabulary
            self._vocabulary.prepare()
        elif isinstance(command, wire.Add):
            for request in command.requests:
                self._add(request, command.guide)
        elif isinstance(command, _Guided):
            if self._compiling.pop(command.request.id, None):
                self._engine.add(command.request, command.guide.result())
        elif isinstance(command, wire.Abort):
            for request_id in command.request_ids:
                self._engine.abort(request_id)
                if compiling := self._compiling.pop(request_id, None):
                    compiling.cancel()

    def _add(self, request: Request, spec: GuideSpec | None) -> None:
        end_ids = request.sampling.end_ids
        if spec is None or spec.grammar is None:
            self._engine.add(request, ReplyGuide(spec, self._vocabulary, end_ids) if spec else None)
            return
        guide = self._compilers.submit(ReplyGuide, spec, self._vocabulary, end_ids)
        self._compiling[request.id] = guide
        guide.add_done_callback(lambda _: self._commands.put(_Guided(request, guide)))


def _receive(connection: socket.socket, commands: Commands) -> None:
    """Ends the process when the server goes, even in the middle of loading or compiling."""
    try:
        with contextlib.suppress(ConnectionError), connection.makefile("rb") as stream:
            while header := stream.read(wire.LENGTH.size):
                commands.put(wire.decode_command(stream.read(*wire.LENGTH.unpack(header))))
    except Exception:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    with contextlib.suppress(ConnectionError):
        main(socket.socket(fileno=int(sys.argv[1])))
