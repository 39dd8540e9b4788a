"""Files as people save them, and files that are no good."""

import io
import struct
import zlib

import numpy as np
import PIL.Image
import PIL.ImageCms
import PIL.ImageOps
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from jaxserve import RequestError
from jaxserve.engine.request import MOST_ASPECT, ImageFormat
from jaxserve.text.images.files import MOST_PIXELS, open_file
from jaxserve.text.images.pixels import count_tokens, grid_for, prepare
from tests.support.images import saved

UNSCALED = ImageFormat(token=0, side=16, most_pixels=1 << 20, fewest_pixels=1)
QWEN, GEMMA = ImageFormat(0, 32, 16384 * 32**2, 64 * 32**2), ImageFormat(0, 48, 280 * 48**2)
COLOURS = [[(200, 30, 30), (30, 200, 30), (30, 30, 200)], [(0, 0, 0), (128, 128, 128), (250, 220, 10)]]
PIXELS = np.uint8(COLOURS).repeat(16, axis=0).repeat(16, axis=1)
RGB = PIL.Image.fromarray(PIXELS)
GREY = np.asarray(RGB.convert("L"))


def assert_shows(file, expected, tolerance=0):
    """Compares the middle of each square, where a lossy format is at its best."""
    image = prepare(file, UNSCALED)
    shown = np.frombuffer(image.pixels, np.uint8).reshape(image.rows * 16, image.columns * 16, 3)
    expected = np.broadcast_to(np.atleast_3d(expected), (*np.shape(expected)[:2], 3))
    np.testing.assert_allclose(shown[8::16, 8::16].astype(int), expected[8::16, 8::16], atol=tolerance, rtol=0)


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def jpeg_header(width, height):
    file = saved(RGB, "JPEG")
    at = file.index(b"\xff\xc0") + 5
    return file[:at] + struct.pack(">HH", height, width) + file[at + 4 :]


def png(width, height, depth=8, colour_type=2, rows=b"", key=b"", interlaced=False):
    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, interlaced)
    start = b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + (chunk(b"tRNS", key) if key else b"")
    return start + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


@pytest.mark.parametrize(
    ("format", "mode", "how", "tolerance"),
    [
        ("PNG", "RGB", {}, 0),
        ("PNG", "RGBA", {}, 0),
        ("PNG", "P", {}, 0),
        ("GIF", "P", {}, 0),
        ("GIF", "P", {"save_all": True, "append_images": [RGB.rotate(180)]}, 0),
        ("WEBP", "RGB", {"lossless": True}, 0),
        ("WEBP", "RGB", {"lossless": True, "save_all": True, "append_images": [RGB.rotate(180)]}, 0),
        ("WEBP", "RGB", {}, 8),
        ("JPEG", "RGB", {}, 4),
        ("JPEG", "RGB", {"progressive": True}, 4),
        ("JPEG", "CMYK", {}, 4),
        ("MPO", "RGB", {"save_all": True, "append_images": [RGB.rotate(180)]}, 4),  # a camera's JPEG
    ],
)
def test_colour_files(format, mode, how, tolerance):
    assert_shows(saved(RGB.quantize() if mode == "P" else RGB.convert(mode), format, **how), PIXELS, tolerance)


def test_grey_files():
    for format, mode, tolerance in [("PNG", "L", 0), ("PNG", "LA", 0), ("GIF", "L", 0), ("JPEG", "L", 2)]:
        assert_shows(saved(RGB.convert(mode), format), GREY, tolerance)
    assert_shows(saved(GREY > 100), (GREY > 100) * 255)


def test_16_bits_are_scaled_and_not_clipped():
    assert_shows(saved(GREY.astype(np.uint16) * 257), GREY)
    rows = b"".join(b"\0" + row.tobytes() for row in (PIXELS.astype(np.uint16) * 257).astype(">u2"))
    assert_shows(png(48, 32, depth=16, rows=rows), PIXELS)


def test_what_is_transparent_becomes_white():
    is_black = GREY == 0
    expected, with_alpha = np.where(is_black[..., None], 255, PIXELS), np.dstack([PIXELS, np.uint8(~is_black * 255)])
    palette = RGB.quantize()
    for file in (
        saved(with_alpha),
        saved(with_alpha, "WEBP", lossless=True),
        saved(RGB, transparency=(0, 0, 0)),
        *(saved(palette, format, transparency=palette.getpixel((0, 31))) for format in ("PNG", "GIF")),
    ):
        assert_shows(file, expected)
    for grey in (GREY, GREY.astype(np.uint16) * 257):
        assert_shows(saved(grey, transparency=0), np.where(is_black, 255, GREY))
    assert_shows(saved(np.full((16, 16, 4), (0, 0, 0, 51), np.uint8)), np.full((16, 16), 204))


