"""Reading image files as tensors. Training and prediction share this code, so they see the same pixels."""

import io
import math
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from neuroevo.core.batches import Array, as_tensors
from neuroevo.core.errors import InputError
from neuroevo.core.failures import raise_if_transient

SUFFIXES = frozenset(
    f".{name}" for name in ("avif", "bmp", "gif", "jfif", "jpeg", "jpg", "png", "tif", "tiff", "webp")
) | {".pbm", ".pgm", ".pnm", ".ppm"}
# Bytes may come from strangers, and Pillow hands some other formats to outside programs.
SENT_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
MAX_AUTOMATIC_SIDE = 224  # unless the user sets a size, larger images are shrunk to this side
MAX_PIXELS = 80_000_000  # the most pixels in a file, as reading it takes up to 16 bytes for each
MAX_SIDE = 65_535  # as in JPEG; every line of pixels takes memory, however short it is
MAX_ROW_VALUES = 1_000_000  # the most values in one input of a built-in fallback
_TOO_LARGE = f"it has more than the limit of {MAX_PIXELS:,} pixels, or of {MAX_SIDE:,} on a side"
_QUARTER_TURNS = (5, 6, 7, 8)  # the EXIF orientations that swap height and width

Shape = tuple[int, int, int]  # channels, height, width


def is_hidden(name: str) -> bool:
    """Return whether a file or folder of this name is hidden, or is an archiver's leftover."""
    return name.startswith(".") or name == "__MACOSX"


def visible_files(folder: str | Path) -> list[Path]:
    """Return every visible file below a folder, sorted. Links are followed, unless they form a loop."""
    folder = Path(folder).expanduser()
    if not folder.is_dir():
        raise InputError(f"There is no folder {folder}.")
    found: list[Path] = []
    for parent_name, folders, names in os.walk(folder, onerror=_raise, followlinks=True):
        here = Path(parent_name)
        above = {here.resolve(), *(parent.resolve() for parent in here.parents)}
        folders[:] = [sub for sub in folders if not is_hidden(sub) and (here / sub).resolve() not in above]
        found += [here / name for name in names if not is_hidden(name)]
    return sorted(found, key=lambda path: path.parts)


def _raise(error: OSError) -> None:
    raise error


def read_image(path: str | Path | Image.Image, shape: Sequence[int]) -> Array:
    """Return the image as a viewer shows it, stretched to float32 `[channels, height, width]` in 0..1."""
    with opened(path) as image:
        return to_tensor(image, shape)


def read_shape(path: str | Path) -> Shape:
    """Return the channels, height and width of an image file, from its header."""
    with opened(path) as image:
        return shape_of(image)


@contextmanager
def opened(path: str | Path | bytes | Image.Image) -> Iterator[Image.Image]:
    """Open an image file or its content, or pass a PIL image on. Any failure becomes an InputError."""
    if isinstance(path, Image.Image):
        yield path
        return
    if not isinstance(path, str | os.PathLike | bytes):
        raise InputError(
            f"An image is a path, the bytes of a file or a PIL image, not a {type(path).__name__}."
        )
    try:
        # Given a path, Pillow maps a raw TIFF into memory, and scrambles one that is rotated.
        with (
            warnings.catch_warnings(action="error", category=Image.DecompressionBombWarning),
            io.BytesIO(path) if isinstance(path, bytes) else Path(path).expanduser().open("rb") as file,
            Image.open(file, formats=SENT_FORMATS if isinstance(path, bytes) else None) as image,
        ):
            yield image
        return
    except (Image.DecompressionBombWarning, Image.DecompressionBombError):  # Pillow's limit is above ours
        cause = _TOO_LARGE
    except UnidentifiedImageError:
        cause = "it is empty, or not an image"
    except Exception as error:  # Pillow's decoders raise many kinds
        raise_if_transient(error)
        cause = str(error).rstrip(".")
    name = f"of {len(path):,} bytes" if isinstance(path, bytes) else path
    raise InputError(f"Cannot read the image {name}: {cause}. Replace or remove it.")


