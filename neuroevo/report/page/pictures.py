"""Arrays as PNG images inside the page."""

import base64
import io

import numpy as np
from PIL import Image

THUMBNAIL = 96
UNREAD, FAINT, STRONG = np.array([[236, 238, 241], [178, 214, 240], [8, 48, 107]])


def thumbnail(image: np.ndarray) -> str:
    """`[channels, height, width]` in 0..1. Three channels are colours, and any other number is averaged."""
    pixels = image.transpose(1, 2, 0) if len(image) == 3 else image.mean(0)
    picture = Image.fromarray((255 * pixels.clip(0, 1)).round().astype(np.uint8))
    picture.thumbnail((THUMBNAIL, THUMBNAIL))
    return _address(picture)


def heat_map(values: np.ndarray, read: np.ndarray) -> str:
    """`[height, width]`: grey where not `read`, else darker for a larger value, and clear for NaN."""
    level = np.nan_to_num(values / (np.nanmax(values) or 1))[..., None]
    colours = np.where(read[..., None], FAINT + level * (STRONG - FAINT), UNREAD)
    return _address(Image.fromarray(np.dstack([colours, 255 * np.isfinite(values)]).astype(np.uint8)))


def _address(picture: Image.Image) -> str:
    picture.save(content := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(content.getvalue()).decode()}"
