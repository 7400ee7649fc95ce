"""Converts an image to what a viewer shows: upright, in sRGB, and on white where it is transparent."""

import io
from typing import IO

import numpy as np
import pillow_heif
from PIL import Image, ImageCms, ImageOps, ImageSequence

pillow_heif.register_heif_opener()


def as_shown(image: Image.Image) -> tuple[Image.Image, bool]:
    """Return the image in RGB as a viewer shows it, and whether its colour profile was too damaged to use."""
    profile, image = image.info.get("icc_profile"), ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255
        values = np.asarray(image, dtype=np.float32)
        white = 65535 if image.mode.startswith("I;16") else next((n for n in (1, 255) if values.max() <= n), 65535)
        image = Image.fromarray((values * 255 / max(white, values.max())).clip(0).round().astype(np.uint8))
    if image.has_transparency_data:
        image = on_white(image.convert("RGBA"))
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile)) if profile and image.mode in ("RGB", "CMYK") else None
        if source and "sRGB" not in ImageCms.getProfileDescription(source):
            image = ImageCms.profileToProfile(image, source, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
    except (OSError, ImageCms.PyCMSError):
        return image.convert("RGB"), True
    return image.convert("RGB"), False


def on_white(image: Image.Image) -> Image.Image:
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def as_animated_png(image: Image.Image) -> IO[bytes]:
    """Convert an animated WebP, which FFmpeg 8 cannot decode, to a PNG with the same pixels and timing."""
    file, frames = io.BytesIO(), ImageSequence.all_frames(image)
    durations = [frame.info.get("duration") or 100 for frame in frames]  # a browser's, for frames that give none
    frames[0].save(file, "PNG", save_all=True, append_images=frames[1:], duration=durations, compress_level=0)
    return file
