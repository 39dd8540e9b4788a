"""A request's progress inside the engine."""

from jaxserve.engine.pages import Holding
from jaxserve.engine.request import FinishReason, Request, TokenScore


class Sequence:
    def __init__(self, request: Request, seed: int, num_pools: int) -> None:
        self.id = request.id
        self.sampling = request.sampling
        self.seed = seed
        self.tokens = list(request.prompt)  # the prompt, then the output that the host has seen
        self.prompt_length = len(request.prompt)
        self.computed = 0  # tokens that are in the cache once the steps in flight have run
        self.in_flight = 0  # tokens that those steps will sample
        self.scored = 0  # prompt positions whose logprobs have been planned; a preemption keeps them
        self.prompt_scores: list[TokenScore] = []
        self.slot: int | None = None
        self.holdings = [Holding() for _ in range(num_pools)]
        self.finished = False

    @property
    def output_length(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def uncomputed(self) -> int:
        """Tokens that a step could compute now: none if the last allowed token is already on its way."""
        if self.in_flight and self.output_length + self.in_flight >= self.sampling.max_tokens:
            return 0
        return len(self.tokens) + self.in_flight - self.computed

    def banned_tokens(self) -> list[int]:
        """What the next token must not be. Needs the whole output, so nothing earlier may be in flight."""
        banned = list(self.sampling.end_ids) if self.output_length < self.sampling.min_tokens else []
        for *start, last in self.sampling.banned_phrases:
            if len(start) <= self.output_length and self.tokens[len(self.tokens) - len(start) :] == start:
                banned.append(last)
        return banned

    def append(self, token: int) -> FinishReason | None:
        self.tokens.append(token)
        if token in self.sampling.end_ids:
            return "stop"
        return "length" if self.output_length >= self.sampling.max_tokens else None
