"""Phased search: grow until complexity is well above its last floor, then prune until it stops falling."""

from dataclasses import dataclass


@dataclass
class Phases:
    margin: float
    patience: int
    floor: float  # the lowest mean complexity of the last pruning
    pruning: bool = False
    idle: int = 0

    def update(self, complexity: float, smaller_won: bool | None = None, full: bool = False) -> None:
        """Batches of mutations move a small population faster than selection can resist. So where
        `smaller_won` is given, a phase also ends once selection has long favoured the other direction.
        Growth ends too when the genomes are `full`.
        """
        if self.pruning:
            self.idle = 0 if complexity < self.floor and smaller_won is not False else self.idle + 1
            self.floor = min(self.floor, complexity)
            if self.idle >= self.patience:
                self.pruning, self.idle = False, 0
        else:
            self.idle = self.idle + 1 if smaller_won else 0
            if full or complexity > self.floor * (1 + self.margin) or self.idle >= 2 * self.patience:
                self.pruning, self.floor, self.idle = True, complexity, 0
