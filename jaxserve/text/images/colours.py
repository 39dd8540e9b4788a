"""Brings a picture of any mode and colour profile to 8-bit sRGB, as a viewer shows it."""

import io

import numpy as np
import PIL.Image
import PIL.ImageCms

_PROFILE_MODES = {"RGB ": "RGB", "GRAY": "L", "CMYK": "CMYK"}
_LEVELS = np.arange(0, 256, 15, dtype=np.uint8)
_SWATCHES = PIL.Image.fromarray(np.stack(np.meshgrid(_LEVELS, _LEVELS, _LEVELS), axis=-1).reshape(1, -1, 3))
_ROUNDING = 3  # levels by which the many profiles of sRGB itself differ


def as_srgb(picture: PIL.Image.Image) -> PIL.Image.Image:
    """What is transparent becomes white."""
    transform = _transform_of(picture)
    if picture.mode.startswith("I"):  # Pillow would clip 16-bit grey, and not scale it.
        grey = np.asarray(picture)
        shown = (grey >> 8).astype(np.uint8)
        shown[grey == picture.info.get("transparency", -1)] = 255
        picture = PIL.Image.fromarray(shown)
    if picture.has_transparency_data:
        # `alpha_composite` would hold the GIL throughout, and pause every stream.
        front = _in_mode(picture, "RGBA")
        picture = PIL.Image.new("RGB", picture.size, "white")
        picture.paste(front, mask=front)
    return transform.apply(_in_mode(picture, transform.input_mode)) if transform else _in_mode(picture, "RGB")


def _transform_of(picture: PIL.Image.Image) -> PIL.ImageCms.ImageCmsTransform | None:
    """None for sRGB, whose pixels stay exact, and for a profile that is damaged or is for other channels."""
    if not (embedded := picture.info.get("icc_profile")):
        return None
    mode = "CMYK" if picture.mode == "CMYK" else "RGB" if picture.mode == "P" else PIL.Image.getmodebase(picture.mode)
    try:
        profile = PIL.ImageCms.ImageCmsProfile(io.BytesIO(embedded))
        if _PROFILE_MODES.get(profile.profile.xcolor_space) != mode:
            return None
        transform = PIL.ImageCms.buildTransform(profile, PIL.ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ValueError, PIL.ImageCms.PyCMSError):
        return None
    swatches = _SWATCHES.convert(mode)
    change = np.asarray(transform.apply(swatches), int) - np.asarray(swatches.convert("RGB"))
    return transform if abs(change).max() > _ROUNDING else None


def _in_mode(picture: PIL.Image.Image, mode: str) -> PIL.Image.Image:
    return picture if picture.mode == mode else picture.convert(mode)
