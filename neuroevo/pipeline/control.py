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

PERCENT = 100  # the progress bar counts hundredths of the budget
SAVE_SECONDS = 1.0  # between checkpoints, as a generation may take less time than saving it


@dataclass(kw_only=True)
class ControlSettings:
    """Those of a run's settings that a search for a policy has."""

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
        given = (self.task.target_return, environment.spec.reward_threshold, math.inf)
        return next(one for one in given if one is not None)

    def evolution(self, environment: Environment, seed: int) -> Evolution:
        """It refuses a designer or a tuner that needs rows."""
        sizes = codec_of(environment.observations).size, codec_of(environment.actions).size
        return Evolution(
            *sizes,
            self.designer,
            self.task.recurrent,
            seed,
            population=self.population,
            tuner=self.tuner,
        )


def run(
    environment: Environment,
    settings: ControlSettings,
    progress: Progress,
    checkpoints: Checkpoints,
    ranks: Ranks,
) -> ControlResult | None:
    """All ranks call it. Rank 0 searches, and gets the result; the others only play their share."""
    results, workers = [], settings.task.workers or min(torch.get_num_threads(), MAX_WORKERS)
    with closing(Rollouts(environment, ranks, workers)) as rollouts:

        def lead(on_copies: Callable[..., Played]) -> None:
            results.append(_lead(rollouts, on_copies, settings, progress, checkpoints, ranks.size))

        ranks.lead(lead, rollouts.on_copies)
    return results[0] if results else None


def _lead(
    rollouts: Rollouts,
    on_copies: Callable[..., Played],
    settings: ControlSettings,
    progress: Progress,
    checkpoints: Checkpoints,
    n_ranks: int,
) -> ControlResult:
    environment, task = rollouts.environment, settings.task
    stopwatch = Stopwatch(checkpoints, n_ranks)
    found = _probed(rollouts, settings.seed, progress, checkpoints)
    player = partial(play_nets, rollouts.vector) if found.vectorised else on_copies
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
    seconds, graph = stopwatch.stop(), search.champion.graph
    if graph is None:
        raise not_finite(environment)

    seeds = episode_seeds(settings.seed, "test", task.test_episodes)
    with progress.waiting("Testing"):
        tested = final_test(environment, on_copies, found, graph, seeds)
    policy = Policy(graph, found.scaling, environment.observations, environment.actions)
    policy.report = control_report(environment, found, search, graph, tested, seconds, stopwatch.processes)
    returns, lengths = tested.played
    episodes = {"seed": seeds, "return": returns[0].tolist(), "steps": lengths[0].tolist()}
    return ControlResult(policy, policy.report, history, episodes, found.sample)


def _probed(rollouts: Rollouts, seed: int, progress: Progress, checkpoints: Checkpoints) -> Probe:
    """It is saved, since the nets of a continued run must see their inputs scaled as before."""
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
        message = (
            "An earlier neuroevo began this run, and planned its episodes otherwise, so it begins again."
        )
    if message:
        progress.say(message)
    checkpoints.save("probe", found._asdict())
    for note in found.notes:
        progress.say(f"Note: {note}")
    return found


def _evolve(search: PolicySearch, progress: Progress, checkpoints: Checkpoints) -> list[dict[str, Any]]:
    history, name = [], search.evolution.designer.name
    if state := checkpoints.load("search"):
        search.load_state_dict(state["search"])
        progress.log(history := state["history"])
    done, saved = int(PERCENT * search.progress), time.monotonic()
    with progress.phase(f"Evolution ({name})", PERCENT, done) as advance:
        while search.progress < 1:
            history.append(row := {"part": name, **search.step()})
            if search.progress == 1 or time.monotonic() - saved >= SAVE_SECONDS:
                checkpoints.save("search", {"search": search.state_dict(), "history": history})
                saved = time.monotonic()
            progress.log(history)
            before, done = done, int(PERCENT * search.progress)
            advance(f"return {number(row['champion_return'])}, {count(search.steps)} steps", done - before)
    return history
