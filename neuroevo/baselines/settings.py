"""Settings of the fallback, apart from its training so that reading them does not import Lightning."""

from dataclasses import dataclass

from neuroevo.errors import check_choice, check_range


@dataclass(kw_only=True)
class FallbackSettings:
    kind: str = "auto"  # auto: a CNN for images, an MLP for vectors
    epochs: int | None = None  # None: 15, or as many as make 1,500 steps
    batch_size: int = 128
    learning_rate: float = 0.003  # the peak of a one-cycle schedule
    weight_decay: float = 0.05

    def __post_init__(self) -> None:
        check_choice("fallback.kind", self.kind, ("auto", "cnn", "mlp", "none"))
        check_range("fallback.epochs", self.epochs, 1)
        check_range("fallback.batch_size", self.batch_size, 1)
        check_range("fallback.learning_rate", self.learning_rate, 1e-9, 10)
        check_range("fallback.weight_decay", self.weight_decay, 0)

    def kind_for(self, n_dimensions: int) -> str:
        return self.kind if self.kind != "auto" else "cnn" if n_dimensions == 3 else "mlp"
