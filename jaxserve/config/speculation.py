"""Reads `--speculative-config`."""

import dataclasses
from typing import Any, Literal

from jaxserve.config.options import JsonObject
from jaxserve.errors import StartupError, did_you_mean

Method = Literal["mtp", "eagle3", "ngram"]
_METHODS: dict[str, Method] = {
    "mtp": "mtp",
    "qwen3_5_mtp": "mtp",
    "qwen3_next_mtp": "mtp",
    "gemma4_mtp": "mtp",
    "eagle3": "eagle3",
    "ngram": "ngram",
}
_LOOKUP_KEYS, _MODEL_KEYS = ("prompt_lookup_min", "prompt_lookup_max"), ("model", "revision")
_KEYS = ("method", "num_speculative_tokens", "adaptive", *_LOOKUP_KEYS, *_MODEL_KEYS)
_MOST_DRAFTS = 8
_MOST_NGRAM_DRAFTS = 15  # The recurrent kernels hold their state back for 16 tokens at most.
_LONGEST_LOOKUP = 32
# Keys of vLLM's that can only change which drafts are tried, and so no answer.
IDLE_KEYS = (
    *("moe_backend", "attention_backend", "enforce_eager", "use_local_argmax_reduction", "parallel_drafting"),
    *("draft_tensor_parallel_size", "draft_decode_context_parallel_size", "draft_enable_eplb", "draft_load_config"),
    *("draft_sample_method", "draft_temperature_scale", "draft_lm_head_quantization", "index_share_for_mtp_iteration"),
    *("max_model_len", "kv_cache_dtype", "quantization", "disable_padded_drafter_batch", "disable_by_batch_size"),
    *("num_speculative_tokens_per_batch_size", "enable_adaptive_verification"),
)


@dataclasses.dataclass(frozen=True)
class Speculation:
    method: Method | None  # None leaves it to the draft model's config.
    drafts: int
    lookup: range  # the lengths of n-gram to look for
    model: str | None = None  # the draft model's folder or hub id
    revision: str | None = None
    adaptive: bool = True  # whether drafting turns itself down where it would be a loss


def read_speculation(given: JsonObject) -> Speculation | None:
    given = {key: value for key, value in given.items() if value is not None}
    if not given:
        return None
    for key in given.keys() - _KEYS:
        if (key, given[key]) != ("rejection_sample_method", "standard"):
            raise StartupError(f"{key} in --speculative-config is not supported.{did_you_mean(key, _KEYS)}")
    for key in given.keys() & _MODEL_KEYS:
        if not (isinstance(given[key], str) and given[key]):
            raise StartupError(f"{key} in --speculative-config must be a name, not {given[key]!r}.")
    if not isinstance(adaptive := given.get("adaptive", True), bool):
        raise StartupError(f"adaptive in --speculative-config must be true or false, not {adaptive!r}.")
    if given.get("model") in ("ngram", "[ngram]"):  # vLLM's older spelling
        given = {"method": "ngram"} | {key: value for key, value in given.items() if key != "model"}
    method, model = _METHODS.get(str(given.get("method"))), given.get("model")
    if method is None and ("method" in given or not model):
        raise StartupError(f"--speculative-config needs the method mtp, eagle3 or ngram, not {given.get('method')!r}.")
    if not model and (method == "eagle3" or "revision" in given):
        raise StartupError("--speculative-config needs model, the draft model's folder or hub id.")
    kind = method or "a draft model"
    if method != "ngram" and (stray := given.keys() & _LOOKUP_KEYS):
        raise StartupError(f"{min(stray)} in --speculative-config applies to the method ngram, not to {kind}.")
    if method == "ngram" and model:
        raise StartupError("model in --speculative-config applies to the methods mtp and eagle3, not to ngram.")

    def number(key: str, default: int, most: int) -> int:
        value: Any = given.get(key, default)
        if type(value) is not int or not 1 <= value <= most:
            raise StartupError(f"{key} in --speculative-config must be from 1 to {most} for {kind}, not {value!r}.")
        return value

    longest = number("prompt_lookup_max", max(5, number("prompt_lookup_min", 1, _LONGEST_LOOKUP)), _LONGEST_LOOKUP)
    lookup = range(number("prompt_lookup_min", min(2, longest), longest), longest + 1)
    usual, most = (7, _MOST_NGRAM_DRAFTS) if method == "ngram" else (3 if model else 1, _MOST_DRAFTS)
    drafts = number("num_speculative_tokens", usual, most)
    return Speculation(method, drafts, lookup, model, given.get("revision"), adaptive)
