"""Recognising the model that was certified, when a saved run is loaded with a model that the user passes in.

The run keeps a *probe*: the model's scores on made-up inputs, so that no real row is saved. A model that
fails on such inputs, or gives them all the same scores, is recognised by a digest of its weights.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from neuroevo.cascade.guard import made_up
from neuroevo.cascade.models.frozen import CPU, Feed, Frozen
from neuroevo.cascade.models.vetting import digest_of
from neuroevo.cascade.outputs.values import Tolerant
from neuroevo.core.batches import Batch, mapped, tensors_of
from neuroevo.core.errors import InputError
from neuroevo.core.failures import tolerating_errors
from neuroevo.data.layout import Layout
from neuroevo.data.log import Inputs, as_log, batch_size_for, collated, layout_of, typical
from neuroevo.data.ranges import common_ranges, without_extremes
from neuroevo.runtimes.model import under

PROBE_ROWS = 32
TOLERANCE_SHARE = 0.1  # a model whose values have moved by more of their tolerance is another model
MAX_SAVED_VALUES = 2**18  # the most values of made-up inputs that are saved as tensors


def make_probe(frozen: Frozen, x: Inputs, cluster: np.ndarray | None = None) -> dict[str, Tensor]:
    """Return what `check_probe` needs to recognise this model, which takes rows like `x`.

    `cluster` names the rows that count once. What only a few clusters hold is left out.
    """
    if not layout_of(x):
        probe = _feature_ranges(x, cluster)
    elif frozen.reading.hub:  # the run holds its weights and builds it, so a digest is enough
        return {"weights": _weights_digest(frozen)}
    else:  # a few made-up rows of tokens leave most of an embedding table untested
        probe = _made_up_batch(x, cluster) | {"weights": _weights_digest(frozen)}
    with tolerating_errors():  # the user's code may check its inputs
        scores = frozen(_inputs(frozen, probe, PROBE_ROWS, tuple(x.shape[1:]))).cpu()
        if len(scores[scores.flatten(1).isfinite().all(1)].unique(dim=0)) > 1:
            return probe | {"scores": scores}
    return probe | {"weights": _weights_digest(frozen)}


def check_probe(frozen: Frozen, probe: dict[str, Tensor], shape: tuple[int, ...]) -> None:
    """Refuse a model that is not the one of the `probe`, and adapt `frozen` to its model."""
    frozen.probe = probe
    expected = probe.get("scores")
    same = "weights" not in probe or torch.equal(_weights_digest(frozen), probe["weights"])
    if expected is None:
        keep_certified_feed(frozen)
        # The digest does not show that a transform is missing, as that may have no weights.
        same &= (frozen.transform is not None) == frozen.reading.transformed
    elif same:
        inputs = _inputs(frozen, probe, len(expected), shape)
        width = max(frozen.adapt(inputs).shape[-1], 2)
        same = max(frozen.reading.columns) < width and _alike(frozen, inputs, expected)
    if not same:
        raise InputError(
            f"This {frozen.role.noun} does not give the scores of the one that was certified. Pass the "
            "same model with the same weights and, if it had a transform, as nn.Sequential(transform, model)."
        )


def repeats_probe(frozen: Frozen, shape: tuple[int, ...]) -> bool:
    """Return whether the model still gives its probe's scores. If the probe has none, it is taken to."""
    expected = frozen.probe.get("scores")
    if expected is None:
        return True
    with tolerating_errors(), torch.autocast((frozen.device or CPU).type, enabled=False):
        return _alike(frozen, _inputs(frozen, frozen.probe, len(expected), shape), expected)
    return False


def keep_certified_feed(frozen: Frozen) -> None:
    """Call the model as it was called in the run, without trying it first."""
    frozen.feed = Feed(*frozen.reading.feed)
    frozen.has_side_effects = frozen.reading.side_effects


def _feature_ranges(inputs: Inputs, cluster: np.ndarray | None) -> dict[str, Tensor]:
    """Return the range of each feature, or of each channel of an image, as `made_up` takes it."""
    x = collated(inputs if as_log(inputs).in_memory else inputs[: batch_size_for(inputs)])
    x = without_extremes(inputs, cluster, strict=True)(x).cpu()
    axes = (0, 2, 3) if x.ndim == 4 else (0,)
    whole = (x == x.round()).all(axes, True)
    low, high = x.amin(axes, True), x.amax(axes, True)
    spread, mean = torch.std_mean(x, axes, correction=0, keepdim=True)
    # One feature with far outliers would drown out all the others, so ranges end at three deviations.
    low = torch.where(whole, low, low.maximum(mean - 3 * spread))
    high = torch.where(whole, high, high.minimum(mean + 3 * spread))
    return _as_spec(low, high, whole)


def _as_spec(low: Tensor, high: Tensor, whole: Tensor) -> dict[str, Tensor]:
    """Describe a range for `made_up`. Where `whole` is true, the values are integers."""
    return {"centre": (low + high) / 2, "reach": (high - low) / 2, "whole": whole}


def _made_up_batch(x: Inputs, cluster: np.ndarray | None) -> dict[str, Tensor]:
    """Return random tensors with the names, dtypes and ranges of a batch of `x`."""
    example = tensors_of(typical(x))
    ranges = common_ranges(x, cluster, strict=True)
    row_values = sum(tensor.numel() for tensor in example.values())
    n_rows = int(np.clip(MAX_SAVED_VALUES // row_values, 2, PROBE_ROWS))
    batch = {}
    for name, tensor in example.items():
        spec = _as_spec(*ranges[name], whole=torch.tensor(not tensor.is_floating_point()))
        batch[f"input.{name}"] = made_up(spec, (n_rows, *tensor.shape[1:])).to(tensor.dtype)
    return batch


def _inputs(frozen: Frozen, probe: dict[str, Tensor], n_rows: int, shape: tuple[int, ...]) -> Batch:
    """Return the probe's made-up batch, on the model's device."""
    if layout := frozen.reading.layout:
        batch = Layout.from_json(layout).packed(under("input", probe))
    else:
        batch = made_up(probe, (n_rows, *shape))
    return mapped(batch, lambda tensor: tensor.to(frozen.device or "cpu"))


def _alike(frozen: Frozen, inputs: Batch, expected: Tensor) -> bool:
    """Return whether the scores agree, up to what another device or precision may change."""
    scores = frozen(inputs).cpu()
    if scores.shape != expected.shape:
        return False
    if spec := frozen.spec:  # a small change of a value may be a large one to its user
        if isinstance(spec, Tolerant):
            spec = replace(spec, tolerance=TOLERANCE_SHARE * spec.tolerance).sized(expected.shape[1])
        if not spec.has_margin and spec.differing(spec.decode(scores.to(expected)), expected).any():
            return False
        centre = expected.nan_to_num().mean(0)
        scores, expected = scores - centre, expected - centre
    spread = float(expected[expected.isfinite()].std())
    return torch.allclose(scores.to(expected), expected, atol=0.01 * spread, rtol=0.01, equal_nan=True)


def _weights_digest(frozen: Frozen) -> Tensor:
    return torch.tensor(list(bytes.fromhex(digest_of(*frozen.weights()))), dtype=torch.uint8, device="cpu")
