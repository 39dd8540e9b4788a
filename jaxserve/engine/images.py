"""Which images' embeddings are on the device, and what images change about a step's tokens.

An image is encoded in the first step that computes a token of it, and is held until its last token is planned. Then it
stays until its rows are needed, in case another request has it too.
"""

import collections

import numpy as np

from jaxserve.engine.plan import IMAGE_COLUMNS, Encoding, ImageLayout
from jaxserve.engine.request import Image
from jaxserve.engine.sequence import Sequence


class ImageCache:
    def __init__(self, layout: ImageLayout) -> None:
        self._layout = layout
        self._free = np.arange(layout.rows, dtype=np.int32)
        self._rows: collections.OrderedDict[bytes, np.ndarray] = collections.OrderedDict()  # the first is next to go
        self._unfinished: dict[int, Image] = {}  # by request: the image that its last chunk ended in
        self.queries = self.hits = 0
        self.begin_step()

    def begin_step(self) -> None:
        self._held = {image.key: image.tokens for image in self._unfinished.values()}
        self._is_awaited = False

    def reach(self, sequence: Sequence, start: int, end: int) -> int:
        """How far towards `end` there is room for its images. Once one request waits for room, those after it do."""
        held = dict(self._held)
        for image in sequence.images:
            if start < image.end and image.start < end and self._unfinished.get(sequence.id) is not image:
                held[image.key] = image.tokens
                self._is_awaited |= sum(held.values()) > self._layout.rows
                if self._is_awaited:
                    return max(image.start, start)
        return end

    def describe(self, sequence: Sequence, start: int, end: int, encodings: list[Encoding]) -> np.ndarray:
        """These tokens' part of `Plan.image_tokens`. Images that the device lacks are added to `encodings`."""
        table = np.zeros((end - start, IMAGE_COLUMNS), np.int32)
        resumed = self._unfinished.pop(sequence.id, None)
        for image in sequence.images:
            if start < image.end and image.start < end:
                if image is not resumed:
                    self.queries += 1
                    self.hits += image.key in self._rows
                index = np.arange(max(start - image.start, 0), min(end - image.start, image.tokens))
                own = table[max(image.start - start, 0) :][: len(index)]
                own[:, 0] = self._hold(image, encodings)[index] + 1
                if self._layout.two_way:
                    own[:, 1] = image.tokens - 1 - index
                if self._layout.grid_positions:
                    own[:, 2:] += np.stack([0 * index, *np.divmod(index, image.columns)], axis=1) - index[:, None]
                if end < image.end:
                    self._unfinished[sequence.id] = image
            if self._layout.grid_positions:  # Text resumes after the image's longer side.
                table[max(image.end - start, 0) :, 2:] -= image.tokens - max(image.rows, image.columns)
        return table

    def release(self, sequence: Sequence) -> None:
        self._unfinished.pop(sequence.id, None)

    def _hold(self, image: Image, encodings: list[Encoding]) -> np.ndarray:
        self._held[image.key] = image.tokens
        if image.key not in self._rows:
            while len(self._free) < image.tokens:
                oldest = next(key for key in self._rows if key not in self._held)
                self._free = np.concatenate([self._free, self._rows.pop(oldest)])
            self._rows[image.key], self._free = np.split(self._free, [image.tokens])
            encodings.append(Encoding(image, self._rows[image.key]))
        self._rows.move_to_end(image.key)
        return self._rows[image.key]
