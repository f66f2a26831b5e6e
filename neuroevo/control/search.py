"""The search for a policy. Lineages propose nets, training episodes score them, and validation episodes
choose the champion.
"""

from typing import Any

import numpy as np

from neuroevo.control.budget import VALIDATION_SHARE, StepBudget
from neuroevo.control.champion import Player, PolicyChampion
from neuroevo.control.evolving import EvolvingLineage
from neuroevo.control.guided import GuidedLineage
from neuroevo.control.lineage import GAIN, Lineage, Outcome, mean_returns
from neuroevo.control.playing import checksum
from neuroevo.control.probe import Probe
from neuroevo.control.setup import SearchSetup
from neuroevo.evolve.encoding import Member
from neuroevo.evolve.search import Search

GENERATIONS = 5000  # the default limit; with short episodes the steps would last for millions
PATIENCE = (0.2, 40)  # it restarts after this share of the steps and this many generations without progress
# A small budget gets fewer validation episodes, so that this many nets can play them. The critic's nets
# change faster, so more of them are worth trying.
VALIDATIONS = 5
GUIDED_VALIDATIONS = 12
# For the same reason, early validations are soon outdated. So their share of the steps grows from the first
# of these numbers to the second, unless a net may reach the target.
GUIDED_VALIDATION_SHARES = (0.04, 0.14)

# The two lineages share the steps in proportion to their weights, of which the full one is 1.
STALLED_STEPS = 120_000  # a lineage has stalled once it has taken this many steps without progress
FAR_BEHIND = 0.35  # the critic starts slowly, so a smaller deficit does not count against it at first
STALLED_LEADER = 0.3  # the weight of selection if it is ahead, but has stalled
BEHIND = 0.06  # the weight of selection if it is behind
AFTER_RESTART = 0.2  # each restart multiplies the critic's weight by this, for as long as it is behind
# A critic that stalls for this long, less than half-way to the target, is in a trap such as standing still.
TRAPPED_STEPS = 500_000


