"""The best net of each kind of behaviour, as in MAP-Elites (Mouret and Clune, 2015).

The grid needs no ranges. It is unbounded, and its first cells are a share of the spread that the first nets
show. Whenever too many cells are filled, those of one measure double in width. pyribs' archives are not used,
because they hold vectors of one length, and these nets differ in topology.
"""

import numpy as np

from neuroevo.evolve.elites.base import Keeper
from neuroevo.evolve.encoding import Encoding

CAPACITY = 1024  # with 10 measures, each can still have two cells
FIRST_CELLS = 16  # the first spread of a measure covers between this many cells and twice as many
# A parent's chance falls with this power of its visits, because rarely reached cells lie at the frontier.
RARITY = 1.5
COARSER_POWERS = (1, 3)  # visits are counted in regions that are 2 to 8 cells wide
AGEING = 0.1  # without it, a cell that is hard to reach and leads nowhere would stay a favourite


class Archive(Keeper):
    """Keeps the net with the lowest first loss in each cell of a grid over the measures.

    Attributes:
        widths: The `[D]` widths of the cells, which are powers of two, or 0 until a measure has varied.
        visits: `[N]`: how many nets have fallen into each elite's cell, plus `AGEING` a generation.
    """

    designer_period = 8
    saved = (*Keeper.saved, "widths", "visits")

    def __init__(self, encoding: Encoding, n_losses: int, n_measures: int) -> None:
        super().__init__(encoding, n_losses, n_measures)
        self.widths = np.zeros(n_measures)
        self.visits = np.zeros(0)

    def _survivors(self, losses: np.ndarray, measures: np.ndarray) -> np.ndarray:
        for column in np.flatnonzero(self.widths == 0):
            # Without its extremes, the spread is safe from a stray huge value.
            low, high = np.quantile(np.unique(measures[:, column]), [0.1, 0.9])
            if high > low:
                self.widths[column] = 2 ** np.floor(np.log2((high - low) / FIRST_CELLS))
        kept = np.argsort(losses[:, 0], kind="stable")
        visits = np.append(self.visits + AGEING, np.ones(len(losses) - len(self.visits)))
        while True:
            cells = np.floor(measures[kept] / np.where(self.widths, self.widths, 1))
            by_cell = np.lexsort(cells.T)  # it is stable, so the best net of each cell comes first
            leads = np.append(True, np.diff(cells[by_cell], axis=0).any(1))
            visits[kept[by_cell[leads]]] = np.add.reduceat(visits[kept[by_cell]], np.flatnonzero(leads))
            kept = kept[np.sort(by_cell[leads])]
            if len(kept) <= CAPACITY:
                self.visits = visits[kept]
                return kept
            finest = np.argmax([len(np.unique(column)) for column in cells.T])
            self.widths[finest] *= 2

    def _appeal(self, rng: np.random.Generator) -> np.ndarray:
        """Favour the rarely visited regions of a coarser grid, whose size and position are random."""
        widths = np.where(self.widths, self.widths, 1) * 2 ** rng.uniform(*COARSER_POWERS)
        regions = np.floor(self.measures / widths + rng.random(len(widths)))
        _, region, elites = np.unique(regions, axis=0, return_inverse=True, return_counts=True)
        return (np.bincount(region, self.visits) ** -RARITY / elites)[region]
