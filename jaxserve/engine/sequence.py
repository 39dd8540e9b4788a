"""A request's progress inside the engine."""

from jaxserve.engine.guide import Constraint, Guide
from jaxserve.engine.pages import Holding
from jaxserve.engine.request import FinishReason, Request, TokenScore

_FREE = Constraint()


class Sequence:
    def __init__(self, request: Request, seed: int, num_pools: int, guide: Guide | None) -> None:
        self.id = request.id
        self.sampling = request.sampling
        self.seed = seed
        self.guide = guide
        self.error: str | None = None  # from the guide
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

    def constraint(self) -> Constraint | None:
        """On the next token. Needs the whole output, so nothing earlier may be in flight."""
        guided = self.guide.constraint() if self.guide else _FREE
        self.error = guided.error
        too_early = self.output_length < self.sampling.min_tokens and not guided.must_end
        banned = list(self.sampling.withheld_ids) if too_early else []
        for *start, last in self.sampling.banned_phrases:
            if len(start) <= self.output_length and self.tokens[len(self.tokens) - len(start) :] == start:
                banned.append(last)
        if banned:
            return guided._replace(banned=(*guided.banned, *banned))
        return guided if guided.allowed is not None or guided.banned or guided.forced is not None else None

    def append(self, token: int) -> FinishReason | None:
        self.tokens.append(token)
        if token in self.sampling.end_ids:
            return "stop"
        if self.guide:
            self.guide.advance(token)
        return "length" if self.output_length >= self.sampling.max_tokens else None
