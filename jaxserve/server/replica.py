"""Starts one engine's process, carries requests to it and updates back, and notices when it dies or sticks."""

import asyncio
import collections
import contextlib
import dataclasses
import math
import os
import pickle
import socket
import subprocess
import sys
import time
from collections.abc import Mapping
from typing import Any

from jaxserve.config import ServerConfig
from jaxserve.engine.request import Limits, Request, Stats, Update
from jaxserve.engine_process import wire
from jaxserve.errors import JaxserveError, StartupError
from jaxserve.server import limits
from jaxserve.server.backlog import Backlog
from jaxserve.text.grammar.guide import GuideSpec, Vocabulary
from jaxserve.weights.hub import Checkpoint

ENGINE_MODULE = "jaxserve.engine_process.main"
_STALL_SECONDS = 300
_TICK_SECONDS = 0.5


class Inbox(asyncio.Queue[tuple[Update, float]]):
    """The updates that a client has yet to take, each with the time that it came."""

    def __init__(self, choices: int) -> None:
        super().__init__()
        self.room = limits.UNREAD_STEPS + limits.UNREAD_STEPS_PER_CHOICE * choices
        self.paused: set[int] = set()  # the requests that the engine has set aside, since it was full
        self.replicas: dict[int, int] = {}  # where each request runs, if there are several


class Replica:
    limits: Limits  # once it is ready

    def __init__(self, config: ServerConfig, environment: Mapping[str, str], backlog: Backlog) -> None:
        self.stats = Stats()
        self.failure: str | None = "The engine is starting."  # why it takes no commands
        self.inboxes: dict[int, Inbox] = {}  # of its unfinished requests
        self._config, self._backlog = config, backlog
        self._silence: float | None = None  # seconds since the engine spoke, while it owes an answer
        self._stepped = asyncio.Event()
        self._returns = collections.deque[asyncio.Future[Any]]()
        self._writer: asyncio.StreamWriter | None = None
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", ENGINE_MODULE, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env=os.environ | environment | {"PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for the server, which then ends the engine.
            )

    def start(self, checkpoint: Checkpoint) -> None:
        self._send_blocking("start", self._config, checkpoint)

    def use_vocabulary(self, vocabulary: Vocabulary) -> None:
        self._send_blocking("use_vocabulary", dataclasses.replace(vocabulary))  # without what it has cached

    async def ready(self) -> None:
        self._reader, self._writer = await asyncio.open_connection(sock=self._socket)
        event = await self._next_event()
        if not isinstance(event, wire.Ready):
            raise StartupError(event.message if isinstance(event, wire.Refused) else await self._cause_of_death())
        self.limits = event.limits

    async def relay(self) -> str:
        """Delivers updates until the engine dies or sticks; then fails every waiter and gives the cause."""
        watchers = [asyncio.create_task(self._listen()), asyncio.create_task(self._watch_for_stall())]
        try:
            cause = await next(asyncio.as_completed(watchers))
        finally:
            for watcher in watchers:
                watcher.cancel()
        self.fail_all(cause or "The engine has stopped.")
        self.stats = Stats()
        return cause or await self._cause_of_death()

    def add(self, requests: list[Request], guide: GuideSpec | None, inbox: Inbox) -> None:
        self._send("add", requests, guide)
        self.inboxes |= {request.id: inbox for request in requests}
        if self.failure:
            self.fail_all(self.failure)

    def abort(self, request_ids: list[int]) -> None:
        if running := [request_id for request_id in request_ids if self.inboxes.pop(request_id, None)]:
            self._send("abort", running)
        for request_id in running:
            self._backlog.leave(request_id)

    def resume(self, request_ids: set[int]) -> None:
        if own := [request_id for request_id in request_ids if request_id in self.inboxes]:
            self._send("resume", own)

    @property
    def _has_work(self) -> bool:
        return any(request_id not in inbox.paused for request_id, inbox in self.inboxes.items())

    async def runs_a_step(self, probe: Request) -> bool:
        """A busy engine proves it with its next step, so that probes neither queue nor add work."""
        if not self._has_work:
            self.add([probe], None, inbox := Inbox(1))
            update, _ = await inbox.get()
            return not update.error
        self._stepped.clear()
        await self._stepped.wait()
        return not self.failure

    def call(self, method: str, arguments: tuple[Any, ...]) -> asyncio.Future[Any]:
        """The future's result may be a `JaxserveError`."""
        self._returns.append(returned := asyncio.get_running_loop().create_future())
        self._send("call", method, arguments)
        if self.failure:
            self.fail_all(self.failure)
        return returned

    def fail_all(self, message: str) -> None:
        """Takes no more work, and ends what there is with an error."""
        self.failure, now = message, time.monotonic()
        for request_id in list(self.inboxes):
            self._deliver(Update(request_id, [], finish_reason="error", error=message), now)
        while self._returns:
            self._return(JaxserveError(message))
        self._stepped.set()

    def kill(self) -> None:
        """`relay` then ends."""
        self._process.kill()  # It holds nothing that needs saving.

    def close(self) -> None:
        self.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # One that is stuck in a driver may never go.
            self._process.wait(30)

    def disconnect(self) -> None:
        (self._writer or self._socket).close()

    def _return(self, outcome: Any) -> None:
        if not (returned := self._returns.popleft()).cancelled():
            returned.set_result(outcome)

    def _send_blocking(self, name: str, *arguments: Any) -> None:
        with contextlib.suppress(ConnectionError):  # It has refused to start, and `ready` will say why.
            self._socket.sendall(wire.frame(wire.Command(name, arguments)))

    def _send(self, name: str, *arguments: Any) -> None:
        if self._writer and not self.failure:
            self._writer.write(wire.frame(wire.Command(name, arguments)))
            self._silence = self._silence or 0

    async def _listen(self) -> str | None:
        """Ends when the engine does, with the cause if it gave one."""
        while event := await self._next_event():
            if isinstance(event, wire.Refused):
                return event.message
            if isinstance(event, wire.Progress):
                self.stats, now = event.stats, time.monotonic()
                for update in event.updates:
                    self._deliver(update, now)
                self._stepped.set()
            elif isinstance(event, wire.Return) and self._returns:
                self._return(pickle.loads(event.outcome))
            self._silence = 0 if self._has_work or self.stats.running or self.stats.waiting else None
        return None

    async def _watch_for_stall(self) -> str:
        """Counts ticks, not time, so that pausing the whole machine or container is no stall."""
        limit = self._config.engine_stall_timeout
        if limit is None:  # An interpreted step can take any time.
            limit = math.inf if self._config.kernels.startswith("interpret") else _STALL_SECONDS
        while (self._silence or 0) <= limit:
            await asyncio.sleep(_TICK_SECONDS)
            if self._silence is not None:
                self._silence += _TICK_SECONDS
        return f"The engine is stuck: it has work, and has shown no progress for {limit:g} s (--engine-stall-timeout)."

    def _deliver(self, update: Update, now: float) -> None:
        if inbox := self.inboxes.get(update.request_id):
            inbox.put_nowait((update, now))
            self._backlog.prefilled(update.request_id)
            if update.finish_reason:
                del self.inboxes[update.request_id]
                self._backlog.leave(update.request_id)
            elif inbox.qsize() > inbox.room and update.request_id not in inbox.paused:
                inbox.paused.add(update.request_id)
                self._send("pause", update.request_id)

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
