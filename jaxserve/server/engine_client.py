"""The server's one engine, which is `--data-parallel-size` replicas. Of several, one that stops is started again."""

import asyncio
import collections
import dataclasses
import itertools
import logging
import time
from collections.abc import Hashable
from typing import Any

from jaxserve.config import ServerConfig
from jaxserve.engine.request import Limits, Request, Stats, Update
from jaxserve.errors import JaxserveError, StartupError
from jaxserve.logs import REPLICA_VARIABLE
from jaxserve.server.backlog import Backlog
from jaxserve.server.gpu_assignment import assign_gpus, visible_gpus
from jaxserve.server.load_balancer import LoadBalancer
from jaxserve.server.replica import Inbox, Replica
from jaxserve.text.grammar.guide import GuideSpec, Vocabulary
from jaxserve.weights.hub import Checkpoint

logger = logging.getLogger(__name__)

_LONGEST_RETRY_SECONDS = 60
_RESTART_GRACE_SECONDS = 600  # beyond twice the first start, which had the machine to itself


class EngineClient:
    def __init__(self, config: ServerConfig) -> None:
        self.backlog = Backlog(config)
        self._config, count = config, config.data_parallel_size
        self._environments: list[dict[str, str]] = [{}]
        if count > 1:
            assigned = assign_gpus(visible_gpus(), config.tensor_parallel_size, count)
            self._environments = [own | {REPLICA_VARIABLE: str(index)} for index, own in enumerate(assigned)]
        self._launches = itertools.count()
        self._replicas = [self._launch(index) for index in range(count)]
        self._catching_up: set[int] = set()  # replicas that take calls, but no requests yet
        self._unstartable: set[int] = set()  # those whose last start failed
        self._remembered: dict[Hashable, list[tuple[str, tuple[Any, ...]]]] = {}
        self._calls_in_flight = 0
        self._ending: str | None = None

    @property
    def serving(self) -> dict[int, Replica]:
        """The replicas that take requests."""
        return {at: each for at, each in enumerate(self._replicas) if not each.failure and at not in self._catching_up}

    @property
    def failure(self) -> str | None:
        """Why it takes no work, if it does not."""
        if len(self._replicas) == 1:
            return self._replicas[0].failure
        return self._ending or (None if self.serving else "Every replica of the engine is restarting.")

    @property
    def has_ended(self) -> bool:
        """Whether its failure is for good, so that `relay` returns."""
        return bool(self.failure if len(self._replicas) == 1 else self._ending)

    @property
    def stats(self) -> Stats:
        return Stats.total([replica.stats for replica in self._replicas])

    def replica_stats(self, index: int) -> Stats:
        return dataclasses.replace(self._replicas[index].stats, up=int(index in self.serving))

    def start(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._began = checkpoint, time.monotonic()
        for replica in self._replicas:
            replica.start(checkpoint)

    def use_vocabulary(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        for replica in self._replicas:
            replica.use_vocabulary(vocabulary)

    async def ready(self) -> Limits:
        await asyncio.gather(*(replica.ready() for replica in self._replicas))
        self._restart_seconds = 2 * (time.monotonic() - self._began) + _RESTART_GRACE_SECONDS
        self._limits = limits = self._replicas[0].limits
        for replica in self._replicas:
            self._check_limits(replica)
            replica.failure = None
        cache_tokens = limits.num_pages * limits.page_size * self._config.enable_prefix_caching
        self._balancer = LoadBalancer(len(self._replicas), cache_tokens)
        replaced = {kernel for replica in self._replicas for kernel in replica.limits.replaced_kernels}
        return dataclasses.replace(limits, replaced_kernels=tuple(sorted(replaced)))

    async def relay(self) -> str:
        """Delivers updates until the engine is gone for good; then fails every waiter and gives the cause."""
        if len(self._replicas) == 1:
            return await self._replicas[0].relay()
        supervisors = [asyncio.create_task(self._supervise(index)) for index in range(len(self._replicas))]
        try:
            cause = await next(asyncio.as_completed(supervisors))
        finally:
            for supervisor in supervisors:
                supervisor.cancel()
        self.fail_all(cause)
        return cause

    def add(self, requests: list[Request], guide: GuideSpec | None) -> Inbox:
        """The samples of one prompt stay together, since they share its pages."""
        inbox, serving = Inbox(len(requests)), self.serving
        if len(self._replicas) == 1:
            self._replicas[0].add(requests, guide, inbox)
            return inbox
        if not serving:
            for request in requests:
                inbox.put_nowait((Update(request.id, [], finish_reason="error", error=self.failure), time.monotonic()))
            return inbox
        shares = collections.defaultdict[int, list[Request]](list)
        for _, (first, *rest) in itertools.groupby(requests, lambda request: id(request.prompt)):
            loads = {index: len(replica.inboxes) + len(shares.get(index, ())) for index, replica in serving.items()}
            shares[self._balancer.choose(first, loads)] += [first, *rest]
        for index, share in shares.items():
            serving[index].add(share, guide, inbox)
            inbox.replicas |= {request.id: index for request in share}
        return inbox

    def abort(self, request_ids: list[int]) -> None:
        for replica in self._replicas:
            replica.abort(request_ids)

    def resume(self, inbox: Inbox) -> None:
        """For a client that has caught up."""
        if inbox.paused:
            for replica in self._replicas:
                replica.resume(inbox.paused)
            inbox.paused.clear()

    async def runs_a_step(self, probe: Request) -> bool:
        """On any replica."""
        probes = [asyncio.create_task(replica.runs_a_step(probe)) for replica in self.serving.values()]
        try:
            for has_run in asyncio.as_completed(probes):
                if await has_run:
                    return True
            return False
        finally:
            for task in probes:
                task.cancel()

    async def call(self, method: str, *arguments: Any, remember: Hashable = None, forget: Hashable = None) -> Any:
        """Runs a method of each replica's engine between two steps, even if the caller is cancelled meanwhile.

        A call that leaves state behind joins those under the key `remember`, which a restarted replica repeats, until
        one that undoes them gives `forget`.
        """
        replicas = [replica for replica in self._replicas if not replica.failure]
        if not replicas:
            raise JaxserveError(self.failure)
        returns = [replica.call(method, arguments) for replica in replicas]
        self._calls_in_flight += 1

        async def settle() -> Any:
            try:
                outcomes = dict(zip(replicas, await asyncio.gather(*returns), strict=True))
            finally:
                self._calls_in_flight -= 1
            failed = [replica for replica, outcome in outcomes.items() if isinstance(outcome, JaxserveError)]
            refusing = [replica for replica in failed if not replica.failure]
            if len(failed) == len(replicas) or (refusing and remember is None and forget is None):
                raise outcomes[(refusing or failed)[0]]
            for replica in refusing:  # It would answer otherwise than the rest.
                logger.error(
                    "A replica failed in %s where others did not, so it restarts: %s", method, outcomes[replica]
                )
                replica.fail_all("The engine has stopped.")
                replica.kill()
            self.forget(forget)
            if remember is not None and len(self._replicas) > 1:
                self._remembered.setdefault(remember, []).append((method, arguments))
            return next(outcome for replica, outcome in outcomes.items() if replica not in failed)

        return await asyncio.shield(settle())

    def forget(self, key: Hashable) -> None:
        self._remembered.pop(key, None)

    def fail_all(self, message: str) -> None:
        """Takes no more work, and ends what there is with an error."""
        self._ending = message
        for replica in self._replicas:
            replica.fail_all(message)

    def close(self) -> None:
        for replica in self._replicas:
            replica.kill()
        for replica in self._replicas:
            replica.close()

    def _launch(self, index: int) -> Replica:
        """With one seed, two replicas would give a repeated prompt the same sample."""
        config, launch = self._config, next(self._launches)
        if config.seed is not None:
            config = dataclasses.replace(config, seed=config.seed + (launch << 64))
        return Replica(config, self._environments[index], self.backlog)

    def _check_limits(self, replica: Replica) -> None:
        """Requests are checked before their replica is chosen."""
        if (replica.limits.max_model_len, replica.limits.images) != (self._limits.max_model_len, self._limits.images):
            raise StartupError(
                "The replicas have unequal room, so they differ in context length or in the images that they take. "
                "Give --max-model-len a number that fits on all, or free their GPUs."
            )

    async def _supervise(self, index: int) -> str:
        """Ends only when no replica can be started."""
        cause = await self._replicas[index].relay()
        delay = 0
        while True:
            logger.error("Replica %d is down, and restarts in %d s. %s", index, delay, cause)
            await asyncio.to_thread(self._replicas[index].close)  # The next one needs its memory.
            self._replicas[index].disconnect()
            self._balancer.forget(index)
            await asyncio.sleep(delay)
            try:
                cause, delay = await self._run_again(index), 0
            except (JaxserveError, OSError) as error:
                cause, delay = str(error), min(2 * delay or 1, _LONGEST_RETRY_SECONDS)
                self._unstartable.add(index)
                if len(self._unstartable) == len(self._replicas):
                    return f"No replica of the engine can be started. {cause}"

    async def _run_again(self, index: int) -> str:
        """Raises if it cannot be brought to the state of the others. Otherwise gives the cause of its next stop."""
        self._replicas[index] = replica = self._launch(index)
        self._catching_up.add(index)
        replica.start(self._checkpoint)
        try:
            async with asyncio.timeout(self._restart_seconds):
                await asyncio.to_thread(replica.use_vocabulary, self._vocabulary)
                await replica.ready()
        except TimeoutError:
            raise StartupError(f"The engine was not ready after {self._restart_seconds:.0f} s.") from None
        self._check_limits(replica)
        while self._calls_in_flight:  # noqa: ASYNC110  They may yet be remembered.
            await asyncio.sleep(0.05)
        replica.failure = self._ending
        relay = asyncio.create_task(replica.relay())
        returns = [replica.call(*call) for calls in self._remembered.values() for call in calls]
        for outcome in await asyncio.gather(*returns):
            if isinstance(outcome, JaxserveError):
                replica.kill()
                await relay
                raise outcome
        self._catching_up.remove(index)
        self._unstartable.discard(index)
        logger.info("Replica %d is serving again.", index)
        return await relay
