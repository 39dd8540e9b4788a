"""The server's engine process, so that HTTP and tokenising never share a GIL with the step loop."""

import contextlib
import gc
import os
import queue
import socket
import sys
import threading
import traceback
from pathlib import Path

from jaxserve import engine_wire as wire
from jaxserve.checkpoints.hub import Checkpoint
from jaxserve.engine.engine import Engine
from jaxserve.errors import StartupError
from jaxserve.logs import show_logs


def main(connection: socket.socket) -> None:
    gc.disable()  # Start-up makes many objects that stay, and collecting among them only slows it.
    show_logs()
    commands: queue.SimpleQueue[wire.Command] = queue.SimpleQueue()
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
        return
    gc.freeze()  # Nor should a step ever wait for a walk over them.
    gc.enable()
    connection.sendall(wire.frame(wire.Ready(engine.limits)))
    while True:
        if not engine.busy:
            _obey(engine, commands.get())
        while not commands.empty():
            _obey(engine, commands.get())
        connection.sendall(wire.frame(wire.Progress(engine.step(), engine.stats())))


def _obey(engine: Engine, command: wire.Command) -> None:
    if isinstance(command, wire.Add):
        for request in command.requests:
            engine.add(request)
    elif isinstance(command, wire.Abort):
        for request_id in command.request_ids:
            engine.abort(request_id)


def _receive(connection: socket.socket, commands: queue.SimpleQueue[wire.Command]) -> None:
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
