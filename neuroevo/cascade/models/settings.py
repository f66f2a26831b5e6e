"""Settings of the fallback, apart from its training so that reading them does not import Lightning."""

from dataclasses import dataclass, fields
from typing import Any

from neuroevo.core.errors import InputError, check_choice, check_range

CUSTOM_ONLY = (
    "model",
    "weights",
    "weights_key",
    "transform",
    "output",
    "classes",
    "threshold",
    "probabilities",
    "macs",
)


@dataclass(kw_only=True)
class FallbackSettings:
    kind: str = "auto"  # auto: a CNN for images, an MLP for vectors

    # A built-in network.
    epochs: int | None = None  # None: 15 or 1,500 steps, and for an MLP more while it improves
    batch_size: int = 128
    learning_rate: float = 0.003  # the peak of a one-cycle schedule
    weight_decay: float = 0.05
    reuse: str | None = None  # the folder of a run on the same training rows, whose fallback is taken

    # kind=custom: a trained network, used frozen.
    model: Any = None  # {_target_, arguments} or, from Python, the module itself
    weights: str | None = None  # a checkpoint, as safetensors or from torch.save
    weights_key: str | None = None  # which copy in it, such as "ema"
    transform: Any = None  # like `model`: from a batch of the task's inputs to the model's
    output: Any = None  # the position or key of the scores, if the model returns several things
    classes: list[Any] | None = None  # the class of each output; None: the task's order
    threshold: float | None = None  # with one output: the probability that decides; None: 0.5
    probabilities: bool | None = None  # whether the outputs are, rather than logits; None: judged from them
    macs: int | None = None  # per sample, where they cannot be counted

    def __post_init__(self) -> None:
        check_choice("fallback.kind", self.kind, ("auto", "cnn", "mlp", "custom", "none"))
        for name in ("epochs", "batch_size", "macs"):
            check_range(f"fallback.{name}", getattr(self, name), 1)
        check_range("fallback.learning_rate", self.learning_rate, 1e-9, 10)
        check_range("fallback.weight_decay", self.weight_decay, 0)
        check_range("fallback.threshold", self.threshold, 1e-9, 1 - 1e-9)
        changed = [field.name for field in fields(self)[1:] if getattr(self, field.name) != field.default]
        if self.kind != "custom" and (stray := [name for name in changed if name in CUSTOM_ONLY]):
            raise InputError(f"fallback.{stray[0]} needs fallback=custom.")
        if self.kind == "custom" and (stray := [name for name in changed if name not in CUSTOM_ONLY]):
            raise InputError(
                f"fallback.{stray[0]} is for the built-in fallbacks; a custom one is used frozen."
            )

    def kind_for(self, n_dimensions: int) -> str:
        return self.kind if self.kind != "auto" else "cnn" if n_dimensions == 3 else "mlp"
