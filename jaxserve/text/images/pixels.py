"""Decodes an image as a viewer would show it, and resizes it as transformers' Pillow processors do."""

import contextlib
import hashlib
import math
from collections.abc import Iterator

import numpy as np
import PIL.ExifTags
import PIL.Image

from jaxserve.engine.request import MOST_ASPECT, Image, ImageFormat
from jaxserve.errors import RequestError
from jaxserve.text.images.colours import as_srgb
from jaxserve.text.images.files import check_whole, open_file

_TRANSPOSES = {  # by EXIF orientation
    2: PIL.Image.Transpose.FLIP_LEFT_RIGHT,
    3: PIL.Image.Transpose.ROTATE_180,
    4: PIL.Image.Transpose.FLIP_TOP_BOTTOM,
    5: PIL.Image.Transpose.TRANSPOSE,
    6: PIL.Image.Transpose.ROTATE_270,
    7: PIL.Image.Transpose.TRANSVERSE,
    8: PIL.Image.Transpose.ROTATE_90,
}


def prepare(given: bytes | np.ndarray | PIL.Image.Image, format: ImageFormat, salt: str | None = None) -> Image:
    """Images with different salts have different keys."""
    with _decoding(given) as (stored, (width, height)):
        if isinstance(given, bytes):
            check_whole(given)
        picture = as_srgb(_upright(stored))
    if picture.size != stored.size:  # It was turned on its side.
        width, height = height, width
    rows, columns = grid_for(height, width, format)
    size = columns * format.side, rows * format.side
    if format.longest_side and max(size) > format.longest_side:
        raise RequestError(f"The aspect ratio of {width} x {height} is too extreme for this model.")
    pixels = picture.resize(size, PIL.Image.Resampling.BICUBIC).tobytes()
    key = hashlib.sha256(ascii((salt, size)).encode())
    key.update(pixels)
    return Image(key.digest(), rows, columns, pixels)


def count_tokens(given: bytes | np.ndarray | PIL.Image.Image, format: ImageFormat) -> int:
    """No pixels are decoded."""
    with _decoding(given) as (_, (width, height)):
        return math.prod(grid_for(height, width, format))


def grid_for(height: int, width: int, format: ImageFormat) -> tuple[int, int]:
    """The rows and columns of tokens. The arithmetic keeps transformers' order, so that it rounds the same way."""
    side = format.side
    if format.fewest_pixels is None:
        growth = math.sqrt(format.most_pixels / (height * width))
        rows, columns = (math.floor(growth * length / side) for length in (height, width))
        longest = min(max(height, width) // min(height, width), format.most_tokens)
        return (1, longest) if not rows else (longest, 1) if not columns else (rows, columns)
    rows, columns = round(height / side), round(width / side)
    if rows * columns * side**2 > format.most_pixels:
        shrinkage = math.sqrt(height * width / format.most_pixels)
        rows, columns = (max(math.floor(length / shrinkage / side), 1) for length in (height, width))
    elif rows * columns * side**2 < format.fewest_pixels:
        growth = math.sqrt(format.fewest_pixels / (height * width))
        rows, columns = (math.ceil(length * growth / side) for length in (height, width))
    return rows, columns


@contextlib.contextmanager
def _decoding(given: bytes | np.ndarray | PIL.Image.Image) -> Iterator[tuple[PIL.Image.Image, tuple[int, int]]]:
    try:
        picture, size = open_file(given) if isinstance(given, bytes) else (own := _as_picture(given), own.size)
        _check_aspect(*size)  # from the header alone
        yield picture, size
    except RequestError:
        raise
    except PIL.UnidentifiedImageError:
        raise RequestError("The file is not a PNG, JPEG, WebP or GIF image, or its header is corrupt.") from None
    except Exception as error:  # Pillow's decoders raise errors of many types.
        raise RequestError(f"The image is corrupt or cannot be decoded: {error}.") from None


def _as_picture(given: np.ndarray | PIL.Image.Image) -> PIL.Image.Image:
    if isinstance(given, np.ndarray):
        if given.dtype != np.uint8 or given.ndim < 2 or given.shape[2:] not in ((), (3,), (4,)):
            raise RequestError(f"An array must be uint8 [height, width, 3], not {given.dtype} {list(given.shape)}.")
        return PIL.Image.fromarray(given)
    if given.mode in ("F", "I"):
        raise RequestError(f"An image of 32-bit values (mode {given.mode}) has no known range. Convert it to RGB.")
    return given


def _check_aspect(width: int, height: int) -> None:
    if not 0 < max(width, height) <= MOST_ASPECT * min(width, height):
        raise RequestError(f"The aspect ratio of {width} x {height} is beyond the limit of {MOST_ASPECT} to 1.")


def _upright(picture: PIL.Image.Image) -> PIL.Image.Image:
    """Like a viewer, and unlike `exif_transpose`, this shows a picture whose other metadata is damaged."""
    picture.load()
    turn = None
    with contextlib.suppress(Exception):
        turn = _TRANSPOSES.get(picture.getexif().get(PIL.ExifTags.Base.Orientation, 1))
    return picture if turn is None else picture.transpose(turn)