def _check_pixels(image: Image.Image) -> None:
    """Refuse an image that is too large. This reads only its header."""
    if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
        raise InputError(_TOO_LARGE)


def check_values(shape: Sequence[int], limit: int = MAX_ROW_VALUES) -> None:
    """Refuse inputs of a `shape` that has more than `limit` values."""
    if (values := math.prod(shape)) > limit:
        raise InputError(
            f"An input of shape {list(shape)} has {values:,} values, and the limit is {limit:,}. "
            "Make the inputs smaller; for images, set task.size."
        )


def shape_of(image: Image.Image) -> Shape:
    """Return the channels, height and width of an image, as a viewer shows it."""
    _check_pixels(image)
    width, height = image.size
    # Pillow gives a TIFF's size as already rotated.
    if image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS:
        width, height = height, width
    grey = image.mode != "P" and Image.getmodebase(image.mode) == "L"
    return 1 if grey else 3, height, width


def _upright(image: Image.Image, channels: int) -> tuple[Image.Image, float]:
    """Rotate the image as its EXIF data says, and fill transparency with white.

    Return that image, and the pixel value of white in it.
    """
    _check_pixels(image)
    image = ImageOps.exif_transpose(image)
    if image.mode[0] in "IF":
        # Pillow's own conversion would clip these at 255.
        white = 1.0 if image.mode == "F" else 65535.0
        values = np.asarray(image, dtype=np.float32)
        if not (values.min() >= 0 and values.max() <= white):
            raise InputError(f"its pixels run from {values.min():g} to {values.max():g}, not 0 to {white:g}")
        return Image.fromarray(values), white
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("L" if channels == 1 else "RGB"), 255.0


def converted(image: Image.Image, channels: int) -> Image.Image:
    """Return the upright image as the transformers pipeline gives it to a model, which drops transparency."""
    _check_pixels(image)
    return ImageOps.exif_transpose(image).convert("L" if channels == 1 else "RGB")


def to_tensor(image: Image.Image, shape: Sequence[int]) -> Array:
    """Return `pixels_of` the image as a tensor."""
    return as_tensors(pixels_of(image, shape))


def pixels_of(image: Image.Image, shape: Sequence[int]) -> np.ndarray:
    """Return the image as a viewer shows it, stretched to a float32 array of `shape` in 0..1."""
    channels, height, width = shape
    image, white = _upright(image, channels)
    pixels = np.array(image.resize((width, height), Image.Resampling.BILINEAR), dtype=np.float32)
    planes = pixels.reshape(height, width, -1).transpose(2, 0, 1)
    return np.broadcast_to((planes / white).clip(0, 1), shape).copy()


def common_shape(
    shapes: Sequence[Shape], size: int | Sequence[int] | None = None, channels: int | None = None
) -> tuple[Shape, list[str]]:
    """Return the shape in which to read images of these `shapes`, and a note if it changes any.

    `size` and `channels` are the user's choices. By default, images get the median size, and colour if any
    has it.
    """
    if channels not in (None, 1, 3):
        raise InputError(f"task.channels must be 1 (grey) or 3 (colour), not {channels!r}.")
    if size is None:
        median = np.median([shape[1:] for shape in shapes], axis=0)
        size = [max(1, round(side * min(1, MAX_AUTOMATIC_SIDE / median.max()))) for side in median]
    sides = list(size) if isinstance(size, Sequence) else [size, size]
    if len(sides) != 2 or not all(type(side) is int and side > 0 for side in sides):
        raise InputError(f"task.size must be a number of pixels, or [height,width], not {size!r}.")
    shape = channels or max(shape[0] for shape in shapes), sides[0], sides[1]
    check_values(shape)
    if set(shapes) == {shape}:
        return shape, []
    return shape, [
        f"Images are read in {'grey' if shape[0] == 1 else 'colour'}, {shape[1]} pixels high and "
        f"{shape[2]} wide. To change that, set task.size or task.channels."
    ]
