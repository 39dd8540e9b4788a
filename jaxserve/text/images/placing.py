"""Pairs a prompt's images with its placeholders, and gives each image as many tokens as it needs."""

import contextlib
import dataclasses
import functools
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from jaxserve.config import EngineConfig
from jaxserve.engine.request import Image, ImageFormat, Limits
from jaxserve.errors import RequestError
from jaxserve.text.images.fetching import Fetcher
from jaxserve.text.messages import ImageSource
from jaxserve.text.prompts import Prompt
from jaxserve.text.tokenizer import Tokenizer

T = TypeVar("T")

_DECODERS = min(os.cpu_count() or 1, 4)  # Each may hold a gigabyte.
_SLOWEST_FETCHES = 6  # A request may wait as long as that many would take.
# Entered for the slow part, which reports the bytes that it holds to what this yields.
Loading = Callable[[], contextlib.AbstractContextManager[Callable[[int], None]]]


class ImagePlacer:
    def __init__(self, config: EngineConfig, tokenizer: Tokenizer) -> None:
        self.while_loading: Loading = lambda: contextlib.nullcontext(lambda size: None)  # A server sets its own.
        self._config, self._tokenizer, self._fetcher = config, tokenizer, Fetcher(config)
        self._decoders = threading.Semaphore(_DECODERS)

    def marker_for(self, sources: tuple[ImageSource, ...], limits: Limits) -> str:
        """The text that stands for an image."""
        return self._tokenizer.piece(self._format_for(sources, limits).token)

    def _format_for(self, sources: tuple[ImageSource, ...], limits: Limits) -> ImageFormat:
        """Raises unless the engine takes that many images."""
        most = self._config.most_images
        if self._config.language_model_only:
            raise RequestError("Images are turned off by --language-model-only.", sources[0].param)
        if len(sources) > most:
            message = f"At most {most} image(s) may be provided in one prompt (--limit-mm-per-prompt)."
            raise RequestError(message, sources[most].param)
        if isinstance(limits.images, str):
            raise RequestError(f"This model takes no images, only text. {limits.images}", sources[0].param)
        return limits.images

    def place(self, prompt: Prompt, token_ids: list[int], limits: Limits) -> tuple[list[int], tuple[Image, ...]]:
        """Ids may also come with their placeholders expanded already, as /tokenize gives them."""
        if not prompt.images:
            return token_ids, ()
        format = self._format_for(prompt.images, limits)
        places = self._places(prompt, token_ids, format)
        images = self._load(prompt, format, limits.max_model_len)
        if len(places) > len(images):
            mismatch = _unpaired(prompt, self._tokenizer.piece(format.token), len(places))
            return token_ids, _in_expanded(images, places, mismatch)
        expanded, placed, done = list[int](), [], 0
        for image, place in zip(images, places, strict=True):
            expanded += [*token_ids[done:place], *format.opener]
            placed.append(dataclasses.replace(image, start=len(expanded)))
            expanded += [*[format.token] * image.tokens, *format.closer]
            done = place + 1
        return expanded + token_ids[done:], tuple(placed)

    def count(self, prompt: Prompt, token_ids: list[int], limits: Limits) -> int:
        """The length that `place` would give a text's ids. No pixels are decoded, so it may pass the context limit."""
        if not prompt.images:
            return len(token_ids)
        from jaxserve.text.images.pixels import count_tokens

        format = self._format_for(prompt.images, limits)
        places = self._places(prompt, token_ids, format)
        with self.while_loading() as hold:
            inside = sum(self._decoded(prompt, lambda content: count_tokens(content, format), hold))
        return len(token_ids) + inside + len(places) * (len(format.opener) + len(format.closer) - 1)

    def _places(self, prompt: Prompt, token_ids: list[int], format: ImageFormat) -> list[int]:
        """Of the placeholders: one for each image, or more among ids that may be expanded already."""
        marker = self._tokenizer.piece(format.token)
        places = [at for at, token in enumerate(token_ids) if token == format.token]
        is_expanded = len(places) > len(prompt.images) and not isinstance(prompt.content, str)
        if len(places) != len(prompt.images) and not is_expanded:
            raise _unpaired(prompt, marker, len(places))
        return places

    def _load(self, prompt: Prompt, format: ImageFormat, most_tokens: int) -> list[Image]:
        from jaxserve.text.images.pixels import prepare  # Text alone never needs Pillow.

        images, held = list[Image](), 0
        decode = functools.partial(prepare, format=format, salt=prompt.cache_salt or None)
        with self.while_loading() as hold:
            for latest in self._decoded(prompt, decode, lambda size: hold(held + size)):
                images.append(latest)
                hold(held := held + len(latest.pixels))
                if (tokens := sum(image.tokens for image in images)) > most_tokens:
                    raise RequestError(
                        f"This model's maximum context length is {most_tokens} tokens. However, your request has at "
                        f"least {tokens} input tokens in its images. Send fewer or smaller ones.",
                        "messages" if prompt.is_chat else "prompt",
                    )
        return images

    def _decoded(self, prompt: Prompt, decode: Callable[[Any], T], on_progress: Callable[[int], None]) -> Iterator[T]:
        waited, time_limit = 0.0, _SLOWEST_FETCHES * self._fetcher.seconds
        for param, given in prompt.images:
            try:
                if waited > time_limit:
                    raise RequestError(f"The images before this one took over {time_limit:g} s to fetch.")
                started = time.monotonic()
                content = self._fetcher.read(given, on_progress) if isinstance(given, str) else given
                waited += time.monotonic() - started
                on_progress(len(content) if isinstance(content, bytes) else 0)
                with self._decoders:
                    decoded = decode(content)
            except RequestError as error:
                raise RequestError(f"{param}: {error}", param) from None
            yield decoded


def truncated(images: tuple[Image, ...], kept: range) -> tuple[Image, ...]:
    """The images of a prompt that is cut down to `kept`."""
    if any(image.start < edge < image.end for image in images for edge in (kept.start, kept.stop)):
        raise RequestError("truncate_prompt_tokens would cut through an image.", "truncate_prompt_tokens")
    return tuple(dataclasses.replace(image, start=image.start - kept.start) for image in images if image.start in kept)


def _in_expanded(images: list[Image], places: list[int], mismatch: RequestError) -> tuple[Image, ...]:
    if len(places) != sum(image.tokens for image in images):
        raise mismatch
    placed, done = [], 0
    for image in images:
        placed.append(dataclasses.replace(image, start=places[done]))
        done += image.tokens
        if places[done - 1] != placed[-1].end - 1:
            raise mismatch
    return tuple(placed)


def _unpaired(prompt: Prompt, marker: str, found: int) -> RequestError:
    problem = (
        f"The prompt has {found} of the placeholder {marker}, which do not match its {len(prompt.images)} image(s)."
    )
    if prompt.marks_images:
        return RequestError(f"{problem} Write one for each image.", "prompt")
    return RequestError(f"{problem} The chat template may have no place for an image in that message.", "messages")
