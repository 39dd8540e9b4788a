"""An engine with its hands on the device, so that a trainer can give it new weights and take turns with it."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from jaxserve.engine.engine import Engine
from jaxserve.engine.request import Stats
from jaxserve.errors import RequestError, explaining_out_of_memory
from jaxserve.layers.shortlist import plain_weight
from jaxserve.lora.slots import adapter_format
from jaxserve.runner.hosts import Hosts, Leader
from jaxserve.runner.runner import DeviceRunner
from jaxserve.startup.sized import SizedModel
from jaxserve.weights.live import LiveWeights, NamedTensors
from jaxserve.weights.weight import value

_TAGS = ("weights", "kv_cache")


class Worker(Engine):
    def __init__(self, sized: SizedModel, runner: DeviceRunner, hosts: Hosts) -> None:
        model, config = sized.model, sized.config
        super().__init__(
            Leader(runner, hosts) if hosts.count > 1 else runner,
            sized.capacity,
            runner.vocab_size,
            config.seed,
            tuple(operation for operation, _ in sized.device.backend.overrides),
            model.tower.format if model.tower else model.why_no_images,
            adapter_format(model),
        )
        self._model = model
        self._weights = LiveWeights(model, sized.files, sized.mesh, config.ignore_weights)
        self._asleep: set[str] = set()
        self._sleep_level = 0  # of the last sleep

    def is_sleeping(self) -> bool:
        return bool(self._asleep)

    def stats(self) -> Stats:
        stats = super().stats()
        stats.sleep_level = self._sleep_level if self._asleep else 0
        return stats

    def add(self, *request: Any, **options: Any) -> None:
        if self._asleep:
            raise RequestError("The engine is asleep. Call wake_up first.")
        self._complete()
        super().add(*request, **options)

    def update_weights(self, tensors: NamedTensors) -> None:
        with self._alone("update_weights"):
            with self._following_the_head():
                self._weights.update(tensors)
            self._asleep.discard("weights")

    def sleep(self, level: int = 1) -> None:
        with self._alone("sleep") as runner:
            self._asleep, self._sleep_level = set(_TAGS), level
            runner.free_state()
            (self._weights.offload if level == 1 else self._weights.discard)()

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        tags = [tags] if isinstance(tags, str) else tags
        for tag in set(tags or ()) - set(_TAGS):
            raise RequestError(f"tags may hold {' and '.join(_TAGS)}, not {tag!r}.", "tags")
        if not (waking := self._asleep & set(tags or _TAGS)):
            return
        with self._alone("wake_up") as runner:
            if "weights" in waking:
                self._weights.restore()
                if self._weights.are_the_checkpoints:  # Otherwise the trainer is about to send its own.
                    self._weights.complete()
                self._asleep.discard("weights")
            if "kv_cache" in waking:
                runner.allocate_state()
                self._asleep.discard("kv_cache")

    @contextlib.contextmanager
    def _following_the_head(self) -> Iterator[None]:
        """Makes the drafts' shortlist again if its head is written. An update that fails must be sent again anyway."""
        if not ((draft := self._model.draft_model) and draft.shortlist):
            yield
            return
        before = value(plain_weight(head := draft.head(self._model)))
        yield
        if value(plain_weight(head)) is not before:
            draft.shortlist.refresh(head)

    def _complete(self) -> None:
        if not self._weights.are_complete:
            with self._alone("A request"):
                self._weights.complete()

    @contextlib.contextmanager
    def _alone(self, action: str) -> Iterator[DeviceRunner]:
        """Nothing that was computed before is used after."""
        if not isinstance(runner := self.runner, DeviceRunner):
            raise RequestError(f"{action} is not supported with --nnodes.")
        if self.has_requests:
            raise RequestError(f"{action} must wait until no request is running.")
        while self.busy:  # The last step of a request that has ended.
            self.step()
        if runner.tower_loading:
            runner.tower_loading.result()
        self.scheduler.forget_cached()
        try:
            with explaining_out_of_memory(RequestError(f"{action} ran out of device memory. Free some and try again.")):
                yield runner
        finally:
            runner.bind()
