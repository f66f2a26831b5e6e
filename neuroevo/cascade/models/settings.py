"""The settings of the fallback and of a user's candidates. This module imports nothing that trains."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from neuroevo.core.errors import InputError, check_choice, check_range

MAX_CANDIDATES = 8  # the number of stage sequences to compare grows as a power of this

# A candidate's name appears in formulas beside the built-in names, and in settings between dots.
CANDIDATE_NAME = re.compile(r"(?!(net\d+|ensemble|fallback)$)[^\W\d][\w-]{0,39}")


class Role(NamedTuple):
    """What messages call a user's model."""

    key: str = "fallback"  # the prefix of its settings
    noun: str = "fallback"  # follows "the" in a sentence

    @classmethod
    def candidate(cls, name: str) -> "Role":
        """Return the role of the user's candidate with this `name`."""
        return cls(f"candidates.{name}", f"candidate {name!r}")


FALLBACK = Role()


class OwnModelError(InputError):
    """A run was loaded without one of the user's own models, or with another in its place."""

    def __init__(self, message: str, role: Role = FALLBACK) -> None:
        super().__init__(message)
        self.role = role


@dataclass(kw_only=True)
class ModelSettings:
    """A user's trained network. Its weights are never changed."""

    # How to build the model, as {_target_, arguments} with any positional arguments in `_args_`. From Python,
    # it can also be the model itself. It is a module, a fitted estimator, or any function of a batch.
    model: Any = None
    # A checkpoint file, in safetensors format or from torch.save. None: the weights that it is built with.
    weights: str | None = None
    # Which set of weights to take if the checkpoint has several, such as ema or state_dict.teacher.
    weights_key: str | None = None
    # Converts a float32 batch of the task's inputs to the model's inputs. It is given like `model`, and is a
    # function of the batch, or a class or function that makes such a function.
    transform: Any = None
    # The position, key or attribute of the scores, if the model returns several things. A dotted path such as
    # 1.main reaches into nested ones. None: the one called logits, or the only one.
    output: Any = None
    # The class of each output. Outputs of classes that the task lacks are ignored, and classes without rows
    # may be left out. None: the task's order.
    classes: list[Any] | None = None
    # For a model with one output, the probability above which the second class is chosen. For one with
    # several labels, that above which a label is given. None: 0.5.
    threshold: float | None = None
    # Whether the outputs are probabilities rather than logits. None: judged from their values.
    probabilities: bool | None = None
    # The model's MACs per sample. None: they are counted, with a note if some operations cannot be.
    macs: int | None = None

    def check(self, role: Role) -> None:
        """Refuse values that are out of range."""
        check_range(f"{role.key}.macs", self.macs, 1)
        check_range(f"{role.key}.threshold", self.threshold, 1e-9, 1 - 1e-9)


CUSTOM_ONLY = [field.name for field in fields(ModelSettings)]
HUB_FIELDS = ("name", "classes", "threshold", "macs")


@dataclass(kw_only=True)
class FallbackSettings(ModelSettings):
    """The model that answers the inputs that no stage is sure of.

    The fields from `model` to `macs` are for kind=custom, and those after `name` are for a built-in network.
    """

    kind: str = "auto"  # auto (a CNN for images, an MLP for vectors), cnn, mlp, custom, hub or none
    # For kind=hub: a transformers or timm model, by its name on the Hugging Face hub or its folder.
    name: str | None = None
    # The epochs for which a built-in network trains. None: at least 15 epochs and 1,500 steps, and for an MLP
    # more for as long as it improves.
    epochs: int | None = None
    batch_size: int = 128  # the rows in each step of a built-in network's training
    learning_rate: float = 0.003  # the highest learning rate of a built-in network's one-cycle schedule
    weight_decay: float = 0.05  # AdamW's weight decay, for a built-in network
    reuse: str | None = None  # the folder of an earlier run on the same training rows, to reuse its fallback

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
        if self.kind == "custom" and (stray := [key for key in changed if key not in ("kind", *CUSTOM_ONLY)]):
            raise InputError(
                f"fallback.{stray[0]} is for the built-in fallbacks; a custom one is used frozen."
            )

    @property
    def is_own(self) -> bool:
        """Whether the user brings a trained model, so that none is trained here."""
        return self.kind in ("custom", "hub")

    def kind_for(self, n_dimensions: int) -> str:
        """Return `kind`, with "auto" resolved for inputs of so many dimensions."""
        return self.kind if self.kind != "auto" else "cnn" if n_dimensions == 3 else "mlp"


def model_settings(given: Any, role: Role) -> ModelSettings:
    """Return checked settings, given a module, a dict of the settings, or the settings themselves."""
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
    """Check the user's `candidates` argument, and return the settings of each by its name."""
    if not isinstance(candidates, Mapping) or len(candidates) > MAX_CANDIDATES:
        raise InputError(f'candidates must name at most {MAX_CANDIDATES} models, as in {{"mine": module}}.')
    for name in candidates:
        if not (isinstance(name, str) and CANDIDATE_NAME.fullmatch(name)):
            raise InputError(
                f"A candidate cannot be named {name!r}. Use up to 40 letters, digits, _ and -, starting with "
                "a letter. The names ensemble, fallback, net1, net2 and so on are taken."
            )
    return {name: model_settings(given, Role.candidate(name)) for name, given in candidates.items()}
