"""Choosing the net that a search keeps, and deciding whether it has solved its task."""

import math
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from neuroevo.control.budget import HEADROOM
from neuroevo.control.playing import Played
from neuroevo.control.probe import episode_seeds
from neuroevo.evolve.encoding import Member, Members
from neuroevo.nets.graph import Graph
from neuroevo.optim.race import Race


class Player(Protocol):
    """Lets each net play the episode of each seed. `noise` is as in `play_nets`."""

    def __call__(self, members: Members, seeds: Sequence[int], noise: np.ndarray | None = None) -> Played: ...


ROUND_ENDS = (0.1, 1 / 3)  # after these shares of the validation episodes, nets that are behind drop out
CONFIRMING = 3  # confirmation plays this many times as many episodes as validation
SURE = 2.5  # the mean return must pass the target by this many standard errors of a validation


class PolicyChampion:
    """The net with the best mean return on the validation episodes, which evolution itself never sees.

    Args:
        player: Plays the episodes.
        seed: The seed of the run, from which the seeds of the episodes follow.
        episodes: The number of validation episodes.
        target: The mean return at which the task counts as solved.
        in_rounds: Whether poor nets drop out early. That saves no time in a vector environment.
        member_type: The class of a net as plain data.

    Attributes:
        returns: The champion's `[episodes]` validation returns.
        generation: The generation in which it was found.
        steps: The environment steps that validation and confirmation have taken.
    """

    def __init__(
        self,
        player: Player,
        seed: int,
        episodes: int,
        target: float,
        in_rounds: bool,
        member_type: Any = Graph,
    ) -> None:
        self._member_type = member_type
        self._player = player
        self._seed = seed
        self.target = target
        self._seeds = episode_seeds(seed, "validation", episodes)
        shares = (*ROUND_ENDS, 1) if in_rounds else (1,)
        self._round_ends = sorted({max(math.ceil(share * episodes), 2) for share in shares})
        self.member: Member | None = None
        self.returns = np.full(episodes, -np.inf)
        self.generation = 0
        self.steps = 0
        self.solved = False

    def challenge(self, members: Members, generation: int, allowance: float = math.inf) -> None:
        """Race the nets against the champion. One drops out once it is behind by over a standard error.

        A new champion is confirmed only if this call then stays within `allowance` environment steps.
        """
        step_limit = self.steps + allowance
        steps = np.zeros(len(members))
        race = Race.of(len(members))
        for end in self._round_ends:
            episodes = slice(race.trials, end)
            played = self._play(members.take(race.running), self._seeds[episodes])
            steps[race.running] += played.lengths.sum(1)
            losses = np.where(np.isfinite(played.returns), -played.returns, np.nan)
            race.tell(losses, incumbent=-self.returns[episodes])
            race.drop_behind(standard_errors=1)
            if not len(race.running):
                return
        best = int(race.losses.mean(1).argmin())
        winner = int(race.running[best])
        returns = -race.losses[best]
        # A tie also wins. If many nets reach the highest possible return, a later one may be confirmed first.
        if returns.mean() >= self.returns.mean():
            self.member = members[winner]
            self.returns = returns
            self.generation = generation
            # It is the luckiest of many nets, and may fail now and then, so new episodes must agree.
            affordable = self.steps + HEADROOM * CONFIRMING * steps[winner] <= step_limit
            if affordable and self._passes(returns):
                seeds = episode_seeds(self._seed, "confirmation", CONFIRMING * len(self._seeds), generation)
                self.solved = self._passes(self._play(members.of([self.member]), seeds).returns[0])

    def _play(self, members: Members, seeds: list[int]) -> Played:
        played = self._player(members, seeds)
        self.steps += played.steps
        return played

    def _passes(self, returns: np.ndarray) -> bool:
        return bool(returns.mean() - SURE * returns.std(ddof=1) / math.sqrt(len(self._seeds)) >= self.target)

    def state_dict(self) -> dict[str, Any]:
        member = self.member and self.member.state_dict()
        return {"member": member, "returns": self.returns, "own": [self.generation, self.steps, self.solved]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.member = state["member"] and self._member_type(**state["member"])
        self.returns = state["returns"]
        self.generation, self.steps, self.solved = state["own"]