@pytest.mark.parametrize(
    ("depth", "colour_type", "pixels", "key"), [(16, 2, "120034005600", "120034005600"), (4, 0, "33", "0003")]
)
def test_a_transparent_colour_is_found_at_any_depth(depth, colour_type, pixels, key):
    square = bytes.fromhex(pixels) * (16 if depth == 16 else 8)
    file = png(32, 16, depth, colour_type, (b"\0" + square + bytes(len(square))) * 16, bytes.fromhex(key))
    assert_shows(file, np.uint8([[255] * 16 + [0] * 16] * 16))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_exif_turns_a_photo_upright(format):
    for orientation in range(1, 9):
        reference = RGB.copy()
        exif = reference.getexif()
        exif[0x0112] = orientation
        file = saved(RGB, format, exif=exif, lossless=True)
        assert_shows(file, np.asarray(PIL.ImageOps.exif_transpose(reference)), 4)
    assert_shows(saved(RGB, format, exif=b"Exif\0\0damaged", lossless=True), PIXELS, 4)


LONG = zlib.compress(b"<rdf:li>edited</rdf:li>" * 50_000)
METADATA = {
    "1.1 MB of XMP": chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + LONG),
    "a long comment": chunk(b"zTXt", b"Comment\0\0" + LONG),
    "a large colour profile": chunk(b"iCCP", b"Printer\0\0" + LONG),
    "an empty colour profile": chunk(b"iCCP", b"Printer\0"),
    "a wrong checksum": chunk(b"tEXt", b"Software\0editor")[:-1] + b"?",
    "a short chunk": chunk(b"pHYs", b"\0"),
}


@pytest.mark.parametrize("name", METADATA)
@pytest.mark.parametrize("at", [33, -12], ids=["before the pixels", "after them"])
def test_a_pngs_metadata_cannot_make_it_corrupt(name, at):  # fault A5
    file = saved(RGB)
    assert_shows(file[:at] + METADATA[name] + file[at:], PIXELS)


def test_a_pngs_xmp_turns_it_upright():
    file, xmp = saved(RGB), chunk(b"iTXt", b'XML:com.adobe.xmp\0\0\0\0\0<x tiff:Orientation="3"/>')
    assert_shows(file[:33] + xmp + file[33:], PIXELS[::-1, ::-1])


def test_a_phones_largest_jpegs_are_read_at_a_reduced_scale():  # fault A5
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    file = saved(RGB.convert("L").resize((12000, 9000), PIL.Image.Resampling.NEAREST), "JPEG", exif=exif)
    assert open_file(file)[0].size == (6000, 4500)
    image = prepare(file, GEMMA)
    assert (image.rows, image.columns) == grid_for(12000, 9000, GEMMA)
    assert image.tokens == count_tokens(file, GEMMA)
    shown = PIL.Image.frombytes("RGB", (image.columns * 48, image.rows * 48), image.pixels)
    middles = np.asarray(shown.convert("L").resize((2, 3), PIL.Image.Resampling.NEAREST), int)
    np.testing.assert_allclose(middles, np.rot90(GREY[8::16, 8::16], -1), atol=2)
    picture, size = open_file(jpeg_header(16320, 12240))
    assert (picture.width * picture.height <= MOST_PIXELS, size) == (True, (16320, 12240))


