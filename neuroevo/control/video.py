"""Writing the frames of an episode to a file."""

from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image, PngImagePlugin

from neuroevo.core.errors import InputError

# Takes the path, the frames, the seconds for which each is shown, and a comment to store in the file.
Writer = Callable[[Path, list[Image.Image], float, str], None]

STILLS = 6


def writer_for(suffix: str) -> Writer:
    """Return the writer for ".gif", ".png" or ".mp4"."""
    if suffix == ".mp4" and not find_spec("imageio_ffmpeg"):
        raise InputError("A video needs a package: pip install imageio-ffmpeg. Or write a .gif.")
    return {".gif": _animation, ".png": _stills, ".mp4": _video}[suffix]


def _animation(path: Path, frames: list[Image.Image], seconds: float, comment: str) -> None:
    first, *others = (frame.quantize(method=Image.Quantize.FASTOCTREE) for frame in frames)
    duration = round(seconds * 1000, -1)
    first.save(path, "GIF", save_all=True, append_images=others, duration=duration, loop=0, comment=comment)


def _stills(path: Path, frames: list[Image.Image], seconds: float, comment: str) -> None:
    chosen = np.unique(np.linspace(0, len(frames) - 1, STILLS).round().astype(int))
    text = PngImagePlugin.PngInfo()
    text.add_text("Comment", comment)
    Image.fromarray(np.hstack([np.asarray(frames[index]) for index in chosen])).save(
        path, "PNG", pnginfo=text
    )


def _video(path: Path, frames: list[Image.Image], seconds: float, comment: str) -> None:
    import imageio_ffmpeg

    options = ["-f", "mp4", "-metadata", f"comment={comment}", "-movflags", "+faststart"]
    video = imageio_ffmpeg.write_frames(
        str(path), frames[0].size, fps=1 / seconds, macro_block_size=2, output_params=options
    )
    video.send(None)
    for frame in frames:
        video.send(frame.tobytes())
    video.close()
