"""A run of `task=gym`, from an environment to a tested policy."""

import hashlib
import json
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
import torch

from neuroevo.control.final_test import final_test, not_finite
from neuroevo.control.front import EPISODES, return_front
from neuroevo.control.module_policy import ModulePolicy
from neuroevo.control.playing import Played, play_nets
from neuroevo.control.policy import InputScaling, Policy
from neuroevo.control.probe import Probe, episode_seeds, probe
from neuroevo.control.rollouts import Rollouts
from neuroevo.control.search import PolicySearch
from neuroevo.control.setup import SearchSetup
from neuroevo.control.task import MAX_WORKERS
from neuroevo.core.checkpoints import Checkpoints
from neuroevo.core.progress import Progress
from neuroevo.core.ranks import Ranks
from neuroevo.evolve.encoding import Members
from neuroevo.measure.search_cost import Stopwatch
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.weights import WeightBatch
from neuroevo.report.control import control_report
from neuroevo.report.formats import count, number
from neuroevo.report.result import ControlResult
from neuroevo.runs.unfinished import pin

PERCENT = 100  # the progress bar counts percent of the budget
SAVE_SECONDS = 1.0  # the least time between checkpoints, because a generation may be quicker than saving
QUICK_SAVE = 0.02  # if saving takes longer, as with a critic's stored steps, that time grows in proportion


def run(
    setup: SearchSetup, progress: Progress, checkpoints: Checkpoints, ranks: Ranks
) -> ControlResult | None:
    """Search for a policy and test it.

    All ranks must call it. Rank 0 runs the search and gets the result. The others play their share of the
    episodes, and get None.
    """
    results = []
    workers = setup.task.workers or min(torch.get_num_threads(), MAX_WORKERS)
    with closing(Rollouts(setup.environment, ranks, workers, setup.module)) as rollouts:

        def lead(on_instances: Callable[..., Played]) -> None:
            results.append(_search_and_test(rollouts, on_instances, setup, progress, checkpoints, ranks.size))

        ranks.lead(lead, rollouts.on_instances)
    return results[0] if results else None


def _search_and_test(
    rollouts: Rollouts,
    on_instances: Callable[..., Played],
    setup: SearchSetup,
    progress: Progress,
    checkpoints: Checkpoints,
    n_ranks: int,
) -> ControlResult:
    environment = setup.environment
    stopwatch = Stopwatch(checkpoints, n_ranks)
    found = _probed(rollouts, setup.seed, progress, checkpoints)
    if setup.earlier and not setup.module:  # its net expects the inputs as it has always had them
        observed = found.sample * found.scaling.scale + found.scaling.centre
        found = found._replace(scaling=setup.earlier.scaling, sample=setup.earlier.scaling(observed))
    play_on = partial(play_nets, rollouts.vector, module=setup.module) if found.vectorised else on_instances

    def player(members: Members, seeds: Sequence[int], noise: np.ndarray | None = None) -> Played:
        return play_on(found.scaling, members, seeds, found.time_limit, noise)

    search = PolicySearch(setup, player, found)
    history = _evolve(search, progress, stopwatch.checkpoints)
    seconds = stopwatch.stop()
    if not search.champions():
        raise not_finite(environment)
    (champion,) = search.champions()

    seeds = episode_seeds(setup.seed, "test", setup.task.test_episodes)
    front = None
    policy: Policy
    with progress.waiting("Testing"):
        if setup.module:
            tested = final_test(
                environment, on_instances, found, WeightBatch.of([champion]), seeds, setup.module
            )
            policy = ModulePolicy(
                setup.module.template.with_weights(champion), found.scaling, **environment.spaces
            )
            policy.spec = setup.task.module
        else:
            graph = champion.pruned()
            tested = final_test(environment, on_instances, found, GraphBatch.of([graph]), seeds)
            # Like the probe's, these episodes are no part of the search or of the test.
            front = return_front(
                graph, player, episode_seeds(setup.seed, "probe", min(EPISODES, len(seeds)), 1)
            )
            smaller = [point.graph for point in front.points if point.graph is not graph]
            policy = Policy(graph, found.scaling, environment.observations, environment.actions, smaller)
    policy.report = control_report(setup, found, search, policy, tested, front, seconds, stopwatch.processes)
    episodes = {
        "seed": seeds,
        "return": tested.played.returns[0].tolist(),
        "steps": tested.played.lengths[0].tolist(),
    }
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
    next_save = time.monotonic() + SAVE_SECONDS
    with progress.phase(f"Evolution ({search.name})", PERCENT, done) as advance:
        while search.progress < 1:
            row = {"part": search.name, **(search.step() or {})}
            history.append(row)
            if search.progress == 1 or time.monotonic() >= next_save:
                start = time.monotonic()
                checkpoints.save("search", {"search": search.state_dict(), "history": history})
                next_save = time.monotonic() + SAVE_SECONDS * max((time.monotonic() - start) / QUICK_SAVE, 1)
            progress.log(history)
            status = f"return {number(row['champion_return'])}, {count(search.environment_steps)} steps"
            gained = int(PERCENT * search.progress) - done
            advance(status, gained)
            done += gained
    return history
