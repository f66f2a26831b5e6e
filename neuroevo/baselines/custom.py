"""A user's own trained network as the fallback."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from neuroevo.baselines.building import build_model, build_transform, one_line
from neuroevo.baselines.settings import FallbackSettings
from neuroevo.baselines.weights import fit_weights, load_weights
from neuroevo.data.tables.names import listing
from neuroevo.errors import InputError
from neuroevo.nets.macs import count_macs

PROBE_ROWS, TRIED_ROWS = 16, 64


class NeedsModelError(InputError):
    """A run with a custom fallback was loaded without it."""


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How the model's outputs become a logit for each of the task's classes."""

    columns: list[int]  # the model's output for each class
    probabilities: bool
    threshold: float  # for a model with one output: the probability from which the second class is chosen
    # How to build the model and its transform, as {_target_, arguments}; None if they came as objects.
    model: dict[str, Any] | None = None
    transform: dict[str, Any] | None = None


class Frozen(nn.Module):
    """The user's transform and model, always in eval mode and without gradients.

    `probe` holds a few inputs and their scores, by which a model passed in later is known to be the same.
    """

    def __init__(
        self, model: nn.Module, transform: Callable[[Tensor], Tensor] | None, reading: Reading
    ) -> None:
        super().__init__()
        self.model, self.transform, self.reading = model, transform, reading
        self.probe: dict[str, Tensor] = {}
        self.eval()

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    @torch.no_grad()
    def raw(self, x: Tensor) -> Tensor:
        x = x.clone()  # the user's code may normalise in place
        outputs = self.model(x if self.transform is None else self.transform(x))
        outputs = getattr(outputs, "logits", outputs)
        if isinstance(outputs, Tensor) and len(x) == 1:
            outputs = outputs.reshape(1, -1)  # a closing squeeze() drops the batch of a single row
        if not isinstance(outputs, Tensor) or outputs.ndim not in (1, 2) or len(outputs) != len(x):
            found = list(outputs.shape) if isinstance(outputs, Tensor) else type(outputs).__name__
            raise InputError(f"The fallback must give scores of shape [N, classes], not {found}.")
        return (outputs if outputs.ndim == 2 else outputs[:, None]).to(x.dtype)

    def forward(self, x: Tensor) -> Tensor:
        scores, reading = self.raw(x), self.reading
        if scores.shape[1] == 1:
            if reading.probabilities:
                scores = scores.clamp(min=1e-30).log() - (1 - scores).clamp(min=1e-30).log()
            lead = (scores - math.log(reading.threshold / (1 - reading.threshold))) / 2
            scores = torch.cat([-lead, lead], dim=1)
        elif reading.probabilities:
            scores = scores.clamp(min=1e-30).log()
        return scores[:, reading.columns]


