"""Starts the engine's process and carries requests to it and updates back."""

import asyncio
import contextlib
import os
import socket
import subprocess
import sys

from jaxserve import engine_wire as wire
from jaxserve.checkpoints.hub import Checkpoint
from jaxserve.config import EngineConfig
from jaxserve.engine.request import Limits, Request, Stats, Update
from jaxserve.errors import JaxserveError, StartupError
from jaxserve.text.grammar.guide import GuideSpec, Vocabulary

Inbox = asyncio.Queue[Update]
_STOPPED = "The engine has stopped."


class EngineClient:
    def __init__(self) -> None:
        self.stats = Stats()
        self.alive = False
        self._inboxes: dict[int, Inbox] = {}
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "jaxserve.engine_process", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for the server, which then ends the engine.
            )

    def start(self, config: EngineConfig, checkpoint: Checkpoint) -> None:
        self._socket.sendall(wire.frame(wire.Start(config, str(checkpoint.folder), checkpoint.from_hub)))

    async def ready(self) -> Limits:
        self._reader, self._writer = await asyncio.open_connection(sock=self._socket)
        event = await self._next_event()
        if not isinstance(event, wire.Ready):
            raise StartupError(event.message if isinstance(event, wire.Refused) else await self._cause_of_death())
        self.alive = True
        return event.limits

    async def relay(self) -> JaxserveError:
        """Delivers updates until the engine dies; then fails every waiter and gives the cause."""
        while isinstance(event := await self._next_event(), wire.Progress):
            self.stats = event.stats
            for update in event.updates:
                self._deliver(update)
        self.fail_all(_STOPPED)
        return JaxserveError(await self._cause_of_death())

    def use_vocabulary(self, vocabulary: Vocabulary) -> None:
        with contextlib.suppress(ConnectionError):  # It has refused to start, and `ready` will say why.
            self._socket.sendall(wire.frame(wire.UseVocabulary(vocabulary)))

    def add(self, requests: list[Request], guide: GuideSpec | None) -> Inbox:
        inbox = Inbox()
        self._inboxes |= {request.id: inbox for request in requests}
        if self.alive:
            self._writer.write(wire.frame(wire.Add(requests, guide)))
        else:
            self.fail_all(_STOPPED)
        return inbox

    def abort(self, request_ids: list[int]) -> None:
        if running := [request_id for request_id in request_ids if self._inboxes.pop(request_id, None)]:
            self._writer.write(wire.frame(wire.Abort(running)))

    def fail_all(self, message: str) -> None:
        """Takes no more work, and ends what there is with an error."""
        self.alive = False
        for request_id in list(self._inboxes):
            self._deliver(Update(request_id, [], finish_reason="error", error=message))

    def close(self) -> None:
        self._process.kill()  # It holds nothing that needs saving.
        self._process.wait()

    def _deliver(self, update: Update) -> None:
        if inbox := self._inboxes.get(update.request_id):
            inbox.put_nowait(update)
            if update.finish_reason:
                del self._inboxes[update.request_id]

    async def _next_event(self) -> wire.Event | None:
        try:
            header = await self._reader.readexactly(wire.LENGTH.size)
            return wire.decode_event(await self._reader.readexactly(*wire.LENGTH.unpack(header)))
        except (asyncio.IncompleteReadError, ConnectionError):
            return None

    async def _cause_of_death(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            await asyncio.to_thread(self._process.wait, 5)
        if self._process.returncode == -9:
            return "The engine process was killed. The system does that when it runs out of memory."
        return f"The engine process stopped with status {self._process.returncode}. Its own messages are above."
