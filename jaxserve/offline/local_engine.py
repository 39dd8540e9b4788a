"""An engine in the caller's own process, as `LLM`, `AsyncLLM` and `jaxserve chat` use it.

It steps on a thread of its own, which lives only while there is work. So calls from several threads share a batch, and
Ctrl-C, which Python delivers to the main thread, cannot cut a step short and lose the donated caches.
"""

import collections
import dataclasses
import functools
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from jaxserve.config import EngineConfig
from jaxserve.engine.engine import Engine
from jaxserve.engine.request import Update
from jaxserve.errors import GenerationError, StartupError, explaining_out_of_memory, one_line
from jaxserve.server.latency import LatencyRecorder
from jaxserve.server.metrics import Metrics
from jaxserve.text.frontend import Frontend
from jaxserve.text.grammar.guide import ReplyGuide
from jaxserve.text.reply import Delta, Reply
from jaxserve.weights.hub import find_checkpoint

T = TypeVar("T")
Listener = Callable[[Reply, Delta], None]


@dataclasses.dataclass(eq=False)
class Job:
    """One call's replies, from `LocalEngine.prepare`."""

    groups: Sequence[Sequence[Reply]]  # each prompt's samples
    guides: dict[int, ReplyGuide]  # by request
    listener: Listener | None
    arrived: float = dataclasses.field(default_factory=time.monotonic)
    done: Future[None] = dataclasses.field(default_factory=Future)
    unfinished: int = 0

    @property
    def replies(self) -> list[Reply]:
        return [reply for group in self.groups for reply in group]


class _Running(NamedTuple):
    job: Job
    reply: Reply
    record: Callable[[Update, Delta, float], None]  # in the metrics


class _Call(NamedTuple):
    function: Callable[[Engine], Any]
    done: Future[Any]