def prepare(settings: FallbackSettings, classes: Sequence[str], x: Tensor) -> Frozen:
    """Build the model, and find from its outputs on the rows `x` how to read them."""
    model, transform = build_model(settings.model), build_transform(settings.transform)
    if settings.weights:
        load_weights(model, Path(settings.weights).expanduser(), settings.weights_key)
    specs = [spec if isinstance(spec, dict) else None for spec in (settings.model, settings.transform)]
    if not all(isinstance(one, Tensor) and not one.is_quantized for one in model.state_dict().values()):
        specs[0] = None  # safetensors cannot hold its weights, so it can only come back as an object
    threshold = settings.threshold or 0.5
    reading = Reading(
        columns=[], probabilities=False, threshold=threshold, model=specs[0], transform=specs[1]
    )
    frozen = Frozen(model, transform, reading).to(x.device)

    outputs = _tried(frozen.raw, x[:: -(-len(x) // TRIED_ROWS)])
    if settings.threshold is not None and outputs.shape[1] > 1:
        raise InputError(
            f"fallback.threshold is for a model with one output; this one has {outputs.shape[1]}."
        )
    names = list(classes) if settings.classes is None else [str(name) for name in settings.classes]
    if len(names) != max(outputs.shape[1], 2):
        raise InputError(
            f"The fallback has {outputs.shape[1]} outputs for {len(names)} classes. "
            "List the class of each output, in order, in fallback.classes."
        )
    if len(set(names)) < len(names):
        raise InputError("fallback.classes names a class twice. Give each output its own.")
    if missing := [name for name in classes if name not in names]:
        raise InputError(
            f"fallback.classes lacks {missing[0]!r}; the task's classes are {listing(classes, 12)}."
        )
    in_range = bool(((outputs >= 0) & (outputs <= 1)).all())
    looks_so = in_range and (outputs.shape[1] == 1 or bool(((outputs.sum(1) - 1).abs() < 1e-3).all()))
    frozen.reading = replace(
        reading,
        columns=[names.index(name) for name in classes],
        probabilities=looks_so if settings.probabilities is None else settings.probabilities,
    )
    frozen.probe = {"x": x[:PROBE_ROWS].cpu().clone(), "scores": frozen(x[:PROBE_ROWS]).cpu()}
    return frozen


def restore(
    reading: Reading,
    model: nn.Module | None,
    trust_code: bool,
    weights: dict[str, Tensor],
    probe: dict[str, Tensor],
) -> Frozen:
    """A saved run's fallback: the caller's `model`, or the one that `reading` names if that is trusted."""
    transform = None
    if model is None:
        if not (reading.model and trust_code):
            targets = " and ".join(
                re.findall(r"'_target_': '([^']*)'", str([reading.model, reading.transform]))
            )
            trust = f", or set trust_code=true to import and call {targets}" if reading.model else ""
            raise NeedsModelError(f"This run has a custom fallback. Pass the model to neuroevo.load{trust}.")
        model, transform = build_model(reading.model), build_transform(reading.transform)
        fit_weights(model, weights, "the run")
    frozen = Frozen(model, transform, reading)
    frozen.probe, expected = probe, probe["scores"]
    scores = _tried(frozen, probe["x"].to(next(frozen.parameters(), expected).device)).cpu()
    if not torch.allclose(scores, expected, atol=0.01 * float(expected.std()), rtol=0.01):
        raise InputError(
            "This fallback does not give the scores of the one that was certified. Pass the same model "
            "with the same weights and, if it had a transform, as nn.Sequential(transform, model)."
        )
    return frozen


def count_unfused_macs(module: nn.Module, x: Tensor) -> int:
    """The counter sees nothing inside the fused kernels of attention and recurrent layers."""
    fast_path, mkldnn = torch.backends.mha.get_fastpath_enabled(), torch.backends.mkldnn.enabled
    torch.backends.mha.set_fastpath_enabled(False)
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    try:
        with sdpa_kernel(SDPBackend.MATH), torch.backends.cudnn.flags(enabled=False):
            return count_macs(module, x)
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)
        torch.backends.mkldnn.enabled = mkldnn


def check_scores(scores: Tensor, labels: Tensor) -> None:
    if broken := int((~scores.isfinite().all(1)).sum()):
        raise InputError(
            f"The fallback gives NaN or infinite scores on {broken:,} validation rows. "
            "Check fallback.weights and fallback.transform."
        )
    if verdict := chance_verdict(scores, labels):
        raise InputError(
            f"{verdict} Check fallback.weights, fallback.transform and the order in fallback.classes."
        )


def chance_verdict(scores: Tensor, labels: Tensor) -> str | None:
    """By mean recall, on which any guess scores 1 / classes, however uneven they are."""
    truth, counts = labels.cpu().numpy(), labels.bincount().cpu().numpy()
    recalls = np.bincount(truth, scores.argmax(1).cpu().numpy() == truth)[counts > 0] / counts[counts > 0]
    chance = 1 / len(recalls)
    doubt = math.sqrt(chance * (1 - chance) * np.sum(1 / counts[counts > 0])) / len(recalls)
    if len(recalls) == 1 or recalls.mean() > chance + 2 * doubt:
        return None
    return (
        "The fallback is no better than chance on the validation rows "
        f"(mean recall {recalls.mean():.1%}, chance {chance:.1%})."
    )


def order_note(scores: Tensor, labels: Tensor, classes: Sequence[str]) -> str | None:
    """Two swapped classes out of ten leave a model far above chance, so the best order is looked for."""
    from scipy.optimize import linear_sum_assignment  # slow to import, and loading a model needs none of it

    predicted, truth = scores.argmax(1).cpu().numpy(), labels.cpu().numpy()
    confusion = np.zeros((len(classes), len(classes)))
    np.add.at(confusion, (predicted, truth), 1)
    _, meant = linear_sum_assignment(confusion + np.eye(len(classes)) / 2, maximize=True)
    before, after = predicted == truth, meant[predicted] == truth
    # A sign test at three standard deviations, as the order was picked on these same rows.
    if after.sum() - before.sum() <= 3 * math.sqrt((after != before).sum()):
        return None
    moves = [f"{classes[now]!r} as {classes[then]!r}" for now, then in enumerate(meant) if now != then]
    return (
        f"The fallback would be {after.mean():.2%} right if its outputs were read in another order "
        f"({listing(moves, 4)}). Check fallback.classes."
    )


def _tried(model: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    try:
        return model(x)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"The fallback fails on inputs of shape {list(x.shape)}: {one_line(error)}. "
            "Give it a transform from those to what it expects."
        ) from error
