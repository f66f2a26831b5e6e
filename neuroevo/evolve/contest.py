"""Keeping track of the best net of an `Evolution`, when a low loss may be luck.

The best net and one challenger are scored again in every generation. As long as the best net's loss repeats
exactly, the net with the lowest loss simply wins. Once that loss varies, a challenger has to win a race
against the best net over several later generations. The lucky loss that made it the challenger does not
count.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from neuroevo.evolve.encoding import Member, Members
from neuroevo.evolve.estimate import LossEstimate
from neuroevo.optim.losses import is_better, is_same
from neuroevo.optim.race import Race
from neuroevo.optim.state import Stateful

ENTRIES = 2  # the best net and the challenger
REPEATS = 3  # a loss counts as free of noise again once it has repeated this many times in a row
MEMORY = 10  # the best net's loss is averaged over about this many generations, because a fitness may drift
MAX_TRIALS = 6  # the most generations that a challenger has to stay ahead


@dataclass
class Contest(Stateful):
    """The best net so far, and the net that currently challenges it."""

    member_type: Any  # the class of one net
    best: Member | None = None
    loss: float = math.nan  # the best net's loss, or under noise its running mean
    last_loss: float = math.nan
    rescored: int = 0  # how often the best net has been scored again
    doubt: int = 0  # how many more times its loss must repeat to count as free of noise
    challenger: Member | None = None
    race: Race | None = None  # the challenger's results, once it has any
    challenges: int = 0
    estimate: LossEstimate = field(default_factory=LossEstimate)

    saved = ("best", "loss", "last_loss", "rescored", "doubt", "challenger", "race", "challenges", "estimate")

    def __post_init__(self) -> None:
        nets = dict.fromkeys(("best", "challenger"), self.member_type)
        self.rebuilt = nets | {"race": Race, "estimate": LossEstimate}  # type: ignore[misc]

    def entries(self, members: Members, favourite: Member | None) -> Members:
        """Return the best net and the challenger, to be scored after the population's `members`.

        Under noise, the population's `favourite` and the winner of the last generation challenge in turns.
        """
        if favourite and not self.race and (not self.doubt or self.challenges % 2 == 0):
            self.challenger = favourite
        self.challenger = self.challenger or members[-1]
        return members.of([self.best or members[0], self.challenger])

    def update(self, members: Members, losses: np.ndarray) -> None:
        """Take the `[P]` losses of a generation, whose last two members are the `entries`."""
        best_loss = float(losses[-ENTRIES])
        winner = int(losses.argsort(kind="stable")[0])
        untried = not (self.doubt or self.rescored)
        if self.best and not math.isnan(best_loss):
            self.estimate.observe(self.last_loss, best_loss, losses[:-ENTRIES])
            self._rescore(best_loss)
        if self.doubt and not untried:
            self._race(members[-1], float(losses[-1]), best_loss)
        else:
            self.race = None
            if self.best is None or is_better(losses[winner], self.loss):
                self._replace_best(members[winner], float(losses[winner]), rescored=0)
        if not self.race:
            self.challenger = members[winner]
            self.challenges += 1
        self.estimate.update(self.loss, self.doubt > 0)

    def _race(self, challenger: Member, loss: float, best_loss: float) -> None:
        """Add a trial to the challenger's race, and end the race if it is decided."""
        race = self.race or Race.of(1)
        race.tell(np.array([[loss]]), best_loss)
        self.race = None
        if not race.is_ahead():
            return
        # The longer the best net has held its place, the more trials it takes to replace it.
        if race.trials < min(2 + self.rescored // 4, MAX_TRIALS):
            self.race = race
        else:
            self._replace_best(challenger, float(race.losses.mean()), race.trials)
            self.last_loss = loss

    def _rescore(self, loss: float) -> None:
        same = math.isnan(self.last_loss) or is_same(loss, self.last_loss)
        self.doubt = max(self.doubt - 1, 0) if same else REPEATS
        self.rescored += 1
        self.last_loss = loss
        averages = self.doubt and self.rescored > 1 and math.isfinite(self.loss)
        self.loss = self.loss + (loss - self.loss) / min(self.rescored, MEMORY) if averages else loss

    def _replace_best(self, member: Member, loss: float, rescored: int) -> None:
        self.best = member
        self.loss = self.last_loss = loss
        self.rescored = rescored
        self.estimate.losses = [loss] * rescored

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # The files of earlier releases hold only the sums of a race, and those of 0.3.0 hold no estimate.
        if "race" not in state:
            trials = state["trials"]
            losses, leads = (np.full((1, trials), state[key] / max(trials, 1)) for key in ("total", "lead"))
            state = state | {"race": vars(Race(np.arange(1), losses, leads)) if trials else None}
        if "estimate" not in state:
            noise_free = state["challenges"] > 1 and not state["doubt"]
            estimate = LossEstimate(coincidence=0.0 if noise_free else 1.0)
            estimate.update(state["loss"], state["doubt"] > 0)
            state = state | {"estimate": vars(estimate)}
        super().load_state_dict(state)
