"""Which replica a prompt goes to."""

import collections
import itertools
from collections.abc import Mapping

from jaxserve.engine.request import Request

_BLOCK = 64  # tokens under one hash
# To save this much prefill, a replica may be one request busier than another, and so on up to the most.
_TOKENS_PER_REQUEST, _MOST_LEAD = 256, 8


class LoadBalancer:
    """It guesses each replica's cache from the prompts that it sent there, so a wrong guess costs only time."""

    def __init__(self, replicas: int, cache_tokens: int) -> None:
        self._blocks = [collections.OrderedDict[int, None]() for _ in range(replicas)]  # The first is next to go.
        self._most_blocks = cache_tokens // _BLOCK
        self._last_used, self._clock = [0] * replicas, itertools.count(1)

    def choose(self, request: Request, loads: Mapping[int, int]) -> int:
        """`loads` has the unfinished requests of each replica that may be chosen."""
        hashes = _prefix_hashes(request) if self._most_blocks else []
        hits = {index: len([*itertools.takewhile(self._blocks[index].__contains__, hashes)]) for index in loads}
        best = max(hits.values())

        def cost(index: int) -> tuple[float, int]:
            missed = (best - hits[index]) * _BLOCK / _TOKENS_PER_REQUEST
            return loads[index] + min(missed, _MOST_LEAD), self._last_used[index]

        chosen = min(loads, key=cost)
        self._last_used[chosen], blocks = next(self._clock), self._blocks[chosen]
        for block in reversed(hashes):  # A prefix's end is forgotten before its start.
            blocks[block] = None
            blocks.move_to_end(block)
        while len(blocks) > self._most_blocks:
            blocks.popitem(last=False)
        return chosen

    def forget(self, index: int) -> None:
        self._blocks[index].clear()


def _prefix_hashes(request: Request) -> list[int]:
    """Apart for each adapter and salt, as in the cache. So the choice says nothing of what another tenant sent."""
    prompt, hashes = request.prompt, [hash((request.cache_salt, request.adapter and request.adapter.id))]
    for end in range(_BLOCK, len(prompt) + 1, _BLOCK):
        hashes.append(hash((hashes[-1], *prompt[end - _BLOCK : end])))
    return hashes[1:]
