"""`task=gym` on the command line: which settings such a run has, and what `inspect` shows of it."""

import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

from omegaconf import DictConfig, OmegaConf

from neuroevo.cascade.models.settings import OwnModelError
from neuroevo.cli.config import CONTROL_KEYS, RunConfig, plain_errors, refuse_strays
from neuroevo.control.environments import Environment
from neuroevo.control.module_policy import built_module
from neuroevo.control.policy import Policy
from neuroevo.control.probe import probe
from neuroevo.control.rollouts import Rollouts
from neuroevo.control.setup import SearchSetup
from neuroevo.control.spaces import codec_of
from neuroevo.control.task import GymTask
from neuroevo.core.errors import InputError
from neuroevo.core.ranks import Ranks
from neuroevo.evolve.components import component
from neuroevo.evolve.tuners.black_box import BlackBoxTuner
from neuroevo.report.formats import count, number
from neuroevo.runs.folder import flattened
from neuroevo.runs.history import check_logger
from neuroevo.runs.storage import load_policy

OTHER_KEYS = ("experiment", "device", "hydra")
NO_EFFECT = "{} is for runs on rows of data, and does nothing with task=gym. Drop it."


def prepared(config: DictConfig, overrides: Sequence[str]) -> SearchSetup:
    """Return what a run will search for, after all checks that need no episodes."""
    with plain_errors():
        refuse_strays(config, "")
        _refuse_unused(config, overrides)
        OmegaConf.to_container(config.task, resolve=True, throw_on_missing=True)
        parts: Any = {key: OmegaConf.to_object(config[key]) for key in ("task", "designer", "search")}
        tuner = None if OmegaConf.is_missing(config, "tuner") else OmegaConf.to_object(config.tuner)
        designer = component("designer", parts["designer"])
        tuner = tuner and component("tuner", tuner)
    check_logger(config.logger)
    if isinstance(tuner, BlackBoxTuner) and tuner.rows != BlackBoxTuner.rows:
        raise InputError(NO_EFFECT.format("tuner.rows"))
    task = parts["task"]
    return SearchSetup(
        earlier=_earlier_policy(task),
        environment=Environment.of(task),
        task=task,
        designer=designer,
        tuner=tuner,
        population=parts["search"].population,
        generations=parts["search"].generations,
        seed=config.seed,
    )


def _earlier_policy(task: GymTask) -> Policy | None:
    """Load the policy that `task.start` names, if it names one."""
    if not task.start:
        return None
    if task.module:
        return load_policy(task.start, built_module(task.module))
    try:
        return load_policy(task.start)
    except OwnModelError:
        raise InputError(
            "The policy in task.start is a module. Repeat that run's task.module settings."
        ) from None


def _refuse_unused(config: DictConfig, overrides: Sequence[str]) -> None:
    """Refuse settings that do nothing with `task=gym`, whether they were typed or changed by a file."""
    usual, given = (flattened(_plain(tree)) for tree in (OmegaConf.structured(RunConfig), config))
    typed = [override.partition("=")[0].lstrip("+~") for override in overrides]
    for key in (*typed, *(key for key, value in given.items() if value != usual.get(key))):
        if key != "search" and not {key, re.split("[./]", key)[0]} & {*CONTROL_KEYS, *OTHER_KEYS}:
            raise InputError(NO_EFFECT.format(key))
    if config.device not in ("auto", "cpu"):
        raise InputError(f"With task=gym, episodes are played on the CPU. Drop device={config.device}.")


def _plain(config: DictConfig) -> Any:
    return OmegaConf.to_container(config, resolve=True)


def overview(setup: SearchSetup) -> Iterator[str]:
    """Probe the environment, and yield the lines that `neuroevo inspect` prints."""
    environment = setup.environment
    with closing(Rollouts(environment, Ranks(), 1, setup.module)) as rollouts:
        found = probe(rollouts, setup.seed)
    yield from (f"Note: {note}" for note in found.notes)
    target = setup.target
    inputs = codec_of(environment.observations)
    stepped = "as one vector environment" if found.vectorised else "on separate instances"
    yield f"{environment.spec.id}: episodes of up to {count(found.time_limit)} steps, played {stepped}"
    if setup.module:
        parameters = count(sum(setup.module.template.sizes))
        yield f"Inputs: {count(inputs.size)}, for a module of {parameters} parameters"
    else:
        yield f"Inputs: {count(inputs.size)}, of which {count(inputs.continuous.sum())} are scaled"
        for name, scaled, centre, scale in zip(
            inputs.names("observation"), inputs.continuous, *found.scaling, strict=True
        ):
            if scaled:
                yield f"  {name}: centre {number(centre)}, scale {number(scale)}"
    yield f"Outputs: {count(codec_of(environment.actions).size)}"
    yield f"Random actions get a mean return of about {number(found.mean_return, 3)}."
    if setup.guided_limits(found.vectorised):
        yield "A critic would propose mutations too."
    sooner = f", or stop at a mean return of {target:g}" * (target < float("inf"))
    yield f"A run would search for {count(setup.task.budget(found.vectorised))} steps{sooner}."
