"""From texts to the token ids that are pooled, and from the engine's results to vectors and scores."""

import dataclasses
import itertools
import logging
import math
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Literal

import numpy as np
from pydantic import PositiveInt

from jaxserve.config.pooling import Pooling
from jaxserve.engine.logits_params import parameter
from jaxserve.errors import RequestError, StartupError, did_you_mean
from jaxserve.text.params import BOOLEAN, COUNT, check_fields
from jaxserve.text.prompts import Prompt
from jaxserve.text.reply import Reply
from jaxserve.text.tokenizer import MARK

if TYPE_CHECKING:
    from jaxserve.text.frontend import Frontend

logger = logging.getLogger(__name__)

_QUERY, _TEXT, _INSTRUCTION = (f"probe-{name}-{MARK[::-1]}" for name in ("query", "text", "instruction"))
_CUTS = ("max_tokens_per_query", "max_tokens_per_doc")


@dataclasses.dataclass(frozen=True, kw_only=True)
class PoolingParams:
    """For `LLM.embed` and `LLM.score`. `None` leaves a value to the checkpoint and `--pooler-config`."""

    dimensions: int | None = parameter("an integer of at least 1", ge=1)
    use_activation: bool | None = parameter(BOOLEAN)  # unit length for a vector, and the sigmoid for a score
    normalize: bool | None = parameter(BOOLEAN)  # vLLM's older name for it
    truncate_prompt_tokens: PositiveInt | Literal[-1] | None = parameter("an integer of at least 1, or -1")
    prompt_name: str | None = parameter("a string")  # one of the checkpoint's prompts, such as "query"
    instruction: str | None = parameter("a string")  # such a prompt, written out
    add_special_tokens: bool = parameter(BOOLEAN, True)
    max_tokens_per_query: int = parameter(COUNT, 0, ge=0)  # This and the next cut a score's sides. 0 is no limit.
    max_tokens_per_doc: int = parameter(COUNT, 0, ge=0)

    def __post_init__(self) -> None:
        check_fields(self, PoolingParams)
        if {self.use_activation, self.normalize} == {True, False}:
            raise RequestError("normalize is another name for use_activation, and the two differ.", "normalize")
        if self.prompt_name is not None and self.instruction is not None:
            raise RequestError("Give either instruction or prompt_name.", "instruction")


