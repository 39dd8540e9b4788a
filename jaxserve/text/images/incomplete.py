"""Finds files that end properly but lack some of their pixels, which Pillow would fill in with grey or black."""

import re
import struct
import zlib
from collections.abc import Iterator

from jaxserve.errors import RequestError

_MARKER = re.compile(rb"\xff([\xc0-\xcf\xd9-\xfe])")  # but for those that may stand inside a scan
_SCAN, _END, _SEQUENTIAL_FRAMES, _PROGRESSIVE_FRAME = 0xDA, 0xD9, (0xC0, 0xC1), 0xC2
_READ_AHEAD = b"\xff\x00" * 8  # libjpeg reads 64 bits ahead. No Huffman code is all ones.
_MOST_SCANS = 256  # Encoders write about ten, and each is a pass over the whole picture.
_PNG_CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}  # by colour type
_INTERLACED = [(0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4), (0, 2, 2, 4), (1, 0, 2, 2), (0, 1, 1, 2)]
_PIECE_BYTES = 1 << 14  # It inflates to at most 17 MB.


def strict_jpeg(file: bytes) -> bytes:
    """The same picture, in a file that fails to decode if it was cut short and then given an end marker."""
    frame, channels, scans, end = 0, 0, list[bytes](), None
    for marker, at, data in _segments(file):
        if marker in (*_SEQUENTIAL_FRAMES, _PROGRESSIVE_FRAME):
            frame, channels = marker, data[5]
        elif marker == _SCAN:
            scans.append(data)
            if len(scans) > _MOST_SCANS:
                raise RequestError(f"A JPEG may have at most {_MOST_SCANS} scans.")
        elif marker == _END:
            end = at
    if frame in _SEQUENTIAL_FRAMES and scans and scans[0][0] == channels:
        return file if end is None else file[:end] + _READ_AHEAD  # Without the marker, libjpeg asks for what it lacks.
    finished = set[tuple[int, int]]()  # the channels' coefficients whose last bit has come
    for scan in scans:
        first, last, bits = scan[-3:] if frame == _PROGRESSIVE_FRAME else (0, 63, 0)
        if not bits & 15:
            finished |= {(channel, place) for channel in scan[1:-3:2][:4] for place in range(first, last + 1)}
    if len(finished) < 64 * channels:
        raise _incomplete()
    return file


def _segments(jpeg: bytes) -> Iterator[tuple[int, int, bytes]]:
    """Of the main picture, and not of a thumbnail inside it or of what follows its end."""
    at = 0
    while found := _MARKER.search(jpeg, at):
        at = found.end() + int.from_bytes(jpeg[found.end() : found.end() + 2])
        yield found[1][0], found.start(), jpeg[found.end() + 2 : at]
        if found[1][0] == _END:
            return


def check_png_rows(chunks: list[bytes]) -> None:
    """`chunks` are whole, and start with the header."""
    width, height, depth, colour_type, is_interlaced = struct.unpack_from(">IIBBxxB", chunks[0], 8)
    lacking = 0
    for left, top, across, down in _INTERLACED if is_interlaced else [(0, 0, 1, 1)]:
        if bits := len(range(left, width, across)) * depth * _PNG_CHANNELS[colour_type]:
            lacking += len(range(top, height, down)) * (1 + -(-bits // 8))
    packed, inflater = b"".join(chunk[8:-4] for chunk in chunks if chunk[4:8] == b"IDAT"), zlib.decompressobj()
    for at in range(0, len(packed), _PIECE_BYTES):
        lacking -= len(inflater.decompress(packed[at : at + _PIECE_BYTES], lacking))
        if not lacking:
            return
        if inflater.eof:
            break
    raise _incomplete()


def _incomplete() -> RequestError:
    return RequestError("The image is corrupt: the file lacks some of its pixels, so it may have been cut short.")