NOISE = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
BAD = {
    "empty": (b"", "not a PNG, JPEG, WebP or GIF"),
    "a web page": (b"<html></html>", "not a PNG, JPEG, WebP or GIF"),
    "TIFF": (saved(RGB, "TIFF"), "not a PNG, JPEG, WebP or GIF"),
    **{f"half a {format}": (saved(NOISE, format)[:1500], "corrupt") for format in ("PNG", "JPEG", "WEBP", "GIF")},
    # These four have no pixels, so they would be called corrupt if they were decoded.
    "a bomb": (png(9000, 9000), "too large"),
    "a larger bomb": (png(60000, 60000), "too large"),
    "a JPEG bomb": (jpeg_header(20000, 20000), "too large"),
    "a sliver": (png(1, 201), "aspect ratio of 1 x 201"),
    "an array of floats": (np.zeros((4, 4, 3)), "must be uint8"),
    "32 bits": (RGB.convert("I"), "no known range"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_image_is_refused_with_its_cause(name):
    with pytest.raises(RequestError, match=BAD[name][1]):
        prepare(BAD[name][0], UNSCALED)


JPEGS = {
    "baseline": {},
    "optimised": {"optimize": True, "subsampling": 0, "quality": 100},
    "progressive": {"progressive": True},
    "restart markers": {"restart_marker_blocks": 2},
    "a thumbnail": {"comment": saved(RGB, "JPEG")},
}


@pytest.mark.parametrize("name", JPEGS)
@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_a_jpeg_that_was_cut_and_then_closed_is_not_filled_in(name, mode):
    for picture in (RGB, PIL.Image.new("RGB", (16, 16)), PIL.Image.fromarray(NOISE)):
        file = saved(picture.convert(mode), "JPEG", **JPEGS[name])
        expected = PIL.Image.open(io.BytesIO(file)).convert("RGB").tobytes()
        for whole in (file, file + b"a motion photo's video \xff\xda", file[:-2] + b"\xff\xff\xff\xd9"):
            assert prepare(whole, UNSCALED).pixels == expected
    # A progressive file's last scan adds only the last bit of fine detail.
    for end in range(200, file.rindex(b"\xff\xda") if name == "progressive" else len(file) - 40, 97):
        with pytest.raises(RequestError, match="corrupt"):
            prepare(file[:end] + b"\xff\xd9", UNSCALED)


@pytest.mark.parametrize(
    ("depth", "colour_type", "interlaced", "size"),
    [(8, 2, False, 5 * 40), (1, 0, False, 5 * 3), (16, 6, False, 5 * 105), (8, 0, True, 3 + 3 + 5 + 8 + 8 + 21 + 28)],
)
def test_a_png_needs_every_byte_of_its_rows(depth, colour_type, interlaced, size):
    whole, short = (png(13, 5, depth, colour_type, bytes(n), interlaced=interlaced) for n in (size, size - 1))
    assert prepare(whole, UNSCALED).tokens == 1
    with pytest.raises(RequestError, match="lacks some of its pixels"):
        prepare(short, UNSCALED)


def test_a_gif_with_fewer_rows_than_it_declares_is_not_filled_in():
    file = saved(RGB.quantize(), "GIF", interlace=False)
    with pytest.raises(RequestError, match="corrupt"):
        prepare(file.replace(struct.pack("<HH", 48, 32), struct.pack("<HH", 48, 64)), UNSCALED)


SRGB = PIL.ImageCms.ImageCmsProfile(PIL.ImageCms.createProfile("sRGB")).tobytes()
RED_FOR_BLUE = SRGB.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")


@pytest.mark.parametrize(
    ("format", "mode"), [("PNG", "RGB"), ("PNG", "RGBA"), ("PNG", "P"), ("JPEG", "RGB"), ("WEBP", "RGB")]
)
def test_a_colour_profile_is_applied_and_that_of_srgb_changes_nothing(format, mode):
    def file(profile):
        return saved(RGB.quantize() if mode == "P" else RGB.convert(mode), format, icc_profile=profile, lossless=True)

    for given_as in (file(RED_FOR_BLUE), PIL.Image.open(io.BytesIO(file(RED_FOR_BLUE)))):
        assert_shows(given_as, PIXELS[..., ::-1], 4)
    for idle in (SRGB, b"damaged", SRGB[:200], RED_FOR_BLUE.replace(b"RGB XYZ ", b"CMYKXYZ ")):
        assert prepare(file(idle), UNSCALED) == prepare(file(None), UNSCALED)


def test_a_grey_profile_is_applied():
    grey = SRGB.replace(b"RGB XYZ ", b"GRAYXYZ ").replace(b"rTRC", b"kTRC")
    at = grey.index(b"para")
    linear = grey[:at] + b"curv" + bytes(8) + grey[at + 12 :]
    for picture in (GREY, GREY.astype(np.uint16) * 257, RGB.convert("LA")):
        shown = np.where(GREY, 255 * (1.055 * (GREY / 255) ** (1 / 2.4) - 0.055), 0)
        assert_shows(saved(picture, icc_profile=linear), shown, 1)


def test_the_key_follows_the_pixels_their_shape_and_the_salt_but_not_the_file():
    def key(given, salt=None):
        return prepare(given, UNSCALED, salt).key

    changed, blank = PIXELS.copy(), np.zeros((16, 32), np.uint8)
    changed[-1, -1, -1] ^= 1
    assert key(saved(RGB)) == key(saved(RGB, "WEBP", lossless=True)) == key(PIXELS)
    assert len({key(PIXELS), key(changed), key(PIXELS, "salt"), key(blank), key(blank.T)}) == 5


@given(
    st.integers(1, 8192),
    st.floats(1 / MOST_ASPECT, MOST_ASPECT),
    st.sampled_from([QWEN, GEMMA, ImageFormat(0, 32, 1 << 16, 1 << 16), ImageFormat(0, 32, 1000, 1 << 16)]),
)
@example(16, 200, ImageFormat(0, 32, 1 << 16, 1 << 20))
def test_no_image_has_more_tokens_than_the_engine_has_room_for(height, aspect, format):
    rows, columns = grid_for(height, max(int(height * aspect), -(-height // MOST_ASPECT)), format)
    assert min(rows, columns) >= 1
    assert rows * columns <= format.most_tokens
