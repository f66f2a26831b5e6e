"""The featuriser, which turns signals, tokens and batches of several tensors into inputs for evolved nets.

`train/featurizers.py` chooses and fits one.
"""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from neuroevo.core.batches import Batch, n_rows, tensors_of
from neuroevo.core.jit import compiled_module
from neuroevo.core.torch_state import is_traced
from neuroevo.data.lengths import Lengths, at_allowed_width

INSIDE = 1e30  # the cascade's range check passes features up to this size
OUTSIDE = 3e38  # the features of a row that must fail that check, and so go to the fallback
BUCKETS = 2**16  # the hash buckets for single tokens; pairs of tokens get as many again
MATRIX_WIDTH = 512  # for frames up to this width, a matrix product is faster than an FFT in onnxruntime
PAIR_FACTOR = 40_503  # hashes a pair; it is odd, and about BUCKETS divided by the golden ratio


class Features(nn.Module):
    """Turns one tensor of a batch into `[N, *shape]` features. Its `settings` and buffers are saved."""

    shape: tuple[int, ...]
    macs: int

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        self.settings = settings


class Spectrum(Features):
    """Turns `[N, channels, time]` signals into `[N, channels, bands, frames]` log energies.

    Args:
        channels: The channels of a signal.
        time: The samples of a signal.
        width: The samples of one frame. Frames do not overlap.
        n_bands: The number of frequency bands. They are wider at high frequencies.
        floor: Added to each energy before its logarithm is taken.
        kept: If given, only these frames are computed, and the others are zero.
    """

    window: Tensor
    bands: Tensor
    kept: Tensor | None
    places: Tensor  # [kept frames, frames]: a one-hot position for each kept frame

    def __init__(
        self,
        channels: int,
        time: int,
        width: int,
        n_bands: int,
        floor: float,
        kept: Sequence[int] | None = None,
    ) -> None:
        super().__init__(channels=channels, time=time, width=width, n_bands=n_bands, floor=floor, kept=kept)
        self.width = width
        self.floor = floor
        self.frames = time // width
        n_bins = width // 2 + 1
        self.shape = (channels, n_bands, self.frames)
        frame_macs = width * (1 + int(math.log2(width))) + 2 * n_bins * n_bands
        if kept:
            frame_macs += n_bands * self.frames  # to put the frame in its place among the zeros
        self.macs = channels * len(kept or range(self.frames)) * frame_macs
        self.register_buffer("kept", torch.tensor(kept, device="cpu") if kept else None, persistent=False)
        self.register_buffer("places", torch.eye(self.frames, device="cpu")[kept or []], persistent=False)
        # Each band is a triangle. As on the mel scale, they are evenly spaced below the knee and wider above.
        knee = n_bins / 6
        edges = knee * torch.linspace(0, math.log1p((n_bins - 1) / knee), n_bands, device="cpu").expm1()
        above_edge = torch.arange(n_bins, device="cpu") - edges[:-1, None]
        rising = (above_edge / edges.diff()[:, None]).clamp(0, 1)
        ones = torch.ones(1, n_bins, device="cpu")
        bands = -torch.cat([ones, rising, 0 * ones]).diff(dim=0)
        self.register_buffer("bands", bands.repeat_interleave(2, 1), persistent=False)  # real and imaginary
        window = torch.hann_window(width, device="cpu").sqrt()
        self.register_buffer("window", window, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        frames = x[..., : self.frames * self.width].unflatten(2, (self.frames, self.width))
        frames = (frames if self.kept is None else frames.index_select(2, self.kept)) * self.window
        if torch.compiler.is_exporting() and self.width <= MATRIX_WIDTH:
            waves = np.fft.rfft(np.eye(self.width)).view(np.float64)
            spectrum = frames @ torch.from_numpy(waves).to(frames)
        else:
            spectrum = torch.view_as_real(torch.fft.rfft(frames)).flatten(3)
        energy = (F.linear(spectrum * spectrum, self.bands) + self.floor).log().transpose(2, 3)
        return energy if self.kept is None else energy.contiguous() @ self.places


class Bag(Features):
    """Turns `[N, tokens]` ids into `[N, 3 * width + 1]` features, as a bag of tokens and of adjacent pairs.

    Each token and pair is hashed to a row of `table`, so any vocabulary works. The features are the sum, the
    maximum and the minimum of those rows over the text, and the logarithm of its length.

    Args:
        width: The columns of the table, which `train/bag.py` fits to the fallback's scores.
        padding: The token that pads the rows.
        length: The usual number of tokens, from which the cost is estimated.
    """

    table: Tensor  # [2 x BUCKETS, width]

    def __init__(self, width: int, padding: int, length: int) -> None:
        super().__init__(width=width, padding=padding, length=length)
        self.padding = padding
        self.shape = (3 * width + 1,)
        self.macs = 4 * length * width
        self.register_buffer("table", torch.zeros(2 * BUCKETS, width))

    def following(self, tokens: Tensor) -> Tensor:
        """Return the token after each of `[N, tokens]`. The padding follows the last."""
        return F.pad(tokens[:, 1:], (0, 1), value=self.padding)

    def buckets(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Return the buckets of each token and of its pair with the next, and which tokens are real.

        The shapes are `[N, tokens, 2]` and `[N, tokens]`.
        """
        tokens = tokens.flatten(1).long()
        pairs = (tokens * PAIR_FACTOR + self.following(tokens)) % BUCKETS + BUCKETS
        return torch.stack([tokens % BUCKETS, pairs], 2), tokens != self.padding

    def summary(self, table: Tensor, buckets: Tensor, real: Tensor) -> Tensor:
        """Return the features that `table` gives for the results of `buckets`."""
        mask = real.to(table.dtype)[..., None]
        rows = F.embedding(buckets, table).sum(2) * mask
        return torch.cat(
            [rows.sum(1), rows.amax(1).relu(), rows.amin(1).neg().relu(), mask.sum(1).log1p()], 1
        )

    def forward(self, tokens: Tensor) -> Tensor:
        table = self.table
        suits_kernel = table.is_cpu and table.dtype == torch.float32 and not is_traced(tokens)
        if suits_kernel and (kernel := _bag_kernel()):
            ids = tokens.long().contiguous().numpy()
            return torch.from_numpy(kernel.summarise(ids, table.numpy(), self.padding, PAIR_FACTOR))
        return self.summary(table, *self.buckets(tokens))


@cache
def _bag_kernel() -> Any:
    return compiled_module("neuroevo.kernels.bag")


class Moments(Features):
    """The mean and the root mean square of a tensor along its ragged `axes`. Zeros count as padding."""

    def __init__(self, axes: Sequence[int], size: int, macs: int) -> None:
        super().__init__(axes=axes, size=size, macs=macs)
        self.axes = list(axes)
        self.shape = (2 * size,)
        self.macs = macs

    def forward(self, x: Tensor) -> Tensor:
        count = (x != 0).sum(self.axes).clamp(min=1)
        moments = x.sum(self.axes) / count, (x.square().sum(self.axes) / count).sqrt()
        return torch.stack(moments, 1).flatten(1)


class Values(Features):
    """The values as they are or, if `macs` is not 0, an image averaged down to `shape`."""

    def __init__(self, shape: Sequence[int], macs: int) -> None:
        super().__init__(shape=shape, macs=macs)
        self.shape = tuple(shape)
        self.macs = macs

    def forward(self, x: Tensor) -> Tensor:
        return F.adaptive_avg_pool2d(x, (self.shape[1], self.shape[2])) if self.macs else x


# These dtypes mean the same to a model. Its code may treat others, such as uint8 and int64, differently.
SAME_TYPES = {"int32": (torch.int32, torch.int64), "int64": (torch.int32, torch.int64)}
KINDS = {kind.__name__: kind for kind in (Spectrum, Bag, Moments, Values)}


class Featurizer(nn.Module):
    """Turns a batch into float32 `[N, *shape]` features, and marks the rows that stages must not answer.

    A row that fails a check gets OUTSIDE in all its features, and a row that is not finite gets NaN.

    Args:
        parts: The module that reads each tensor of the batch, by the tensor's name. With no parts, only the
            checks remain, and a row that passes them gets a single zero.
        ranges: The lowest and the highest value that each tensor may hold.
        lengths: The lengths and the padding that rows may have.
        dtypes: The dtype that each integer or boolean tensor must have.
    """

    def __init__(
        self,
        parts: Mapping[str, Features],
        ranges: Mapping[str, Sequence[float]],
        lengths: Sequence[Lengths] = (),
        dtypes: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__()
        self.names = list(parts)
        self.parts = nn.ModuleList(parts.values())
        self.ranges = dict(ranges)
        self.lengths = list(lengths)
        self.dtypes = dict(dtypes or {})
        self._accepted = {
            name: SAME_TYPES.get(kind, [getattr(torch, kind)]) for name, kind in self.dtypes.items()
        }
        shapes = [part.shape for part in parts.values()]
        self.shape = shapes[0] if len(shapes) == 1 else (max(sum(map(math.prod, shapes)), 1),)
        self.macs = sum(part.macs for part in parts.values())
        self.zero: Tensor  # it follows `to`, and so shows the module's device and dtype
        self.register_buffer("zero", torch.zeros(1), persistent=False)

    def features(self, batch: Batch) -> Tensor:
        """Return the features of every row, without the checks."""
        tensors = tensors_of(batch)
        zero = self.zero
        if not n_rows(batch) or not self.names:
            return zero.new_zeros(n_rows(batch), *self.shape)
        blocks = [
            part(tensors[name].to(zero.device, None if isinstance(part, Bag) else zero.dtype))
            for name, part in zip(self.names, self.parts, strict=True)
        ]
        features = (
            blocks[0] if len(blocks) == 1 else torch.cat([x.reshape(x.shape[0], -1) for x in blocks], 1)
        )
        return features.reshape(-1, *self.shape).contiguous()

    def forward(self, batch: Batch) -> Tensor:
        """Return the features, in which the rows that fail a check are marked."""
        features = self.features(batch)
        tensors = tensors_of(batch)
        exporting = torch.compiler.is_exporting()
        if not exporting and not features.shape[0]:
            return features
        for name, accepted in self._accepted.items():
            if tensors[name].dtype not in accepted:
                features = torch.full_like(features, OUTSIDE)
        for lengths in self.lengths:
            if exporting or not lengths.admits_all(tensors):
                marks = torch.full_like(self.zero, OUTSIDE)
                features = self._marked(features, lengths.admits(tensors), marks)
        for name, (low, high) in self.ranges.items():
            if exporting or not _within(tensors[name], low, high):
                x = tensors[name].reshape(features.shape[0], -1).to(features)
                # onnxruntime is slow on booleans, and its extremes may skip NaN.
                finite = (x - x).sum(1) == 0
                inside = finite & (x.amin(1) >= low) & (x.amax(1) <= high)
                marks = torch.where(finite, OUTSIDE, torch.nan).to(features)
                features = self._marked(features, inside, marks)
        return features

    def _marked(self, features: Tensor, admitted: Tensor, marks: Tensor) -> Tensor:
        """Replace the features of the rows that are not `admitted` by their `marks`."""
        by_row = (-1, *[1] * len(self.shape))
        return torch.where(admitted.to(features.device).view(by_row), features, marks.view(by_row))

    def for_stages(self, batch: Batch) -> Batch:
        """Return the batch at an allowed width. Rows that pass the checks lose only padding."""
        return at_allowed_width(batch, self.lengths)

    @property
    def frames(self) -> np.ndarray | None:
        """If the features are a single spectrum, the frame that each belongs to. Otherwise None."""
        if [type(part) for part in self.parts] != [Spectrum]:
            return None
        return np.arange(math.prod(self.shape)) % self.shape[-1]

    def making(self, features: np.ndarray) -> "Featurizer":
        """Return a featuriser that computes the features at these indices, and skips others if it can."""
        frames = self.frames
        if frames is None:
            return self
        kept = np.unique(frames[features])
        spectrum: Any = self.parts[0]
        if not 0 < len(kept) < spectrum.frames:
            return self
        return self._with_parts({self.names[0]: Spectrum(**spectrum.settings | {"kept": kept.tolist()})})

    def guard_alone(self) -> "Featurizer":
        """Return a featuriser with the same checks and no features."""
        return self._with_parts({})

    def _with_parts(self, parts: Mapping[str, Features]) -> "Featurizer":
        return Featurizer(parts, self.ranges, self.lengths, self.dtypes).to(self.zero.device)

    def to_json(self) -> dict[str, Any]:
        """Return the settings from which `restored` rebuilds this module, as data that JSON can hold."""
        parts: Any = zip(self.names, self.parts, strict=True)
        specs = {name: {"kind": type(part).__name__, **part.settings} for name, part in parts}
        lengths = [entry._asdict() for entry in self.lengths]
        return {"parts": specs, "ranges": self.ranges, "lengths": lengths, "dtypes": self.dtypes}

    @classmethod
    def restored(cls, data: dict[str, Any], tensors: dict[str, Tensor]) -> "Featurizer":
        """Rebuild a featuriser from the results of `to_json` and `state_dict`."""
        parts = {name: _built(**spec) for name, spec in data["parts"].items()}
        lengths = [Lengths(**entry) for entry in data.get("lengths", ())]
        featurizer = cls(parts, data["ranges"], lengths, data.get("dtypes"))
        featurizer.load_state_dict(tensors)
        return featurizer


def _built(kind: str, **settings: Any) -> Features:
    return KINDS[kind](**settings)


def _within(x: Tensor, low: float, high: float) -> bool:
    smallest, largest = x.aminmax()
    return low <= smallest.item() and largest.item() <= high
