"""From a prompt and `SamplingParams` to the engine's requests. Everything that can be refused is refused here."""

import dataclasses
import functools
import itertools
import logging
import math
from collections.abc import Iterable

from jaxserve.config import EngineConfig
from jaxserve.config.pooling import read_pooling
from jaxserve.engine.logits_params import NEUTRAL
from jaxserve.engine.request import Image, Limits, Request, Sampling
from jaxserve.errors import RequestError
from jaxserve.text.damage import naming_template_files
from jaxserve.text.defaults import Defaults
from jaxserve.text.example_templates import without_example
from jaxserve.text.grammar.guide import Vocabulary
from jaxserve.text.images.placing import ImagePlacer, truncated
from jaxserve.text.output_spec import OutputSpecBuilder
from jaxserve.text.params import GREEDY_BELOW, SamplingParams, Unset, is_integer
from jaxserve.text.pooling import Pooler
from jaxserve.text.prompts import Prompt, PromptBuilder
from jaxserve.text.reply import Reply
from jaxserve.text.salts import check_cache_salt, salted
from jaxserve.text.tokenizer import Tokenizer
from jaxserve.weights.hub import Checkpoint

logger = logging.getLogger(__name__)

_RAW_MAX_TOKENS = 16
_LONGEST_GENERATION_PROMPT = 32  # tokens