class Pooler:
    def __init__(self, pooling: Pooling, frontend: "Frontend", width: int, *, has_own_template: bool) -> None:
        """`has_own_template` says that --chat-template was given."""
        self.pooling, self._frontend, self._width = pooling, frontend, width
        tokenizer, source = frontend.tokenizer, frontend.prompts.default_source
        self._around_text, self._around_pair = tokenizer.special_ids_around(1), tokenizer.special_ids_around(2)
        controls = sorted((tokenizer.added[token] for token in tokenizer.special_ids), key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, controls)) or "(?!)")
        is_for_pairs = all(re.search(f"""["']{role}["']""", source or "") for role in ("query", "document"))
        uses_template = pooling.message_format or (pooling.task == "score" and (has_own_template or is_for_pairs))
        self._template = source if uses_template else None
        if uses_template:
            try:
                self._frame(self._template or "", _QUERY if pooling.task == "score" else None, "")
            except RequestError as error:
                raise StartupError(str(error)) from None
        if pooling.task == "embed":
            logger.info("Embeddings are served: %s pooling, normalised: %s.", pooling.method, pooling.use_activation)
        else:
            logger.info("Scores are served, as %s.", "probabilities" if pooling.use_activation else "logits")

    def to_embed(self, given: str | list[int], params: PoolingParams, param: str) -> list[int]:
        if self.pooling.task != "embed":
            raise RequestError("This model is a reranker: it gives scores. For vectors, use --convert embed.", "model")
        self._check_dimensions(params.dimensions)
        _refuse_cuts(params, "is for scores")
        (before, after), prompt = self._around_text, self._prompt(params)
        if not isinstance(given, str):
            return self._own_ids(self._frontend.check_ids(given, param), params, param)
        if self._template:
            return self._templated(self._template, None, given, prompt, params, param)
        if not params.add_special_tokens:
            before, after = [], []
        return self._fit(before, self._encode(prompt + given), after, params, param)

    def to_score(
        self, queries: Sequence[str], documents: Sequence[str], params: PoolingParams, template: str | None = None
    ) -> Iterator[list[int]]:
        """A prompt for each pair, or from an embedding model, for each query and then each document."""
        if not queries or not documents or len(queries) not in (1, len(documents)):
            counts = f"{len(queries)} queries and {len(documents)} documents"
            raise RequestError(f"Give documents, with one query or one for each. These are {counts}.", "documents")
        if self.pooling.task == "embed":
            if template:
                raise RequestError("chat_template is for a reranker, and this model gives embeddings.", "chat_template")
            prompted = dataclasses.replace(params, max_tokens_per_query=0, max_tokens_per_doc=0)
            plain = dataclasses.replace(prompted, prompt_name=None, instruction=None)
            for query in queries:
                yield self.to_embed(self._cut(query, params.max_tokens_per_query), prompted, "query")
            for document in documents:
                yield self.to_embed(self._cut(document, params.max_tokens_per_doc), plain, "documents")
        else:
            if params.dimensions is not None:
                raise RequestError("dimensions is for embeddings, and this model is a reranker.", "dimensions")
            pairs = zip(itertools.cycle(queries), documents)
            yield from (self._pair(query, document, params, template or self._template) for query, document in pairs)

    def embedding(self, reply: Reply, params: PoolingParams) -> np.ndarray:
        vector = np.frombuffer(reply.pooled, np.float32)[: params.dimensions or self.pooling.dimensions]
        return _unit(vector) if self._activates(params) else vector

    def scores(self, replies: Sequence[Reply], documents: int, params: PoolingParams) -> list[float]:
        """From the replies to `to_score`'s prompts. An embedding model's score is the cosine."""
        if self.pooling.task == "embed":
            vectors = [_unit(self.embedding(reply, params)) for reply in replies]
            return [float(a @ b) for a, b in zip(itertools.cycle(vectors[:-documents]), vectors[-documents:])]
        logits = [float(np.frombuffer(reply.pooled, np.float32)[0]) for reply in replies]
        return [math.exp(-np.logaddexp(0, -logit)) for logit in logits] if self._activates(params) else logits

    def _cut(self, text: str, most: int) -> str:
        if not most or len(ids := self._encode(text)) <= most:
            return text
        return self._frontend.tokenizer.decode(ids[:most]).removesuffix("\ufffd")  # half of a character

    def _pair(self, query: str, document: str, params: PoolingParams, template: str | None) -> list[int]:
        # By the caller, as in vLLM's recipe: the query opens the prompt, and the document closes it.
        is_formatted = bool(self._control.match(query) and (self._control.search(document) or not template))
        if is_formatted and (params.instruction is not None or params.prompt_name is not None):
            raise RequestError("The query is already formatted, so write the instruction in it.", "instruction")
        if is_formatted:
            _refuse_cuts(params, "would cut the formatting of this pair")
        query, document = self._cut(query, params.max_tokens_per_query), self._cut(document, params.max_tokens_per_doc)
        if template and not is_formatted:
            return self._templated(template, query, document, self._prompt(params), params, "documents")
        if self.pooling.score_tokens and not is_formatted:
            raise RequestError(
                "This reranker needs its prompt around each pair, and has no template for that. Give it one with "
                '--chat-template, which gets messages with the roles "query" and "document".',
                "query",
            )
        before, between, after = self._around_pair if params.add_special_tokens else ([], [], [])
        start = before + self._encode(query if is_formatted else self._prompt(params) + query) + between
        ids, special = self._encode(document), self._frontend.tokenizer.special_ids
        end = next((at for at, token in enumerate(ids) if is_formatted and token in special), len(ids))
        return self._fit(start, ids[:end], ids[end:] + after, params, "documents")

    def _templated(
        self, template: str, query: str | None, text: str, prompt: str, params: PoolingParams, param: str
    ) -> list[int]:
        """A control token in the caller's text is spelt out, as in a chat, so that a document cannot judge itself."""
        query, prompt = query and self._quoted(query), self._quoted(prompt)
        if params.instruction and _INSTRUCTION not in self._render(template, query, "", _INSTRUCTION):
            raise RequestError("This model's template has no place for an instruction.", "instruction")
        ids = self._encode(self._render(template, query, self._quoted(text), prompt))
        if len(ids) <= self._limit(params):
            return ids
        opening, ending = (len(self._encode(part)) for part in self._frame(template, query, prompt))
        end = max(len(ids) - ending, opening)
        return self._fit(ids[:opening], ids[opening:end], ids[end:], params, param)

    def _frame(self, template: str, query: str | None, prompt: str) -> tuple[str, str]:
        """What the template writes before and after the text."""
        opening, found, ending = self._render(template, query, _TEXT, prompt).partition(_TEXT)
        if not found or (query == _QUERY and _QUERY not in opening + ending):
            roles = 'role "user"' if query is None else 'roles "query" and "document"'
            raise RequestError(f"The chat template must show the messages with the {roles}.", "chat_template")
        return opening, ending

    def _render(self, template: str, query: str | None, text: str, prompt: str) -> str:
        turns = [("system", prompt)] * bool(prompt)
        turns += [("user", text)] if query is None else [("query", query), ("document", text)]
        has_parts = self.pooling.message_format == "structured"
        messages = [{"role": r, "content": [{"type": "text", "text": t}] if has_parts else t} for r, t in turns]
        try:
            return self._frontend.tokenizer.hf.apply_chat_template(
                messages, chat_template=template, tokenize=False, **self.pooling.template_variables
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise RequestError(f"The chat template failed: {error}".replace(MARK, ""), "chat_template") from None

    def _own_ids(self, ids: list[int], params: PoolingParams, param: str) -> list[int]:
        """Another tokenizer's ids are valid here too, and mean other words. They lack this one's special tokens."""
        if params.prompt_name is not None or params.instruction is not None:
            raise RequestError("Token ids are used as they are, with no prompt_name or instruction.", param)
        before, after = self._around_text if params.add_special_tokens and not self._template else ([], [])
        end = len(ids) - len(after)
        if ids[: len(before)] != before or ids[end:] != after:
            raise RequestError(
                f"{param} holds token ids that are not from this model's tokenizer, which puts {before + after} around "
                "a text. Send text: in LangChain, OpenAIEmbeddings(check_embedding_ctx_length=False). "
                "To embed these ids as they are, set add_special_tokens to false.",
                param,
            )
        return self._fit(before, ids[len(before) : end], after, params, param)

    def _fit(
        self, before: list[int], text: list[int], after: list[int], params: PoolingParams, param: str
    ) -> list[int]:
        """Only the text is cut. The state that is pooled is that of the tokens after it."""
        limit, around = self._limit(params), len(before) + len(after)
        if not around + len(text):
            raise RequestError(f"{param} holds an empty text, which has no token to pool.", param)
        if around + len(text) <= limit:
            return before + text + after
        if params.truncate_prompt_tokens is None:
            raise RequestError(
                f"This model's maximum context length is {limit} tokens. However, your request has "
                f"{around + len(text)} input tokens. Shorten the {param}, or set truncate_prompt_tokens.",
                param,
            ).logged()
        if around >= limit:
            message = f"truncate_prompt_tokens leaves no room for the {param}: {around} other tokens must stay."
            raise RequestError(message, "truncate_prompt_tokens")
        return before + text[: limit - around] + after

    def _limit(self, params: PoolingParams) -> int:
        keep, limit = params.truncate_prompt_tokens, self._frontend.limits.max_model_len
        limit = min(limit, self.pooling.max_length or limit)
        if keep is not None and keep > limit:
            message = f"truncate_prompt_tokens ({keep}) exceeds the maximum context length of {limit} tokens."
            raise RequestError(message, "truncate_prompt_tokens")
        return limit if keep is None or keep == -1 else keep

    def _prompt(self, params: PoolingParams) -> str:
        name, prompts = params.prompt_name, self.pooling.prompts
        if name is not None and name not in prompts:
            known = f"It has {', '.join(prompts) or 'none'}.{did_you_mean(name, prompts)}"
            raise RequestError(f"This checkpoint has no prompt named {name!r:.100}. {known}", "prompt_name")
        if params.instruction is not None:
            return params.instruction
        return self.pooling.default_prompt if name is None else prompts[name]

    def _check_dimensions(self, dimensions: int | None) -> None:
        allowed = self.pooling.allowed_dimensions
        if dimensions in (None, self._width):
            return
        if dimensions not in (range(self._width) if allowed is None else allowed):
            choices = f"from 1 to {self._width}" if allowed is None else f"among {sorted({*allowed, self._width})}"
            raise RequestError(f"dimensions must be {choices} for this model, not {dimensions}.", "dimensions")

    def _activates(self, params: PoolingParams) -> bool:
        choices = (params.use_activation, params.normalize, self.pooling.use_activation)
        return next(choice for choice in choices if choice is not None)

    def _quoted(self, text: str) -> str:
        return self._control.sub(lambda found: found[0][0] + MARK + found[0][1:], text)

    def _encode(self, text: str) -> list[int]:
        return self._frontend.prompts.token_ids(Prompt(text, False, marked=text if MARK in text else None))


def _refuse_cuts(params: PoolingParams, why: str) -> None:
    for name in _CUTS:
        if getattr(params, name):
            raise RequestError(f"{name} {why}. Use truncate_prompt_tokens.", name)


def _unit(vector: np.ndarray) -> np.ndarray:
    return vector / np.float32(max(np.linalg.norm(vector.astype(np.float64)), 1e-12))
