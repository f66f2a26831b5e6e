"""A run of `task=gym`, from an environment to a tested policy."""

import hashlib
import json
import math
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from neuroevo.control.environments import Environment
from neuroevo.control.final_test import final_test, not_finite
from neuroevo.control.policy import InputScaling, Policy
from neuroevo.control.probe import Probe, episode_seeds, probe
from neuroevo.control.rollouts import Played, Rollouts, play_nets
from neuroevo.control.search import PolicySearch
from neuroevo.control.spaces import codec_of
from neuroevo.control.task import MAX_WORKERS, GymTask
from neuroevo.core.checkpoints import Checkpoints
from neuroevo.core.progress import Progress
from neuroevo.core.ranks import Ranks
from neuroevo.evolve.evolution import Evolution
from neuroevo.measure.search_cost import Stopwatch
from neuroevo.report.control import control_report
from neuroevo.report.formats import count, number
from neuroevo.report.result import ControlResult
from neuroevo.runs.history import check_logger
from neuroevo.runs.unfinished import pin

PERCENT = 100  # the progress bar counts percent of the budget
SAVE_SECONDS = 1.0  # the least time between checkpoints, because a generation may be quicker than saving


@dataclass(kw_only=True)
class ControlSettings:
    """The settings of a run that apply to the search for a policy."""

    task: GymTask
    designer: Any
    tuner: Any
    population: int | None
    generations: int | None
    seed: int
    logger: str
    run_dir: str | None

    def __post_init__(self) -> None:
        check_logger(self.logger)

    def target(self, environment: Environment) -> float:
        """Return the mean return at which the search stops: the user's, the environment's, or infinity."""
        given = (self.task.target_return, environment.spec.reward_threshold, math.inf)
        return next(value for value in given if value is not None)

    def evolution(self, environment: Environment, seed: int) -> Evolution:
        """Create an `Evolution` that fits the environment. It refuses a designer or tuner that needs rows."""
        sizes = codec_of(environment.observations).size, codec_of(environment.actions).size
        options = {"population": self.population, "tuner": self.tuner}
        return Evolution(*sizes, self.designer, self.task.recurrent, seed, **options)


def run(
    environment: Environment,
    settings: ControlSettings,
    progress: Progress,
    checkpoints: Checkpoints,
    ranks: Ranks,
) -> ControlResult | None:
    """Search for a policy and test it.

    All ranks must call it. Rank 0 runs the search and gets the result. The others play their share of the
    episodes, and get None.
    """
    results = []
    workers = settings.task.workers or min(torch.get_num_threads(), MAX_WORKERS)
    with closing(Rollouts(environment, ranks, workers)) as rollouts:

        def lead(on_instances: Callable[..., Played]) -> None:
            results.append(
                _search_and_test(rollouts, on_instances, settings, progress, checkpoints, ranks.size)
            )

        ranks.lead(lead, rollouts.on_instances)
    return results[0] if results else None


def _search_and_test(
    rollouts: Rollouts,
    on_instances: Callable[..., Played],
    settings: ControlSettings,
    progress: Progress,
    checkpoints: Checkpoints,
    n_ranks: int,
) -> ControlResult:
    environment = rollouts.environment
    task = settings.task
    stopwatch = Stopwatch(checkpoints, n_ranks)
    found = _probed(rollouts, settings.seed, progress, checkpoints)
    player = partial(play_nets, rollouts.vector) if found.vectorised else on_instances
    search = PolicySearch(
        partial(settings.evolution, environment),
        lambda graphs, seeds: player(found.scaling, graphs, seeds, found.time_limit),
        task,
        found,
        seed=settings.seed,
        generations=settings.generations,
        target=settings.target(environment),
    )
    history = _evolve(search, progress, stopwatch.checkpoints)
    seconds = stopwatch.stop()
    if not search.champions():
        raise not_finite(environment)
    (graph,) = search.champions()

    seeds = episode_seeds(settings.seed, "test", task.test_episodes)
    with progress.waiting("Testing"):
        tested = final_test(environment, on_instances, found, graph, seeds)
    policy = Policy(graph, found.scaling, environment.observations, environment.actions)
    policy.report = control_report(environment, found, search, graph, tested, seconds, stopwatch.processes)
    returns, lengths = tested.played
    episodes = {"seed": seeds, "return": returns[0].tolist(), "steps": lengths[0].tolist()}
    return ControlResult(policy, policy.report, history, episodes, found.sample)


def _probed(rollouts: Rollouts, seed: int, progress: Progress, checkpoints: Checkpoints) -> Probe:
    """Probe the environment, or load the saved probe, so that a continued run scales its inputs as before."""
    environment = rollouts.environment
    state = checkpoints.load("probe")
    outdated = state is not None and set(state) != set(Probe._fields)
    if state and not outdated:
        found = Probe(**state)._replace(scaling=InputScaling(*state["scaling"]))
    else:
        with progress.waiting("Probing"):
            found = probe(rollouts, seed)
    digest = hashlib.sha256(json.dumps([environment.observations, environment.actions]).encode()).hexdigest()
    message = pin(checkpoints, digest, False, "The environment")
    if outdated:
        checkpoints.discard(keep=["digest"])
        message = "An earlier neuroevo began this run and planned other episodes, so it begins again."
    if message:
        progress.say(message)
    checkpoints.save("probe", found._asdict())
    for note in found.notes:
        progress.say(f"Note: {note}")
    return found


def _evolve(search: PolicySearch, progress: Progress, checkpoints: Checkpoints) -> list[dict[str, Any]]:
    """Run the search to its end, starting from its checkpoint if there is one, and return the history."""
    history = []
    if state := checkpoints.load("search"):
        search.load_state_dict(state["search"])
        history = state["history"]
        progress.log(history)
    done = int(PERCENT * search.progress)
    saved = time.monotonic()
    with progress.phase(f"Evolution ({search.name})", PERCENT, done) as advance:
        while search.progress < 1:
            row = {"part": search.name, **(search.step() or {})}
            history.append(row)
            if search.progress == 1 or time.monotonic() - saved >= SAVE_SECONDS:
                checkpoints.save("search", {"search": search.state_dict(), "history": history})
                saved = time.monotonic()
            progress.log(history)
            status = f"return {number(row['champion_return'])}, {count(search.environment_steps)} steps"
            gained = int(PERCENT * search.progress) - done
            advance(status, gained)
            done += gained
    return history
