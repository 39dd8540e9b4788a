"""The numbers that shape a token's distribution.

One that is declared here is a keyword of `SamplingParams`, a field of every route, a key of generation_config.json and
a column of each step's upload. All that is left is to read that column in `adjust`, in `runner/sampling.py`.
"""

import dataclasses
from typing import Any


def parameter(accepts: str, default: Any = None, *, neutral: Any = None, in_draw: bool = False, **bounds: Any) -> Any:
    """`accepts` ends the sentence "It must be". `bounds` are keywords of `pydantic.Field`.

    `neutral` holds where neither the request nor the checkpoint has a value. Any other turns `adjust` on, unless the
    parameter is `in_draw`: a later stage reads that one, and greedy decoding ignores it.
    """
    metadata = {"accepts": accepts, "bounds": bounds, "neutral": neutral, "in_draw": in_draw}
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(kw_only=True)
class LogitsParams:
    temperature: float | None = parameter("a number from 0 to 2", ge=0, le=2, neutral=1.0, in_draw=True)
    top_k: int | None = parameter("an integer of at least 1, or 0 or -1 for no limit", ge=-1, neutral=0, in_draw=True)
    top_p: float | None = parameter("a number above 0 and at most 1", gt=0, le=1, neutral=1.0, in_draw=True)
    min_p: float | None = parameter("a number from 0 to 1", ge=0, le=1, neutral=0.0, in_draw=True)
    repetition_penalty: float | None = parameter("a finite number above 0", gt=0, allow_inf_nan=False, neutral=1.0)
    frequency_penalty: float | None = parameter("a number from -2 to 2", ge=-2, le=2, neutral=0.0)
    presence_penalty: float | None = parameter("a number from -2 to 2", ge=-2, le=2, neutral=0.0)


NEUTRAL: dict[str, float] = {field.name: field.metadata["neutral"] for field in dataclasses.fields(LogitsParams)}
PENALTIES = [field.name for field in dataclasses.fields(LogitsParams) if not field.metadata["in_draw"]]
