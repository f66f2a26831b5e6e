"""A front or an archive as its user sees it."""

import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from neuroevo.core.errors import InputError
from neuroevo.core.files import with_folder, write_whole

STYLE: dict[Any, Any] = {"svg.fonttype": "none", "svg.hashsalt": "elites", "text.parse_math": False}


class Elites(list):
    """A list of nets, by rising first loss. `Evolution.front` and `Evolution.archive` are such lists.

    Attributes:
        losses: `[N, K]`: the losses that were told for each net. If those are noisy, these are lucky ones.
        measures: `[N, D]`: their behaviours. D is 0 in a search without measures.
    """

    def __init__(
        self, nets: Iterable[Any], losses: np.ndarray, measures: np.ndarray, shows_measures: bool
    ) -> None:
        super().__init__(nets)
        self.losses = losses
        self.measures = measures
        self._shown_measures = measures if shows_measures else measures[:, :0]

    def draw(self, path: str | Path | None = None, names: Sequence[str] | None = None) -> str:
        """Return a chart with a dot for each net as SVG text, and write it to `path` if one is given.

        Its axes are an archive's first two measures, or a front's first two losses, and a dot's colour is the
        next loss. `names` label all of an archive's measures, and then all the losses.
        """
        from matplotlib import style  # it is slow to import
        from matplotlib.figure import Figure

        if path is not None and Path(path).suffix.lower() != ".svg":
            raise InputError(f"A drawing is SVG, so the file name must end in .svg. Got {path}.")
        n_measures = self._shown_measures.shape[1]
        usual = [f"measure {i}" for i in range(n_measures)] + [
            f"loss {i}" for i in range(self.losses.shape[1])
        ]
        names = usual if names is None else list(map(str, names))
        if len(names) != len(usual):
            raise InputError(f"names needs {len(usual)} entries, for {', '.join(usual)}.")
        table = np.hstack([self._shown_measures, self.losses])
        across, up, *colour = [*range(min(n_measures, 2)), *range(n_measures, len(names))][:3]
        with style.context(["default", STYLE]):
            figure = Figure(figsize=(6, 4.5), layout="constrained")
            axes = figure.subplots()
            axes.set(xlabel=names[across], ylabel=names[up])
            dots = axes.scatter(table[:, across], table[:, up], 20, table[:, colour[0]] if colour else None)
            if colour:
                figure.colorbar(dots, label=names[colour[0]])
            figure.savefig(text := io.StringIO(), format="svg", metadata={"Date": None, "Creator": None})
        if path is not None:
            write_whole(with_folder(path), text.getvalue().encode())
        return text.getvalue()

    def _repr_svg_(self) -> str:
        return self.draw()
