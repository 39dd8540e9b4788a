"""Opens an image file without decoding it, within bounds on what decoding it may take."""

import io
import zlib
from collections.abc import Iterator

import PIL.Image
import PIL.JpegImagePlugin
import PIL.PngImagePlugin

from jaxserve.errors import RequestError
from jaxserve.text.images.incomplete import check_png_rows, strict_jpeg

MOST_PIXELS = 1 << 26  # 8192 x 8192, as decoded
_MOST_JPEG_SAMPLES = 1 << 29  # A progressive file takes two bytes for each, at whatever scale it is decoded.
_PNG_START, _JPEG_START = b"\x89PNG\r\n\x1a\n", b"\xff\xd8\xff"
_PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")
_PNG_TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt")
# The chunks, and the keywords of text chunks, that give a PNG's orientation and colours.
_PNG_METADATA = (b"eXIf", b"iCCP", b"exif", b"Raw profile type exif", b"XML:com.adobe.xmp")


def open_file(file: bytes) -> tuple[PIL.Image.Image, tuple[int, int]]:
    """The picture, which for a very large JPEG is at a reduced scale, and its full width and height."""
    if file.startswith(_JPEG_START):
        return _open_jpeg(file)
    if file.startswith(_PNG_START):
        file = b"".join([_PNG_START, *_needed_chunks(file)])
    try:  # Pillow's other decoders are seldom needed, and less well tried.
        picture = PIL.Image.open(io.BytesIO(file), formats=("PNG", "WEBP", "GIF"))
    except (PIL.Image.DecompressionBombError, PIL.Image.DecompressionBombWarning):
        raise _too_large(f"{MOST_PIXELS} pixels") from None
    if picture.width * picture.height > MOST_PIXELS:
        raise _too_large(f"{MOST_PIXELS} pixels")
    return _with_8_bit_key(picture, file), picture.size


def check_whole(file: bytes) -> None:
    """For a file that has been opened. Any but a PNG fails as it is decoded, if it lacks pixels."""
    if file.startswith(_PNG_START):
        check_png_rows(list(_needed_chunks(file)))


def _open_jpeg(file: bytes) -> tuple[PIL.Image.Image, tuple[int, int]]:
    # `open` would refuse a phone's 200 megapixels.
    picture = PIL.JpegImagePlugin.JpegImageFile(io.BytesIO(strict_jpeg(file)))
    width, height = picture.size
    densities = [across * down for _, across, down, _ in picture.layer]
    if width * height * sum(densities) > _MOST_JPEG_SAMPLES * max(densities):
        raise _too_large(f"{_MOST_JPEG_SAMPLES} samples in all channels")
    if width * height > MOST_PIXELS:
        scale = 2 if width * height <= 4 * MOST_PIXELS else 4
        picture.draft(None, (width // scale, height // scale))
    return picture, (width, height)


def _needed_chunks(png: bytes) -> Iterator[bytes]:
    """A viewer shows a PNG whatever its metadata. Pillow refuses one where that is large or damaged."""
    at, wanted = len(_PNG_START), set(_PNG_METADATA)
    while at < len(png):
        chunk = png[at : at + int.from_bytes(png[at : at + 4]) + 12]
        at += len(chunk)
        kind, data = chunk[4:8], chunk[8:-4]
        keyword = data[:80].partition(b"\0")[0] if kind in _PNG_TEXT_CHUNKS else kind
        if kind in _PNG_PIXEL_CHUNKS:
            yield chunk
        elif keyword in wanted:
            wanted.remove(keyword)
            if zlib.crc32(kind + data) == int.from_bytes(chunk[-4:]) and _can_be_read(kind, data):
                yield chunk


def _can_be_read(kind: bytes, data: bytes) -> bool:
    try:
        PIL.PngImagePlugin.PngStream(io.BytesIO(data)).call(kind, 0, len(data))
    except (ValueError, SyntaxError, IndexError):
        return False
    return True


def _with_8_bit_key(picture: PIL.Image.Image, file: bytes) -> PIL.Image.Image:
    """Pillow scales a PNG's pixels to 8 bits, but not the colour that stands for transparent."""
    if picture.format == "PNG" and (key := picture.info.get("transparency")) is not None:
        depth = file[24]
        if picture.mode == "RGB" and depth == 16:
            picture.info["transparency"] = tuple(channel >> 8 for channel in key)
        elif picture.mode == "L" and key < 1 << depth:
            picture.info["transparency"] = key * 255 // ((1 << depth) - 1)
    return picture


def _too_large(limit: str) -> RequestError:
    return RequestError(f"The image is too large: it has over {limit}. Scale it down.")
