"""Tells the server that an engine which finishes no step is at work all the same, so that it sees no stall."""

import contextlib
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator

_SECONDS = 0.25
_LEAST_CORES = 0.1  # A process that only waits, and takes in requests, uses less.


class Heartbeat:
    """Made on the thread that runs the steps."""

    def __init__(self, beat: Callable[[], None]) -> None:
        self._beat, self._stepper = beat, threading.get_ident()
        self._long_tasks: list[str] = []

    @contextlib.contextmanager
    def busy_with(self, task: str) -> Iterator[None]:
        """For work that may rightly take minutes."""
        self._long_tasks.append(task)
        try:
            yield
        finally:
            self._long_tasks.remove(task)

    def start(self) -> None:
        import jax

        def began(event: str, *_: object, **__: object) -> None:
            if event.startswith("/jax/core/compile/"):
                self._long_tasks.append(event)

        def ended(event: str, *_: object, **__: object) -> None:
            if event in self._long_tasks:
                self._long_tasks.remove(event)

        jax.monitoring.register_scalar_listener(began)
        jax.monitoring.register_event_duration_secs_listener(ended)
        threading.Thread(target=self._watch, args=(jax.default_backend() == "cpu",), daemon=True).start()

    def _watch(self, is_cpu: bool) -> None:
        """A CPU's step can take any time, but it shows as CPU time. Waiting for a GPU that hangs would show so too."""
        with contextlib.suppress(ConnectionError):
            while True:
                before = time.process_time()
                time.sleep(_SECONDS)
                is_computing = is_cpu and time.process_time() - before > _LEAST_CORES * _SECONDS
                if self._long_tasks or (is_computing and self._is_in_runner()):
                    self._beat()

    def _is_in_runner(self) -> bool:
        """A loop that spins anywhere else is a stall."""
        stack = traceback.walk_stack(sys._current_frames()[self._stepper])
        return any(frame.f_globals.get("__package__") == "jaxserve.runner" for frame, _ in stack)
