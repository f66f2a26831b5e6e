"""Settings of the fallback and of a user's candidates. Reading them imports nothing that trains."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from neuroevo.core.errors import InputError, check_choice, check_range

MAX_CANDIDATES = 8  # the sequences of stages to weigh grow as a power of this


class Role(NamedTuple):
    """How messages speak of a user's model."""

    key: str = "fallback"  # under which its settings stand
    noun: str = "fallback"

    @classmethod
    def candidate(cls, name: str) -> "Role":
        return cls(f"candidates.{name}", f"candidate {name!r}")


FALLBACK = Role()


@dataclass(kw_only=True)
class ModelSettings:
    """A user's trained network, used frozen."""

    # {_target_, arguments}, with positional ones in `_args_`; or, from Python, the module itself.
    model: Any = None
    # A checkpoint, as safetensors or from torch.save; None: the model as it is built.
    weights: str | None = None
    weights_key: str | None = None  # which copy of the weights in it, such as ema or state_dict.teacher
    # From a float32 batch of the task's inputs to the model's: a function of the batch, or a class or
    # function that makes one, named like `model`.
    transform: Any = None
    # The position, key or attribute of the scores, if the model returns several things; 1.main reaches into
    # nested ones. None: logits, or the only one.
    output: Any = None
    # The class of each output. Outputs of classes that the task lacks are ignored, and classes without rows
    # may be left out. None: the task's order.
    classes: list[Any] | None = None
    # With one output: the probability from which the second class is chosen. None: 0.5.
    threshold: float | None = None
    # Whether the outputs are probabilities rather than logits. None: judged from them.
    probabilities: bool | None = None
    macs: int | None = None  # MACs per sample; None: counted, with a note if some work cannot be

    def check(self, role: Role) -> None:
        check_range(f"{role.key}.macs", self.macs, 1)
        check_range(f"{role.key}.threshold", self.threshold, 1e-9, 1 - 1e-9)


CUSTOM_ONLY = [field.name for field in fields(ModelSettings)]
HUB_FIELDS = ("name", "classes", "threshold", "macs")


@dataclass(kw_only=True)
class FallbackSettings(ModelSettings):
    """The fields from `model` to `macs` are for kind=custom, and those after `name` for a built-in one."""

    kind: str = "auto"  # auto (a CNN for images, an MLP for vectors), cnn, mlp, custom, hub or none
    # For kind=hub: a transformers or timm classifier, by its name on the Hugging Face hub or its folder.
    name: str | None = None
    # A built-in network's epochs. None: 15 or 1,500 steps, and for an MLP more while it improves.
    epochs: int | None = None
    batch_size: int = 128  # rows in each step of a built-in network's training
    learning_rate: float = 0.003  # the peak of a one-cycle schedule
    weight_decay: float = 0.05  # AdamW's decay, for a built-in network
    reuse: str | None = None  # the folder of a run on the same training rows, whose fallback is taken

    def __post_init__(self) -> None:
        check_choice("fallback.kind", self.kind, ("auto", "cnn", "mlp", "custom", "hub", "none"))
        for name in ("epochs", "batch_size"):
            check_range(f"fallback.{name}", getattr(self, name), 1)
        check_range("fallback.learning_rate", self.learning_rate, 1e-9, 10)
        check_range("fallback.weight_decay", self.weight_decay, 0)
        self.check(FALLBACK)
        changed = [field.name for field in fields(self) if getattr(self, field.name) != field.default]
        if self.kind == "hub":
            if not self.name:
                raise InputError("fallback=hub needs fallback.name: a model on the hub, or its folder.")
            self.name = str(self.name)  # perhaps a Path
            if stray := [name for name in changed if name not in ("kind", *HUB_FIELDS)]:
                raise InputError(f"fallback.{stray[0]} does not apply to fallback=hub. Remove it.")
        elif self.name is not None:
            raise InputError("fallback.name needs fallback=hub.")
        elif self.kind != "custom" and (stray := [name for name in changed if name in CUSTOM_ONLY]):
            raise InputError(f"fallback.{stray[0]} needs fallback=custom.")
        if self.kind == "custom" and (stray := [one for one in changed if one not in ("kind", *CUSTOM_ONLY)]):
            raise InputError(
                f"fallback.{stray[0]} is for the built-in fallbacks; a custom one is used frozen."
            )

    @property
    def is_own(self) -> bool:
        """Whether the user brings it trained."""
        return self.kind in ("custom", "hub")

    def kind_for(self, n_dimensions: int) -> str:
        return self.kind if self.kind != "auto" else "cnn" if n_dimensions == 3 else "mlp"


def model_settings(given: Any, role: Role) -> ModelSettings:
    """From a bare module, a dict of the settings, or the settings."""
    if not isinstance(given, ModelSettings):
        values = given if isinstance(given, Mapping) else {"model": given}
        if stray := [key for key in values if key not in CUSTOM_ONLY]:
            raise InputError(
                f"There is no setting {role.key}.{stray[0]}. They are: {', '.join(CUSTOM_ONLY)}."
            )
        given = ModelSettings(**values)
    for name, kind, wanted in (
        ("macs", int, "a whole number"),
        ("threshold", float, "a probability"),
        ("probabilities", bool, "true or false"),
        ("classes", (list, tuple), "a list"),
    ):
        if (value := getattr(given, name)) is not None and not isinstance(value, kind):
            raise InputError(f"{role.key}.{name} must be {wanted}, not {value!r}.")
    given.check(role)
    return given


def candidate_settings(candidates: Any) -> dict[str, ModelSettings]:
    if not isinstance(candidates, Mapping) or len(candidates) > MAX_CANDIDATES:
        raise InputError(f'candidates must name at most {MAX_CANDIDATES} models, as in {{"mine": module}}.')
    for name in candidates:
        # A name stands in formulas beside ours, and in settings between dots.
        if not (
            isinstance(name, str) and re.fullmatch(r"(?!(net\d+|ensemble|fallback)$)[^\W\d][\w-]{0,39}", name)
        ):
            raise InputError(
                f"A candidate cannot be named {name!r}. Use up to 40 letters, digits, _ and -, from a letter "
                "on, and not ensemble, fallback, net1, net2 and so on."
            )
    return {name: model_settings(given, Role.candidate(name)) for name, given in candidates.items()}
