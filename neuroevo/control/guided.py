"""The lineage whose mutations a critic proposes, for continuous actions.

Selection learns one number from a whole episode, and a critic learns from every step. Each generation is a
parent and three mutated children, which also act with noise. Their steps train the critic as in TD3
(Fujimoto, van Hoof and Meger, 2018), and the parent's weights then follow the critic's gradient. The critic
looks only about 100 steps ahead and can be wrong, so its nets must win on whole episodes like any others.
"""

import math
from typing import Any, ClassVar, NamedTuple

import numpy as np
from threadpoolctl import ThreadpoolController

from neuroevo.control.actor import Actor
from neuroevo.control.champion import Player
from neuroevo.control.critic import Critic
from neuroevo.control.lineage import Lineage, Outcome, mean_returns
from neuroevo.control.policy import InputScaling
from neuroevo.control.probe import episode_seeds
from neuroevo.control.replay import Replay, Transitions
from neuroevo.core.seeds import generator
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.graph import Graph
from neuroevo.nets.modules import SparseNet

HIDDEN = 16
# For the parent and each child: the change of its outputs by mutation, and the noise on its actions.
MUTATIONS = (0.0, 0.02, 0.1, 0.25)
ACTION_NOISE = (0.0, 0.1, 0.25, 0.4)
FIRST_NOISE = (0.0, 0.7, 0.7, 0.7)  # until the critic begins to learn
# After a trap, the children are bolder for the first steps of the new critic.
BOLD_MUTATIONS = (0.0, 0.1, 0.3, 0.7)
BOLD_NOISE = (0.0, 0.2, 0.45, 0.6)
BOLD_STEPS = 250_000
FEW_ACTIONS = 3  # with more actions, the change of each is smaller, so that the total stays the same
FIRST_STEPS = 5000
LEAST_STEPS = 500  # the nets play as many episodes as it takes for a generation to have about this many steps
MAX_EPISODES = 16

STEPS_PER_UPDATE = 12
BATCH = 256
LEARNING_RATE = 3e-3
HALVING_STEPS = 400_000  # the learning rate falls as 1 / (1 + steps / this), down to the next share of it
LEAST_RATE = 0.1
CRITIC_AVERAGING = 0.03
ACTOR_AVERAGING = 0.01
ACTOR_PERIOD = 2  # the actor takes a step in every second update
REWARD_UNITS = 3.0  # rewards are divided by this multiple of their first mean size
TARGET_NOISE = 0.1  # on the actions that a target rates, so that a narrow peak of the critic does not count
PESSIMISM = 0.5  # a target lies this share of the way from the twins' mean to the lower twin
SATURATION = 0.1  # the pull on outputs beyond ±1, where tanh would soon pass on no gradient
# After each step, the actor's weights move towards 0 by this share of the learning rate. That keeps it from
# following the critic's noise on inputs that do not matter. The share grows while the net has too many edges.
SPARSITY = 0.08
MAX_SPARSITY = 0.5
SPARSITY_CHANGE = 1.03
SCORE_MEMORY = 4  # the score is the parent's return, averaged over about this many generations
# To start from another net, that net plays for some steps, while the actor imitates it and the critic learns.
IMITATION_UPDATES = 3  # for each update of the critic
WAITING_STEPS = 30_000


class NetLimits(NamedTuple):
    """The size of the nets that a critic guides."""

    n_inputs: int
    max_hidden: int
    n_outputs: int
    max_edges: int


