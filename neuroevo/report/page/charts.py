"""Drawing for the page: matplotlib charts as inline SVG, and arrays as embedded PNG images."""

import base64
import io
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from markupsafe import Markup
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator
from PIL import Image

from neuroevo.report.formats import number

INK = "#1c2430"
MUTED = "#5b6675"
# Based on the palette of Okabe and Ito, so that colour-blind readers can tell them apart.
COLOURS = ("#1769aa", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#7a68a6", "#8a939f")
LEFT, RIGHT, TOP, BOTTOM = 74, 14, 8, 42  # margins in pixels; fitting them would draw each chart twice
STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 12,
    "text.color": INK,
    "axes.labelcolor": MUTED,
    "axes.edgecolor": "#b9c1cb",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e3e7ec",
    "xtick.labelcolor": MUTED,
    "ytick.labelcolor": MUTED,
    "xtick.bottom": False,
    "ytick.left": False,
    "lines.linewidth": 2,
}
THUMBNAIL = 96  # pixels along the longer side
# The colours of a heat map, in RGB.
UNREAD, FAINT, STRONG = np.array([[236, 238, 241], [178, 214, 240], [8, 48, 107]])


def colour(index: int) -> str:
    """Return the colour for the series with this index. The colours repeat."""
    return COLOURS[index % len(COLOURS)]


def chart(title: str, draw: Callable[[Axes], object], width: int = 500, height: int = 300) -> Markup:
    """Return an SVG element with the chart that `draw` puts on the axes. The sizes are in pixels.

    Screen readers read the `title`. It also keeps the ids in this chart apart from those in the others.
    """
    with style.context(["default", {**STYLE, "svg.hashsalt": title}]):  # whatever the user's own style is
        figure = Figure(figsize=(width / 72, height / 72), frameon=False)
        inner = 1 - (LEFT + RIGHT) / width, 1 - (TOP + BOTTOM) / height
        axes = figure.add_axes((LEFT / width, BOTTOM / height, *inner), facecolor="none")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
            axis.set_major_formatter(FuncFormatter(lambda value, _: _tick(value)))
        draw(axes)
        FigureCanvasSVG(figure).print_svg(text := io.StringIO())
    body = text.getvalue().partition("</metadata>")[2]
    # Its style sheet would apply to the whole page, and its groups have the same ids in every chart.
    body = re.sub(r'<style.*?</style>|(?<=<g) id="[^"]*"|font-family: [^;"]*;?', "", body)
    opening = Markup('<svg class="chart" role="img" aria-label="{}" viewBox="0 0 {} {}">')
    return opening.format(title, width, height) + Markup(body)


def thinned(rows: Any, limit: int) -> Any:
    """Return at most `limit` evenly spaced rows, starting with the first."""
    return rows[:: math.ceil(len(rows) / limit)]


def _tick(value: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= max(size, 1e4):
            return number(value / size, 5) + suffix
    return number(value, 5) if abs(value) > 1e-12 else "0"


def thumbnail(image: np.ndarray) -> str:
    """Return the data URL of a small PNG, from a `[channels, height, width]` image in 0..1.

    Three channels are taken as RGB. Any other number of channels is averaged to grey.
    """
    pixels = image.transpose(1, 2, 0) if len(image) == 3 else image.mean(0)
    picture = Image.fromarray((255 * pixels.clip(0, 1)).round().astype(np.uint8))
    picture.thumbnail((THUMBNAIL, THUMBNAIL))
    return _data_url(picture)


def heat_map(values: np.ndarray, read: np.ndarray) -> str:
    """Return the data URL of a PNG that is darker where the `[height, width]` values are larger.

    Cells are grey where `read` is false, and transparent where the value is NaN.
    """
    level = np.nan_to_num(values / (np.nanmax(values) or 1))[..., None]
    colours = np.where(read[..., None], FAINT + level * (STRONG - FAINT), UNREAD)
    return _data_url(Image.fromarray(np.dstack([colours, 255 * np.isfinite(values)]).astype(np.uint8)))


def _data_url(picture: Image.Image) -> str:
    picture.save(content := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(content.getvalue()).decode()}"
