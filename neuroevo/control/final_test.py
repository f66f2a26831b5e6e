"""Testing the champion, with returns that a user's own loop would get in a new environment."""

from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple

import numpy as np

from neuroevo.control.environments import Environment, EnvironmentInstances
from neuroevo.control.module_policy import PolicyModule
from neuroevo.control.playing import Played, play_nets
from neuroevo.control.probe import Probe, cut_off_note, full_length, unrepeatable_note
from neuroevo.core.errors import InputError
from neuroevo.evolve.encoding import Members

REPLAYED = 2  # this many test episodes are played again, to check that a new environment agrees


class Tested(NamedTuple):
    """The test episodes, the steps after which they were cut off, and all notes on the environment."""

    played: Played
    time_limit: int
    notes: list[str]


def final_test(
    environment: Environment,
    on_instances: Callable[..., Played],
    probe: Probe,
    net: Members,
    seeds: list[int],
    module: PolicyModule | None = None,
) -> Tested:
    """Play the test episodes so that one new environment, reset with each seed in turn, gives their returns.

    They are played side by side with `on_instances`, which is faster, unless that would give other returns.
    `net` is a batch of one member.
    """
    limit = probe.time_limit
    notes = list(probe.notes)

    # A module may round differently in a batch.
    side_by_side = probe.repeatable and len(seeds) > REPLAYED and module is None

    def in_new_environment(own_seeds: list[int], own_limit: int) -> Played:
        with closing(EnvironmentInstances(environment)) as instance:
            episodes = [
                play_nets(instance, probe.scaling, net, [seed], own_limit, None, module) for seed in own_seeds
            ]
        returns, lengths, _ = zip(*episodes, strict=True)
        return Played(np.hstack(returns), np.hstack(lengths))

    def play_all() -> Played:
        if side_by_side:
            return on_instances(probe.scaling, net, seeds, limit)
        return in_new_environment(seeds, limit)

    played = play_all()
    if played.lengths.max() == limit < environment.longest_limit:
        longest = seeds[played.lengths.argmax()]
        length = full_length(environment, lambda steps: in_new_environment([longest], steps))
        if length and length > limit:  # it ends its episodes itself, later than random actions showed
            limit = environment.longest_limit
            played = play_all()
            notes = [note for note in notes if note != cut_off_note(environment, probe.time_limit)]
        if length is None or played.lengths.max() == environment.longest_limit:
            notes.append(cut_off_note(environment, limit))
    if side_by_side and np.isfinite(played.returns).all():
        replayed = in_new_environment(seeds[:REPLAYED], limit)
        if not np.allclose(replayed.returns, played.returns[:, :REPLAYED], rtol=1e-6, atol=0):
            notes.append(unrepeatable_note(environment, keeps_state=True))
            played = in_new_environment(seeds, limit)
    if not np.isfinite(played.returns).all():
        raise not_finite(environment)
    return Tested(played, limit, list(dict.fromkeys(notes)))


def not_finite(environment: Environment) -> InputError:
    """Return the error for a search whose best net has no finite return."""
    return InputError(
        f"{environment.spec.id} gave the best net an observation or a reward that is not finite."
    )