class PolicySearch(Search):
    """Evolves a policy within a budget of environment steps. Each step of the search is one generation.

    Args:
        setup: What to evolve, and for how long.
        player: Plays the episodes.
        probe: What random actions showed of the environment.
    """

    saved = (
        "champion",
        "evaluations",
        "lineage_steps",
        "champion_lineage",
        "_validated",
        "_bar",
        "_since",
        "_out_of_steps",
    )

    def __init__(self, setup: SearchSetup, player: Player, probe: Probe) -> None:
        super().__init__(setup.name, setup.seed)
        task = setup.task
        seed = setup.seed
        start = setup.start
        guided_limits = setup.guided_limits(probe.vectorised)
        self._random_return = probe.mean_return
        self._budget = StepBudget(task.budget(probe.vectorised), probe.time_limit, probe.longest_episode)
        self._generations = setup.generations or GENERATIONS
        self._start = start
        self.evolving = EvolvingLineage(
            setup.evolution, start, player, probe, self._budget, task.episodes, seed
        )
        self._guided = guided_limits and GuidedLineage(guided_limits, start, player, seed)
        self._lineages: list[Lineage] = [self.evolving, *([self._guided] if self._guided else [])]
        validations = GUIDED_VALIDATIONS if self._guided else VALIDATIONS
        episodes = self._budget.validation_episodes(
            task.validation_episodes, probe.has_own_limit, validations
        )
        member_type = self.evolving.evolution.encoding.member_type
        self.champion = PolicyChampion(
            player, seed, episodes, setup.target, not probe.vectorised, member_type
        )
        self.champion_lineage = self.evolving.name
        self.lineage_steps = {lineage.name: 0 for lineage in self._lineages}
        self.evaluations = 0
        self._out_of_steps = False
        self._validated: list[int] = []  # the checksums of the nets that have been validated
        self._bar = -np.inf  # a champion's return above this counts as progress
        self._since = [0, 0]  # the environment steps and the generation at the last progress or restart

    @property
    def environment_steps(self) -> int:
        """The steps that training and validation have taken so far."""
        return sum(self.lineage_steps.values()) + self.champion.steps

    @property
    def progress(self) -> float:
        """The share of the search that is done. It is exactly 1 once the search has ended."""
        return self._progress_after(self.steps)

    def _progress_after(self, generations: int) -> float:
        spent = max(self.environment_steps / self._budget.total, generations / self._generations)
        return min(max(spent, self.champion.solved, self._out_of_steps), 1)

    @property
    def stopped_by(self) -> str:
        """Why the search ended: "target", "steps" or "generations"."""
        return "target" if self.champion.solved else "steps" if self._out_of_steps else "generations"

    def champions(self) -> list[Member]:
        """Return the champion, or nothing if no net has had finite returns."""
        return [self.champion.member] if self.champion.member else []

    def _step(self) -> dict[str, Any]:
        if self._start and not self.steps:  # so that the result is never worse than the start in validation
            self._challenge([self._start], self.evolving.evolution.members(), 0)
        self._restart_if_stuck()
        self._restart_critic_if_stuck()
        lineage = min(self._affordable() or [self.evolving], key=lambda lineage: lineage.clock)
        outcome = lineage.generation(self.steps, self._episodes_left(), float(self.champion.returns.mean()))
        played = outcome.played
        self.evaluations += len(outcome.members)
        self.lineage_steps[lineage.name] += played.steps
        self._budget.longest_episode = max(self._budget.longest_episode, int(played.lengths.max()))
        if lineage is self.evolving and self.champion_lineage == lineage.name:
            # A population that only catches up with its own champion is not making progress.
            lineage.score = max(lineage.score, float(self.champion.returns.mean()))
        best_lead = max(lineage.score for lineage in self._lineages) - self._random_return
        lineage.count(played.steps, self._weight(lineage), best_lead)
        self._out_of_steps = not self._affordable()
        self._validate(lineage, outcome)
        self._out_of_steps = not self._affordable()

        means = mean_returns(played)
        means = means[np.isfinite(means)]
        return outcome.record | {
            "lineage": lineage.name,
            "evaluations": self.evaluations,
            "restarts": self.evolving.restarts,
            "episodes": played.returns.shape[1],
            "environment_steps": self.environment_steps,
            "best_return": float(means.max()) if len(means) else None,
            "median_return": float(np.median(means)) if len(means) else None,
            "champion_return": self.champion.member and float(self.champion.returns.mean()),
        }

    def _episodes_left(self) -> int:
        """Return the episodes that are left beyond those of one validation."""
        return self._budget.episodes_left(self.environment_steps) - len(self.champion.returns)

    def _affordable(self) -> list[Lineage]:
        """Return the lineages whose smallest generation fits into what is left of the budget."""
        return [lineage for lineage in self._lineages if lineage.least_episodes <= self._episodes_left()]

    def _critics_deficit(self) -> float:
        """Return how far the critic is behind selection, as a share of the lead over random actions."""
        assert self._guided
        reached = self.evolving.score
        if self.champion_lineage == self.evolving.name:
            reached = max(reached, float(self.champion.returns.mean()))
        with np.errstate(all="ignore"):  # either score may be infinite
            return float(
                np.nan_to_num(np.divide(reached - self._guided.score, abs(reached - self._random_return)))
            )

    def _weight(self, lineage: Lineage) -> float:
        if self._guided is None:
            return 1
        deficit = self._critics_deficit()
        if lineage is self._guided:
            return 1 if deficit <= 0 else AFTER_RESTART**lineage.restarts
        if deficit <= (0 if self._guided.restarts else FAR_BEHIND):
            return BEHIND
        return STALLED_LEADER if lineage.idle_steps >= STALLED_STEPS else 1

    def _restart_critic_if_stuck(self) -> None:
        """Restart the critic's lineage if it has stalled far behind selection, or far below the target."""
        guided = self._guided
        if guided is None or self.champion.member is None:
            return
        reached = self.champion.returns.mean()
        lead = reached - self._random_return
        is_far_behind = self.champion_lineage != guided.name and reached - guided.score > FAR_BEHIND * abs(
            lead
        )
        if is_far_behind and guided.idle_steps >= STALLED_STEPS:
            guided.restart(self.champion.member)
        elif lead < self.champion.target - reached < np.inf and guided.idle_steps >= TRAPPED_STEPS:
            guided.restart(None)

    def _validate(self, lineage: Lineage, outcome: Outcome) -> None:
        """Let the most promising new nets of this generation challenge the champion, if the budget allows."""
        share = VALIDATION_SHARE
        if self._guided and mean_returns(outcome.played).max() < self.champion.target:
            share = float(np.interp(self.progress, (0, 1), GUIDED_VALIDATION_SHARES))
        generation = self.steps + 1
        if self._progress_after(generation) == 1 or self.champion.steps <= share * self.environment_steps:
            self._challenge(outcome.challengers, outcome.members, generation)
            if self.champion.generation == generation:
                self.champion_lineage = lineage.name

    def _challenge(self, challengers: list[Member], like: Any, generation: int) -> None:
        """Validate as many new `challengers` as the budget allows. `like` is any batch of their kind."""
        champion = self.champion
        by_checksum = {checksum(member): member for member in challengers}
        steps_per_net = len(champion.returns) * self._budget.episode_steps
        allowance = self._budget.validation_left(self.environment_steps, champion.steps)
        if self._progress_after(generation) < 1:  # keep enough steps to validate a net of the last generation
            allowance -= steps_per_net
        count = max(allowance // steps_per_net, 0 if champion.member else 1)
        if new := [key for key in by_checksum if key not in self._validated][:count]:
            self._validated += new
            champion.challenge(like.of(by_checksum[key] for key in new), generation, allowance)

    def _restart_if_stuck(self) -> None:
        """Start selection afresh if progress has stopped. Nets that hover rarely learn to land.

        If the champion is the critic's, selection starts around it instead. Selection judges whole episodes,
        so it can find gains that the critic does not see.
        """
        reached = float(self.champion.returns.mean())
        now = [self.environment_steps, self.steps]
        if reached > self._bar:
            self._bar = reached + GAIN * abs(reached - self._random_return)
            self._since = now
        elif (np.subtract(now, self._since) >= (PATIENCE[0] * self._budget.total, PATIENCE[1])).all():
            self._since = now
            self.evolving.restart(
                None if self.champion_lineage == self.evolving.name else self.champion.member
            )

    def state_dict(self) -> dict[str, Any]:
        lineages = {lineage.name: lineage.state_dict() for lineage in self._lineages}
        return super().state_dict() | {"lineages": lineages, "longest_episode": self._budget.longest_episode}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._budget.longest_episode = state["longest_episode"]
        for lineage in self._lineages:
            lineage.load_state_dict(state["lineages"][lineage.name])
