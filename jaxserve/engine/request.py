"""What goes into the engine and what comes out: token ids and plain data, never text."""

import dataclasses
import itertools
import math
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np

from jaxserve.engine.logits_params import LogitsParams

FinishReason = Literal["stop", "length", "error", "abort"]
MOST_ASPECT = 200  # an image's longer side over its shorter
ONLY_TEXT = "It has no vision tower."
STEP_SIZES = (1, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384)  # in tokens: the bounds of a histogram


@dataclasses.dataclass
class Sampling(LogitsParams):
    """How to continue one prompt, with the checkpoint's defaults already resolved. None is the neutral value."""

    max_tokens: int  # 0 only scores the prompt
    temperature: float = dataclasses.field(default=0.0, kw_only=True)  # 0 is greedy
    seed: int | None = None  # unsigned, 64 bits
    end_ids: frozenset[int] = frozenset()
    min_tokens: int = 0
    withheld_ids: tuple[int, ...] = ()  # until there are `min_tokens`
    logit_bias: dict[int, float] = dataclasses.field(default_factory=dict)
    allowed_token_ids: tuple[int, ...] | None = None
    banned_phrases: tuple[tuple[int, ...], ...] = ()
    logprobs: int | None = None  # how many alternatives to report beside each token
    prompt_logprobs: int | None = None
    pool: Literal["last", "mean"] | None = None  # With no `max_tokens`: which final states give `Update.pooled`.


@dataclasses.dataclass(frozen=True)
class Image:
    """An image at the size that the model takes, and its place in a prompt."""

    key: bytes  # a hash of its size, its pixels and its request's salt
    rows: int  # of tokens
    columns: int
    pixels: bytes = dataclasses.field(repr=False)  # [height, width, 3]
    start: int = 0

    @property
    def tokens(self) -> int:
        return self.rows * self.columns

    @property
    def end(self) -> int:
        return self.start + self.tokens


@dataclasses.dataclass(frozen=True, eq=False)
class Adapter:
    """One reading of a LoRA adapter. Without `factors`, it stands for the one that the engine has under its id."""

    id: int
    name: str
    adapts_images: bool = False  # whether it changes the vision tower, which is not applied
    # By target: A [experts, rank, in], and B transposed and scaled [experts, rank, out], as bits of the model's type.
    factors: dict[str, tuple[np.ndarray, np.ndarray]] | None = dataclasses.field(default=None, repr=False)


@dataclasses.dataclass(frozen=True)
class Request:
    """One reply to one prompt. `n` samples are `n` requests."""

    id: int
    prompt: list[int]
    sampling: Sampling
    priority: int = 0  # lower runs first, under the priority policy
    cache_salt: str | None = None  # Requests with different salts share nothing.
    stable_length: int | None = None  # the prompt's tokens that a next turn will repeat, if not all of them
    images: tuple[Image, ...] = ()  # in the prompt's order
    adapter: Adapter | None = None


@dataclasses.dataclass(slots=True)
class TokenScore:
    logprob: float
    rank: int  # 1 is the likeliest token
    top_ids: list[int]
    top_logprobs: list[float]


class Update(msgspec.Struct, omit_defaults=True):
    """What one step added to a request: several tokens, when drafts were accepted or it was a burst."""

    request_id: int
    token_ids: list[int]
    scores: list[TokenScore] | None = None  # one per token
    prompt_scores: list[TokenScore] | None = None  # from the prompt's second token on; in the first update only
    finish_reason: FinishReason | None = None
    error: str | None = None
    error_param: str | None = None  # set if the request itself was at fault
    cached_tokens: int | None = None  # of the prompt; this and the next are in the first update only
    queued_seconds: float | None = None
    preemptions: int = 0  # so far
    pooled: bytes | None = None  # a vector or one score, in float32

    def extend(self, later: "Update") -> None:
        self.token_ids += later.token_ids
        if self.scores is not None:
            self.scores += later.scores or ()
        self.finish_reason, self.error, self.error_param = later.finish_reason, later.error, later.error_param


@dataclasses.dataclass(frozen=True)
class ImageFormat:
    """How a model wants an image: as a grid of squares, each of which is one `token` in the prompt."""

    token: int
    side: int  # of a square, in pixels
    most_pixels: int
    fewest_pixels: int | None = None  # With None, every image is scaled to the most.
    longest_side: int | None = None
    opener: tuple[int, ...] = ()  # what goes around the tokens, beyond what the template writes
    closer: tuple[int, ...] = ()

    @property
    def most_tokens(self) -> int:
        """Where the two areas are close, rounding up the short side of a narrow image can pass the larger."""
        most = self.most_pixels // self.side**2
        if self.fewest_pixels is None:
            return most
        fewest = self.fewest_pixels // self.side**2
        return max(most, fewest + 2 * math.isqrt(MOST_ASPECT * (max(most, fewest) + 1)))


@dataclasses.dataclass(frozen=True)
class AdapterFormat:
    """What a model's adapter slots take."""

    slots: int
    rank: int
    dtype: str
    targets: dict[str, tuple[int, int, int]]  # by name: experts (1 for a dense layer), outputs and inputs
    tower: tuple[str, ...]  # globs of the vision tower's tensors
    unused: tuple[str, ...]  # and of those that play no part in any reply


@dataclasses.dataclass(frozen=True)
class Limits:
    """What a started engine can take."""

    max_model_len: int
    vocab_size: int
    page_size: int
    num_pages: int
    replaced_kernels: tuple[str, ...] = ()  # the operations whose first kernel failed the start-up check
    images: ImageFormat | str = ONLY_TEXT  # or why it takes none
    adapters: AdapterFormat | None = None


class DeviceMemory(NamedTuple):
    name: str
    used_bytes: int
    limit_bytes: int


class Memory(NamedTuple):
    resident_bytes: int = 0  # of the engine's process
    devices: tuple[DeviceMemory, ...] = ()


@dataclasses.dataclass(slots=True)
class Stats:
    running: int = 0
    waiting: int = 0
    cache_usage: float = 0.0  # of the blocks, or else of the fullest pool, from 0 to 1
    preemptions: int = 0  # this and the rest count from the start
    corrupted: int = 0
    compilations: int = 0  # after warm-up
    prefix_queries: int = 0  # in tokens
    prefix_hits: int = 0
    drafts: int = 0  # verifications, each of one or more tokens
    draft_tokens: int = 0
    accepted_by_position: tuple[int, ...] = ()  # as long as the longest draft
    running_adapters: tuple[str, ...] = ()  # by name
    waiting_adapters: tuple[str, ...] = ()
    image_queries: int = 0
    image_hits: int = 0
    step_tokens: int = 0
    steps_by_size: tuple[int, ...] = ()  # up to each of `STEP_SIZES`, and above
    memory: Memory = Memory()  # Only a server's engine process fills it in.
    sleep_level: int = 0  # 0 is awake
    up: int = 1  # 0 while a replica restarts

    @classmethod
    def total(cls, replicas: "list[Stats]") -> "Stats":
        """Counts are summed. The cache's usage is the mean."""
        columns = {field.name: [getattr(each, field.name) for each in replicas] for field in dataclasses.fields(cls)}
        sums: dict[str, Any] = {name: sum(each) for name, each in columns.items() if isinstance(each[0], int | float)}
        accepted = itertools.zip_longest(*columns["accepted_by_position"], fillvalue=0)
        sums.update(cache_usage=sums["cache_usage"] / len(replicas), accepted_by_position=tuple(map(sum, accepted)))
        return cls(**sums)