class Frontend:
    limits: Limits  # Set once the engine has started; the tokenizer loads meanwhile.

    def __init__(self, config: EngineConfig, checkpoint: Checkpoint) -> None:
        model_config = checkpoint.model_config(config.hf_overrides)
        source = checkpoint.for_tokenizer(config.tokenizer, config.tokenizer_revision, config.download_dir)
        if config.tokenizer_revision and not source.from_hub:
            logger.info("--tokenizer-revision has no effect: %s is a folder.", source.name)
        self.tokenizer = Tokenizer(source)
        self.defaults = Defaults.load(config, checkpoint, model_config, self.tokenizer.eos_id)
        model_type = str(model_config.get("model_type"))
        template = without_example(config.chat_template, str(self.tokenizer.hf.chat_template))
        config = dataclasses.replace(config, chat_template=template)
        with naming_template_files(source.folder, config.chat_template):
            self.prompts = PromptBuilder(config, self.tokenizer, self.defaults.end_ids, model_type)
        self.images = ImagePlacer(config, self.tokenizer)
        self._specs = OutputSpecBuilder(config, self.tokenizer, self.prompts)
        # From the config, so that the vocabulary can be built while the engine starts. The engine checks the value.
        sections = model_config.get("text_config") or {}, model_config
        self._vocab_size, width = (
            next(filter(is_integer, (section.get(key) for section in sections)), 0)
            for key in ("vocab_size", "hidden_size")
        )
        self.pooling = read_pooling(config, checkpoint)
        self._pooler = (
            Pooler(self.pooling, self, width, has_own_template=bool(config.chat_template)) if self.pooling else None
        )
        self._max_logprobs = config.max_logprobs
        self._has_priorities = config.scheduling_policy == "priority"
        self._ids = itertools.count()

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        eos = min(self.defaults.end_ids, default=0) if self.tokenizer.eos_id is None else self.tokenizer.eos_id
        return Vocabulary(self.tokenizer.as_json(), self._vocab_size, eos)

    @property
    def pooler(self) -> Pooler:
        if self._pooler is None:
            remedy = "Serve an embedding model or a reranker, or give --convert embed."
            raise RequestError(
                f"This model generates text, and gives no embeddings or scores. {remedy}", "model"
            ).logged()
        return self._pooler

    def check_generates(self) -> None:
        if self.pooling and not self.pooling.also_generates:
            raise RequestError("This model gives embeddings or scores, and generates no text.", "model").logged()

    def start_replies(self, prompt: Prompt, params: SamplingParams, *, score_only: bool = False) -> list[Reply]:
        """One reply for each of the `n` samples. With `score_only` they generate nothing."""
        if not prompt.is_pooled:
            self.check_generates()
        self._check_scheduling(prompt)
        score_only |= prompt.is_pooled
        params = self.defaults.fill(params)
        token_ids, images = self._fit_prompt(prompt, params, needs_room=not score_only)
        max_tokens = 0 if score_only else self._max_tokens(params, len(token_ids), prompt.is_chat)
        sampling = (
            Sampling(0, pool=self.pooler.pooling.method) if prompt.is_pooled else self._sampling(params, max_tokens)
        )
        with salted(prompt.cache_salt or None):
            spec = self._specs.build(prompt, token_ids, params, self.vocabulary)
        salt, stable_length = prompt.cache_salt or None, self._stable_length(token_ids)
        first = Request(0, token_ids, sampling, int(prompt.priority), salt, stable_length, images, prompt.adapter)
        replies = []
        for sample in range(params.n):
            seed = None if params.seed is None or params.seed == -1 else (params.seed + sample) % 2**64
            request = dataclasses.replace(first, id=next(self._ids), sampling=dataclasses.replace(sampling, seed=seed))
            replies.append(Reply(request, params, spec, self.tokenizer))
        return replies

    def tokenize(self, prompt: Prompt) -> tuple[list[int], tuple[Image, ...]]:
        """The ids, with the images' tokens among them, and the images."""
        return self.images.place(prompt, self.prompts.token_ids(prompt), self.limits)

    def count_tokens(self, prompt: Prompt) -> int:
        return self.images.count(prompt, self.prompts.token_ids(prompt), self.limits)

    def check_ids(self, token_ids: Iterable[int], param: str) -> list[int]:
        checked = []
        for token in token_ids:
            if not is_integer(token) or not 0 <= token < self.limits.vocab_size:
                vocabulary = f"the vocabulary (0 to {self.limits.vocab_size - 1})"
                raise RequestError(f"{param} holds the token id {token!r}, which is outside {vocabulary}.", param)
            checked.append(int(token))
        return checked

    def check_logprobs(self, count: int | None, param: str) -> int | None:
        if count is not None and not 0 <= count <= self._max_logprobs:
            raise RequestError(f"{param} must be from 0 to {self._max_logprobs} (--max-logprobs), not {count}.", param)
        return count

    def _check_scheduling(self, prompt: Prompt) -> None:
        if not is_integer(prompt.priority) or not -(2**63) <= prompt.priority < 2**63:
            raise RequestError("priority must be a signed 64-bit integer.", "priority")
        if prompt.priority and not self._has_priorities:
            raise RequestError("A priority other than 0 needs --scheduling-policy priority.", "priority")
        check_cache_salt(prompt.cache_salt)
        if prompt.images and prompt.adapter and prompt.adapter.adapts_images:
            message = f"The adapter {prompt.adapter.name} changes the vision tower, and that part of it is not applied"
            raise RequestError(f"{message}, so it takes only text.", "model")

    def _stable_length(self, token_ids: list[int]) -> int | None:
        """Up to the end of the last turn. What follows opens the reply, with markers that the next turn drops."""
        tail = range(len(token_ids))[-_LONGEST_GENERATION_PROMPT:]
        return next((at + 1 for at in reversed(tail) if token_ids[at] in self.defaults.end_ids), None)

    def _fit_prompt(
        self, prompt: Prompt, params: SamplingParams, needs_room: bool
    ) -> tuple[list[int], tuple[Image, ...]]:
        param, limit = "messages" if prompt.is_chat else "prompt", self.limits.max_model_len
        longest, keep = limit - needs_room, params.truncate_prompt_tokens

        def too_long(count: str, in_images: int = 0) -> RequestError:
            share = f", {in_images} of them in images" if in_images else ""
            return RequestError(
                f"This model's maximum context length is {limit} tokens, reply included. However, your request has "
                f"{count} input tokens{share}. Shorten the {param}.",
                param,
            ).logged()

        if keep is None and isinstance(prompt.content, str) and len(prompt.content) > longest:
            fewest = -(-len(prompt.content) // self.tokenizer.longest_token)
            if fewest > longest:
                raise too_long(f"at least {fewest}")
        token_ids, images = self.tokenize(prompt)
        if keep is not None:
            if keep > limit:
                message = f"truncate_prompt_tokens ({keep}) exceeds the maximum context length of {limit} tokens."
                raise RequestError(message, "truncate_prompt_tokens")
            keep = longest if keep == -1 else min(keep, longest)
            kept = slice(keep) if params.truncation_side == "right" else slice(-keep, None)
            token_ids, images = token_ids[kept], truncated(images, range(len(token_ids))[kept])
        if not token_ids:
            raise RequestError(f"The {param} is empty: there must be at least one token to continue.", param)
        if len(token_ids) > longest:
            raise too_long(str(len(token_ids)), sum(image.tokens for image in images))
        return self.check_ids(token_ids, param), images

    def _max_tokens(self, params: SamplingParams, prompt_length: int, is_chat: bool) -> int:
        limit, asked = self.limits.max_model_len, params.max_tokens
        if asked is Unset.UNSET:
            asked = self.defaults.values.get("max_tokens", limit if is_chat else _RAW_MAX_TOKENS)
        allowed = min(asked or limit, limit - prompt_length, self.defaults.max_tokens_ceiling or limit)
        if params.min_tokens > allowed:
            message = f"min_tokens ({params.min_tokens}) exceeds the {allowed} tokens that this reply may have."
            raise RequestError(message, "min_tokens")
        return allowed

    def _sampling(self, params: SamplingParams, max_tokens: int) -> Sampling:
        vocab_size = self.limits.vocab_size
        end_ids = frozenset(self.check_ids(params.stop_token_ids or (), "stop_token_ids"))
        all_end_ids = end_ids | {token for token in self.defaults.end_ids if 0 <= token < vocab_size}
        bias = params.logit_bias or {}
        biases = (min(max(value, -100), 100) for value in bias.values())
        suppressed = {token: -math.inf for token in self.defaults.suppressed_ids if 0 <= token < vocab_size}
        allowed = tuple(self.check_ids(params.allowed_token_ids or (), "allowed_token_ids"))
        phrases = {
            tuple(self.check_ids(self.tokenizer.encode(space + word.lstrip()), "bad_words"))
            for word in params.bad_words or ()
            for space in ("", " ")
        } - {()}
        banned_first = {phrase[0] for phrase in phrases if len(phrase) == 1} | (
            all_end_ids if params.min_tokens else set()
        )
        if allowed and banned_first.issuperset(allowed):
            raise RequestError("bad_words or min_tokens rule out all of allowed_token_ids.", "allowed_token_ids")
        numbers = {name: getattr(params, name) for name in NEUTRAL}
        numbers.update(
            temperature=0.0 if numbers["temperature"] < GREEDY_BELOW else max(numbers["temperature"], 0.01),
            top_k=numbers["top_k"] if 0 < numbers["top_k"] < vocab_size else 0,
            repetition_penalty=min(max(numbers["repetition_penalty"], 1e-30), 1e30),  # float32 must hold it
        )
        return Sampling(
            max_tokens=max_tokens,
            **numbers,
            end_ids=end_ids if params.ignore_eos else all_end_ids,
            withheld_ids=tuple(all_end_ids),
            min_tokens=params.min_tokens,
            logit_bias=dict(zip(self.check_ids(bias, "logit_bias"), map(float, biases), strict=True)) | suppressed,
            allowed_token_ids=allowed or None,
            banned_phrases=tuple(phrases),
            logprobs=self.check_logprobs(params.logprobs, "logprobs"),
            prompt_logprobs=self.check_logprobs(params.prompt_logprobs, "prompt_logprobs"),
        )
