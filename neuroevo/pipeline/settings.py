"""All the settings of a run. Each component defines its own group of settings, with their defaults."""

import re
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, cast

import torch

from neuroevo.candidates.ensemble.combiner import EnsembleSettings
from neuroevo.cascade.cost import KINDS, ServeSettings
from neuroevo.cascade.models.settings import FallbackSettings, candidate_settings
from neuroevo.compress.plan import Transform, own_compression
from neuroevo.core.errors import InputError, check_choice, check_range
from neuroevo.data.augment import Augment
from neuroevo.data.pooling import PoolingSettings
from neuroevo.data.splits import SplitSettings
from neuroevo.evolve.components import component, name_of
from neuroevo.evolve.objectives import ObjectiveSettings
from neuroevo.evolve.search import Designer, SearchSettings
from neuroevo.evolve.tuners.base import Tuner
from neuroevo.runs.history import check_logger


@dataclass(kw_only=True)
class Settings:
    """Everything that `neuroevo run` can set, apart from the task and the folders."""

    seed: int = 0  # the seed of all training; split.seed divides the rows
    device: str = "auto"  # auto, cpu, cuda or cuda:N

    # The budget: how far the cascade's error may exceed the fallback's, as a fraction.
    max_added_error: float = 0.005
    # A budget that replaces max_added_error and needs no labels: the share of the inputs on which the answer
    # may differ from the fallback's.
    max_disagreement: float | None = None
    max_class_loss: float = 0.05  # the most recall that a rare class may lose; 1 turns this limit off
    confidence: float = 0.95  # the confidence with which the guarantee holds
    certify: bool = True  # false: one stage, whose largest output decides, and no guarantee
    max_stages: int = 4  # the most stages in front of the fallback, from 1 to 6
    cost: str = "time"  # what the stages are chosen to save: time, or macs, as on a microcontroller
    serve: ServeSettings = field(default_factory=ServeSettings)

    # With cost=time, compressed versions of the fallback compete as stages: compiled, in int8, with early
    # exits, or slimmed.
    copies: bool = True
    # Your own ways to compress the fallback: a Transform, a Plan, {_target_, arguments}, or a list of those.
    compression: Any = None
    # The time for evolving the plans of the pruned models, in seconds of one thread. 0 takes the best uniform
    # plans. None: 80, but 0 for a kind of model on which evolution gains nothing.
    plan_seconds: float | None = None

    rivals: bool = False  # also train and certify simpler first stages, and show them beside the evolved ones
    rival_steps: int | None = None  # their training steps; None: 20 epochs, within 1,500 to 8,000 steps
    logger: str = "csv"  # csv, or tensorboard to save the history as event files too
    # Keep some test inputs in the run folder and its page. None: only those of a built-in task.
    keep_rows: bool | None = None

    designer: Any = "auto"  # what proposes the graphs: a name, an object, or {_target_, arguments}
    tuner: Any = "hybrid"  # what fits their weights: a name, an object, or {_target_, arguments}
    fallback: FallbackSettings = field(default_factory=FallbackSettings)
    # Your own small models, which compete as stages: by name, a module or the settings of a custom fallback.
    candidates: dict[str, Any] = field(default_factory=dict)
    objective: ObjectiveSettings = field(default_factory=ObjectiveSettings)
    search: SearchSettings = field(default_factory=SearchSettings)
    ensemble: EnsembleSettings = field(default_factory=EnsembleSettings)
    split: SplitSettings = field(default_factory=SplitSettings)
    pooling: PoolingSettings = field(default_factory=PoolingSettings)
    augment: Augment = field(default_factory=Augment)

    def __post_init__(self) -> None:
        self.designer = component("designer", self.designer)
        self.tuner = component("tuner", self.tuner)
        if callable(self.objective) or isinstance(self.objective, dict | str):
            self.objective = ObjectiveSettings(scoring=self.objective)
        for part in fields(Settings):
            kind = cast(type, part.type)
            if is_dataclass(kind) and not isinstance(getattr(self, part.name), kind):
                raise InputError(f"{part.name} must be a {kind.__module__}.{kind.__name__}.")
        check_range("seed", self.seed, 0)
        self.designer.check(self.tuner, self.search)
        if self.certified and self.objective.class_weights:
            raise InputError(
                "objective.class_weights is for a model on its own; add fallback=none. "
                "In a certified cascade, max_class_loss protects rare classes."
            )
        for name in ("max_added_error", "max_disagreement", "max_class_loss"):
            value = getattr(self, name)
            is_off = value is None or (name == "max_class_loss" and value == 1)
            if not (is_off or 0 < value < 1):
                raise InputError(
                    f"{name} is a fraction above 0 and below 1 (0.005 is half a point), not {value}."
                )
        check_range("confidence", self.confidence, 0.5, 0.999999)
        check_choice("cost", self.cost, KINDS)
        check_range("max_stages", self.max_stages, 1, 6)
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", self.device):
            raise InputError(f"device must be auto, cpu, cuda or cuda:N, not {self.device!r}.")
        check_range("plan_seconds", self.plan_seconds, 0)
        check_range("rival_steps", self.rival_steps, 1)
        if self.rival_steps and not self.rivals:
            raise InputError("rival_steps needs rivals=true.")
        fix = "certify=true" if self.has_fallback else "fallback=auto"
        if self.rivals and not self.certified:
            raise InputError(f"rivals=true compares first stages of a certified cascade. Add {fix}.")
        if self.max_disagreement and not self.certified:
            raise InputError(f"max_disagreement is the budget of a certified cascade. Add {fix}.")
        self.candidates = candidate_settings(self.candidates)
        if self.candidates and not self.certified:
            raise InputError(f"candidates compete as stages of a certified cascade. Add {fix}.")
        if self.compression is not None:
            self.compression = own_compression(self.compression, self.candidates)
            if not self.certified:
                raise InputError(f"compression makes stages for a certified cascade. Add {fix}.")
        check_logger(self.logger)
        if self.has_fallback and self.split.folds:
            raise InputError("split.folds cross-validates a model on its own. Add fallback=none.")
        if self.ensemble.families and (self.has_fallback or self.objective.dont_know):
            raise InputError("ensemble.families needs fallback=none and objective.dont_know=false.")

    @property
    def has_fallback(self) -> bool:
        return self.fallback.kind != "none"

    @property
    def budget(self) -> float:
        """The budget that applies: `max_disagreement` if it is set, and otherwise `max_added_error`."""
        return self.max_disagreement or self.max_added_error

    @property
    def certified(self) -> bool:
        """Whether the run is to make a cascade with a guarantee."""
        return self.has_fallback and self.certify

    def torch_device(self, local_rank: int = 0) -> torch.device:
        """Return the device to use. Under torchrun, each process on a machine takes the next GPU."""
        gpus = torch.cuda.device_count() if self.device != "cpu" and torch.cuda.is_available() else 0
        device = torch.device(("cuda" if gpus else "cpu") if self.device == "auto" else self.device)
        if device.type == "cuda" and (device.index or 0) >= gpus:
            raise InputError(
                f"device={self.device}, but PyTorch finds {gpus or 'no'} GPU(s). Use device=cpu."
            )
        if device.type == "cpu" or not local_rank:
            return device
        index = (device.index or 0) + local_rank
        if index >= gpus:
            raise InputError(
                f"Each process needs its own GPU, and there is no cuda:{index}. "
                "Start fewer processes, or use device=cpu."
            )
        return torch.device("cuda", index)


def recorded(value: Any) -> Any:
    """Return settings as plain data. Any object that is not a setting is recorded by the name of its type."""
    if isinstance(value, Designer | Tuner | Transform):
        return {"name": name_of(type(value))} | recorded(vars(value))
    if is_dataclass(value):
        return {field.name: recorded(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, dict):
        return {str(key): recorded(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [recorded(item) for item in value]
    return value if type(value) in (str, int, float, bool, type(None)) else type(value).__name__