class GuidedLineage(Lineage):
    """A parent that follows a critic, and the children whose episodes teach that critic.

    Args:
        limits: The size of its nets.
        start: The net to begin from, if any.
        player: Plays the episodes.
        seed: The seed of the run.
    """

    name = "critic"
    saved = (
        *Lineage.saved,
        "_actor",
        "_critic",
        "_replay",
        "_updates",
        "_reward_unit",
        "_episodes",
        "_sparsity",
        "_was_trapped",
        "_start",
        "_started_at",
    )
    rebuilt: ClassVar = {"_start": Graph}

    def __init__(self, limits: NetLimits, start: Graph | None, player: Player, seed: int) -> None:
        super().__init__()
        self._limits = limits
        self._boldness = min(math.sqrt(FEW_ACTIONS / limits.n_outputs), 1)
        self._start = start  # the net that plays while the actor learns to imitate it
        self._started_at = 0  # the steps in the replay at that time
        self._player = player
        self._seed = seed
        self._episodes = 1
        self._was_trapped = False
        self._forget(generator(seed, "critic"))
        self._threads = ThreadpoolController()

    def _forget(self, rng: np.random.Generator) -> None:
        """Begin with a new actor and a new critic, which have seen no steps."""
        n_inputs, n_hidden, n_outputs, _ = self._limits
        self._actor = Actor(n_inputs, n_hidden, n_outputs, rng)
        self._critic = Critic(n_inputs, n_outputs, rng)
        self._replay = Replay(n_inputs, n_outputs)
        self._sparsity = SPARSITY
        self._updates = 0
        self._reward_unit = 0.0

    @property
    def least_episodes(self) -> int:
        return len(MUTATIONS)

    def generation(self, number: int, episodes_left: int, champion_return: float) -> Outcome:
        rng = generator(self._seed, "guided", number)
        is_bold = self._was_trapped and self._replay.steps < BOLD_STEPS
        mutations, action_noise = (BOLD_MUTATIONS, BOLD_NOISE) if is_bold else (MUTATIONS, ACTION_NOISE)
        members = self._members(mutations, rng)
        episodes = max(min(self._episodes, episodes_left // len(members)), 1)
        noise = self._boldness * np.array(action_noise if self._updates or self._start else FIRST_NOISE)
        played = self._player(members, episode_seeds(self._seed, "training", episodes, number), noise)
        self._episodes = min(max(round(LEAST_STEPS * episodes / played.steps), 1), MAX_EPISODES)
        for trajectory in played.trajectories:
            self._replay.add(trajectory)
        if self._replay.steps >= FIRST_STEPS:
            # More threads would only slow such small products, and might round them differently.
            with self._threads.limit(limits=1, user_api="blas"):
                self._learn(rng)

        parent_return = float(mean_returns(played)[0])
        is_first = not np.isfinite([self.score, parent_return]).all()
        self.score = parent_return if is_first else self.score + (parent_return - self.score) / SCORE_MEMORY
        challengers = [members[0]] if parent_return >= champion_return and parent_return > -np.inf else []
        return Outcome(members, played, challengers, self._record(members))

    def restart(self, around: Graph | None) -> None:
        """Make the parent imitate another net, with the same critic, or else begin boldly from nothing."""
        super().restart(around)
        if around is None:
            self._forget(generator(self._seed, "critic", self._replay.steps))
            self._was_trapped = True
            self.restarts = 0  # a new critic deserves its full share of the steps
        self._start = around
        self._started_at = self._replay.steps

    def _members(self, mutations: tuple[float, ...], rng: np.random.Generator) -> GraphBatch:
        if self._start:
            return GraphBatch.of([self._start] * len(mutations))
        scaling = self._replay.scaling()
        return GraphBatch.of(
            self._actor.graph(scaling, self._limits.max_edges, self._boldness * spread, rng)
            for spread in mutations
        )

    def _record(self, members: GraphBatch) -> dict[str, Any]:
        return {
            "population_size": len(members),
            "best_macs": int(members.macs[0]),
            "mean_macs": float(members.macs.mean()),
        }

    def _learn(self, rng: np.random.Generator) -> None:
        """Make the updates that the new steps have earned."""
        steps = self._replay.steps
        scaling = self._replay.scaling()
        rate = LEARNING_RATE * max(1 / (1 + steps / HALVING_STEPS), LEAST_RATE)
        teacher = SparseNet(self._start) if self._start else None
        recent = steps - self._started_at
        self._reward_unit = self._reward_unit or REWARD_UNITS * self._replay.reward_size()
        while self._updates < steps // STEPS_PER_UPDATE:
            self._updates += 1
            batch = self._replay.sample(BATCH, scaling, rng)
            self._critic.set_gradients(batch.inputs, batch.actions, self._targets(batch, rng))
            self._critic.step(rate, CRITIC_AVERAGING)
            if teacher:
                for _ in range(IMITATION_UPDATES):
                    self._imitate(
                        teacher, self._replay.sample(BATCH, scaling, rng, recent).inputs, scaling, rate
                    )
            elif self._updates % ACTOR_PERIOD == 0:
                self._follow_critic(batch.inputs, rate)
        change = SPARSITY_CHANGE if self._actor.n_edges > self._limits.max_edges else 1 / SPARSITY_CHANGE
        self._sparsity = min(max(self._sparsity * change, SPARSITY), MAX_SPARSITY)
        if recent >= WAITING_STEPS:
            self._start = None

    def _targets(self, batch: Transitions, rng: np.random.Generator) -> np.ndarray:
        outputs, _ = self._actor.forward(batch.later_inputs)
        actions = np.tanh(outputs) + TARGET_NOISE * rng.standard_normal(outputs.shape, np.float32)
        values = self._critic.forward(batch.later_inputs, actions.clip(-1, 1), averaged=True).values
        later = PESSIMISM * values.min(0) + (1 - PESSIMISM) * values.mean(0)
        return batch.rewards / (self._reward_unit or 1) + batch.later_weights * later

    def _follow_critic(self, x: np.ndarray, rate: float) -> None:
        outputs, hidden = self._actor.forward(x)
        actions = np.tanh(outputs)
        slopes = self._critic.slopes(x, actions)
        slopes /= np.sqrt(np.square(slopes).mean()) or 1  # so that the scale of the rewards does not matter
        at_outputs = SATURATION * (outputs - outputs.clip(-1, 1)) - slopes * (1 - actions * actions)
        self._actor.set_gradients(x, hidden, at_outputs)
        self._actor.shrink(self._sparsity * rate)
        self._actor.step(rate, ACTOR_AVERAGING)

    def _imitate(self, teacher: SparseNet, x: np.ndarray, scaling: InputScaling, rate: float) -> None:
        wanted, _ = teacher.step(x * scaling.scale + scaling.centre)
        outputs, hidden = self._actor.forward(x)
        self._actor.set_gradients(x, hidden, np.tanh(outputs) - np.tanh(wanted))
        self._actor.step(rate, ACTOR_AVERAGING)
