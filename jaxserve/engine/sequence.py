"""A request's progress inside the engine."""

import time
from dataclasses import dataclass, field

import numpy as np

from jaxserve.engine.guide import Constraint, GuardedGuide, Guide
from jaxserve.engine.pages import RequestPages
from jaxserve.engine.request import Adapter, FinishReason, Image, Request, Sampling, TokenScore

_FREE = Constraint()


@dataclass(eq=False, slots=True)  # Past 30 attributes, Python is slower to read those of a plain object.
class Sequence:
    id: int
    rank: tuple[int, int]  # The lowest runs first, and the highest is preempted first.
    sampling: Sampling
    seed: int
    guide: Guide | None
    tokens: list[int]  # the prompt, then the output that the host has seen
    prompt_length: int
    last_length: int
    stable_length: int
    images: tuple[Image, ...]
    cache_salt: str | None
    adapter: Adapter | None
    is_constrained: bool  # whether its next tokens may be
    holdings: list[RequestPages]

    finished: bool = False
    preemptions: int = 0
    arrived: float = field(default_factory=time.monotonic)
    first_admission: tuple[int, float] | None = None  # the tokens found in the cache, and the seconds queued

    slot: int | None = None
    block: int | None = None  # as in `Admission`
    borrowed: int = 0  # the pages of its prefix hit that other requests held too
    paged: int = 0  # `computed` may grow to this with no more pages
    pages_wanted: list[int] = field(default_factory=list)  # of the `Budget`, when it was last turned away
    computed: int = 0  # tokens that are in the cache once the steps in flight have run, if every draft is accepted
    in_flight: int = 0  # how many of those steps sample for it
    unverified: int = 0  # the drafts in them
    decoding: bool = False  # Its slot on the device holds its next token, and drafts of those after it.
    drafts: list[int] | None = None  # the last that the host has seen; None if none were asked for
    acceptance: float | None = None  # of late, the chance that a draft is right if those before it are
    guide_errors: dict[int, str | None] = field(default_factory=dict)  # by token of the step in flight

    scored: int = 0  # prompt positions whose logprobs have been planned; a preemption keeps them
    prompt_scores: list[TokenScore] = field(default_factory=list)
    pooled: np.ndarray | None = None  # the sum of the spans that the host has seen

    keys: list[bytes] = field(default_factory=list)  # of its first pages
    published: int = 0  # pages
    marks: list[int] = field(default_factory=list)  # the lengths at which another request is likely to resume
    promise: bytes | None = None  # the key at `stable_length`, if others may be waiting for that page

    @classmethod
    def of(cls, request: Request, rank: tuple[int, int], seed: int, num_pools: int, guide: Guide | None) -> "Sequence":
        sampling, length = request.sampling, len(request.prompt)
        return cls(
            request.id,
            rank,
            sampling,
            seed,
            GuardedGuide(guide) if guide else None,
            tokens=list(request.prompt),
            prompt_length=length,
            last_length=length + sampling.max_tokens,
            stable_length=min(request.stable_length or length, length - 1),
            images=request.images,
            cache_salt=request.cache_salt,
            adapter=request.adapter,
            is_constrained=bool(guide or sampling.banned_phrases or sampling.min_tokens),
            holdings=[RequestPages() for _ in range(num_pools)],
        )

    @property
    def output_length(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def settled(self) -> int:
        """`computed`, if every draft is rejected."""
        return self.computed - self.unverified

    @property
    def unplanned(self) -> int:
        """The tokens that it may sample beyond all that the steps in flight could give."""
        return self.last_length - len(self.tokens) - self.in_flight - self.unverified

    @property
    def is_scoring(self) -> bool:
        return self.sampling.prompt_logprobs is not None and self.scored < self.prompt_length - 1

    def image_across(self, length: int) -> Image | None:
        """The image that the first `length` tokens hold only a part of."""
        return next((image for image in self.images if image.start < length < image.end), None)

    def constraints(self, drafts: int) -> list[Constraint]:
        """On the next token, and on the one after each draft that could be accepted. Nothing may be in flight."""
        sampling, guide = self.sampling, self.guide
        self.is_constrained = bool(guide or sampling.banned_phrases or self.output_length < sampling.min_tokens)
        if not self.is_constrained:
            return []
        found, ahead = [self._constraint(guide, [])], (self.drafts or [])[:drafts]
        for count, draft in enumerate(ahead, 1):
            if draft in sampling.end_ids or not found[-1].allows(draft):
                break
            if guide:
                guide = guide.fork() if count == 1 else guide
                guide.advance(draft)
            found.append(self._constraint(guide, ahead[:count]))
        self.guide_errors = {at: constraint.error for at, constraint in enumerate(found)}
        return found

    def append(self, token: int) -> FinishReason | None:
        self.tokens.append(token)
        if token in self.sampling.end_ids:
            return "stop"
        if self.guide:
            self.guide.advance(token)
        return "length" if len(self.tokens) >= self.last_length else None

    def _constraint(self, guide: Guide | None, ahead: list[int]) -> Constraint:
        guided, produced = guide.constraint() if guide else _FREE, self.output_length + len(ahead)
        too_early = produced < self.sampling.min_tokens and not guided.must_end
        banned = list(self.sampling.withheld_ids) if too_early else []
        for *start, last in self.sampling.banned_phrases:
            if not start or (len(start) <= produced and (self.tokens[-len(start) :] + ahead)[-len(start) :] == start):
                banned.append(last)
        return guided._replace(banned=(*guided.banned, *banned))