class LocalEngine:
    def __init__(self, config: EngineConfig, devices: Sequence[Any] = ()) -> None:
        if config.nnodes > 1:
            raise StartupError("nnodes is for the server only: run `jaxserve serve` on each host.")
        if config.data_parallel_size > 1:
            raise StartupError(
                "data_parallel_size is for the server only, unless enable_expert_parallel is set. "
                "Run `jaxserve serve`, or one LLM in each process with CUDA_VISIBLE_DEVICES of its own."
            )
        checkpoint = find_checkpoint(config.model, config.revision, config.download_dir)
        from jaxserve.startup.settings import default_jax_settings  # Importing jaxserve must not start JAX.
        from jaxserve.startup.start import start_engine

        self.frontend = Frontend(config, checkpoint)
        self._jax_settings = default_jax_settings
        with self._jax_settings():
            self.engine = start_engine(config, checkpoint, warm_up=False, devices=devices)
        self.frontend.limits = self.engine.limits
        stats = self.engine.stats  # Through `self`, the metrics would keep a dropped engine until the next collection.
        self.metrics = Metrics(config, config.model, self.engine.limits, lambda _: stats())
        self.failure: BaseException | None = None  # of a step, after which the device's state is not known
        self._urgent = collections.deque[_Call]()
        self._in_order = collections.deque[Job | _Call]()  # A call here waits for the jobs before it.
        self._running: dict[int, _Running] = {}
        self._ended: list[Job] = []
        self._thread: threading.Thread | None = None
        self._posting, self._working = threading.Lock(), threading.Lock()

    def run(self, groups: Sequence[Sequence[Reply]], on_delta: Listener | None = None) -> None:
        """Waits until all replies have ended. `on_delta` is called on the engine's thread."""
        job = self.prepare(groups, on_delta)
        try:
            self.submit(job)
            _wait(job.done)
        except BaseException:
            job.listener = None
            self.abort(job)
            raise

    def prepare(self, groups: Sequence[Sequence[Reply]], on_delta: Listener | None) -> Job:
        """Compiles any grammars here, so that no step waits for that."""
        job = Job(groups, {}, on_delta)
        for reply in job.replies:
            if spec := reply.spec.guide:
                job.guides[reply.request.id] = ReplyGuide(spec, self.frontend.vocabulary, reply.request)
        return job

    def submit(self, job: Job) -> None:
        self._post(self._in_order, job)

    def abort(self, job: Job) -> None:
        """Its unfinished replies end with the reason "abort", after the current step."""
        self._post(self._urgent, _Call(lambda _: self._abort(job), Future()))

    def abort_all(self) -> None:
        """Every job that has been submitted."""

        def abort(_: Engine) -> None:
            with self._posting:
                queued = {work for work in self._in_order if isinstance(work, Job)}
            for job in queued | {running.job for running in self._running.values()}:
                self._abort(job)

        self.between_steps(abort)

    def between_steps(self, function: Callable[[Engine], T]) -> T:
        """Requests may be running, and one step may be in flight on the device."""
        return self._call(self._urgent, function)

    def when_idle(self, function: Callable[[Engine], T]) -> T:
        """Once every earlier request has ended and no step is in flight. Later requests wait for it."""

        def unless_stopped(engine: Engine) -> T:
            self.check_alive()
            return function(engine)

        return self._call(self._in_order, unless_stopped)

    def check_alive(self) -> None:
        if self.failure:
            cause = one_line(self.failure)
            raise GenerationError(f"This engine has stopped, and must be made again. {cause}") from self.failure

    def _call(self, queue: collections.deque[Any], function: Callable[[Engine], T]) -> T:
        if threading.current_thread() is self._thread:
            raise RuntimeError("The engine's thread cannot wait for itself.")
        call = _Call(function, Future[T]())
        try:
            self._post(queue, call)
            return _wait(call.done)
        finally:
            call.done.cancel()  # After Ctrl-C it runs whole, if it has begun, or not at all.

    def _post(self, queue: collections.deque[Any], work: Job | _Call) -> None:
        with self._posting:
            queue.append(work)
            if not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(target=self._work, name="jaxserve-engine", daemon=False)
                self._thread.start()

    def _work(self) -> None:
        with self._working, self._jax_settings():  # Ctrl-C inside `Thread.start` can leave two threads.
            while True:
                self._take_work()
                if self._is_busy:
                    self._step()
                if self._running or not self._is_busy:  # The last caller gets an engine with no step in flight.
                    while self._ended:
                        self._ended.pop().done.set_result(None)
                with self._posting:
                    if not (self._is_busy or self._urgent or self._in_order):
                        self._thread = None
                        return

    @property
    def _is_busy(self) -> bool:
        return self.engine.busy and not self.failure

    def _take_work(self) -> None:
        for _ in range(len(self._urgent)):
            self._perform(self._urgent.popleft())
        while self._in_order:
            if isinstance(work := self._in_order[0], _Call) and self._is_busy and not work.done.cancelled():
                return
            self._in_order.popleft()
            self._start(work) if isinstance(work, Job) else self._perform(work)

    def _perform(self, call: _Call) -> None:
        if call.done.set_running_or_notify_cancel():
            try:
                call.done.set_result(call.function(self.engine))
            except BaseException as error:
                call.done.set_exception(error)

    def _start(self, job: Job) -> None:
        try:
            self.check_alive()
            for group in job.groups:
                latencies = LatencyRecorder(self.metrics, group, len(group), job.arrived)
                for sample, reply in enumerate(group):
                    self.engine.add(reply.request, job.guides.get(reply.request.id))
                    self._running[reply.request.id] = _Running(job, reply, functools.partial(latencies.record, sample))
                    job.unfinished += 1
        except BaseException as error:
            self._fail(job, error)
            return
        if not job.unfinished:
            self._ended.append(job)

    def _step(self) -> None:
        try:
            with explaining_out_of_memory():
                updates = self.engine.step()
        except BaseException as error:
            self.failure = error
            for job in {running.job for running in self._running.values()}:
                self._fail(job, error)
            return
        for update in updates:
            if running := self._running.get(update.request_id):
                self._deliver(running, update)

    def _deliver(self, running: _Running, update: Update) -> None:
        job, reply, record = running
        try:
            delta = reply.feed(update)
            if update.finish_reason == "abort":
                self.metrics.replicas[0].finished["abort"] += 1
            else:
                record(update, delta, time.monotonic())
            if listener := job.listener:
                listener(reply, delta)
        except BaseException as error:
            self._fail(job, error)
            return
        if reply.finished:
            self.engine.abort(update.request_id)  # It does not know of stop strings.
            self._running.pop(update.request_id, None)
            job.unfinished -= 1
            if not job.unfinished:
                self._ended.append(job)

    def _abort(self, job: Job) -> None:
        with self._posting:
            if is_queued := job in self._in_order:
                self._in_order.remove(job)
                job.unfinished = len(job.replies)
        for reply in job.replies:
            if (is_queued or reply.request.id in self._running) and not job.done.done():
                self._deliver(_Running(job, reply, lambda *_: None), Update(reply.request.id, [], None, None, "abort"))

    def _fail(self, job: Job, error: BaseException) -> None:
        for reply in job.replies:
            self._running.pop(reply.request.id, None)
            if not self.failure:
                self.engine.abort(reply.request.id)
        job.done.set_exception(error)


def _wait(future: Future[T]) -> T:
    """In turns: Ctrl-C does not wake a waiting thread if the system hands the signal to another."""
    done = threading.Event()
    future.add_done_callback(lambda _: done.set())
    while not done.wait(0.1):
        pass
    return future.result()
