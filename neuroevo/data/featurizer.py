"""What the evolved nets read of signals, tokens and batches of several tensors."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from neuroevo.core.batches import Batch, first_of, tensors_of
from neuroevo.core.jit import compiled_module
from neuroevo.core.torch_state import is_traced
from neuroevo.data.layout import with_tensors
from neuroevo.data.lengths import Lengths

INSIDE, OUTSIDE = 1e30, 3e38  # the guard's bound on features, and the features of a row that it must stop
BUCKETS = 2**16  # of single tokens, and again of pairs
MATRIX_WIDTH = 512  # up to frames this wide, onnxruntime multiplies by a matrix faster than it does an FFT
PAIR_FACTOR = 40_503  # odd, and about BUCKETS over the golden ratio


class Features(nn.Module):
    """One tensor of a batch to `[N, *shape]`. Its `settings` and buffers are all that is saved of it."""

    shape: tuple[int, ...]
    macs: int

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        self.settings = settings


class Spectrum(Features):
    """`[N, channels, time]` to the log energy in `[N, channels, bands, frames]`, on a widening scale.

    Only the frames that are `kept` are made, and the others are zero.
    """

    window: Tensor
    bands: Tensor
    kept: Tensor | None
    places: Tensor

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
        self.width, self.floor, self.frames, n_bins = width, floor, time // width, width // 2 + 1
        self.shape = (channels, n_bands, self.frames)
        each = width * (1 + int(math.log2(width))) + 2 * n_bins * n_bands
        self.macs = channels * (len(kept) * (each + n_bands * self.frames) if kept else self.frames * each)
        self.register_buffer("kept", torch.tensor(kept, device="cpu") if kept else None, persistent=False)
        self.register_buffer("places", torch.eye(self.frames, device="cpu")[kept or []], persistent=False)
        # Triangles that are even at low frequencies and widen above, like the mel scale.
        knee = n_bins / 6
        edges = knee * torch.linspace(0, math.log1p((n_bins - 1) / knee), n_bands, device="cpu").expm1()
        place = torch.stack([edges[:-1], edges[1:]])[..., None] - torch.arange(n_bins, device="cpu")
        rising = (-place[0] / edges.diff()[:, None]).clamp(0, 1)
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
    """Tokens to the sum, the most and the least of what each token and each pair says, and their count.

    Its `table` is fitted to the fallback's scores, on the tokens and pairs that many rows hold. Tokens are
    hashed, so any vocabulary will do.
    """

    table: Tensor  # [2 x BUCKETS, width]

    def __init__(self, width: int, padding: int, length: int) -> None:
        super().__init__(width=width, padding=padding, length=length)
        self.padding, self.shape, self.macs = padding, (3 * width + 1,), 4 * length * width
        self.register_buffer("table", torch.zeros(2 * BUCKETS, width))

    def following(self, tokens: Tensor) -> Tensor:
        """Return the token after each of `[N, tokens]`. The padding follows the last."""
        return F.pad(tokens[:, 1:], (0, 1), value=self.padding)

    def buckets(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """`[N, tokens, 2]`: those of each token and of its pair with the next; and whether each counts."""
        tokens = tokens.flatten(1).long()
        pairs = (tokens * PAIR_FACTOR + self.following(tokens)) % BUCKETS + BUCKETS
        return torch.stack([tokens % BUCKETS, pairs], 2), tokens != self.padding

    def summary(self, table: Tensor, buckets: Tensor, real: Tensor) -> Tensor:
        counted = real.to(table.dtype)[..., None]
        said, count = F.embedding(buckets, table).sum(2) * counted, counted.sum(1)
        return torch.cat([said.sum(1), said.amax(1).relu(), said.amin(1).neg().relu(), count.log1p()], 1)

    def forward(self, tokens: Tensor) -> Tensor:
        table = self.table
        if (
            table.is_cpu
            and table.dtype == torch.float32
            and not is_traced(tokens)
            and (kernel := _bag_kernel())
        ):
            ids = tokens.long().contiguous().numpy()
            return torch.from_numpy(kernel.summarise(ids, table.numpy(), self.padding, PAIR_FACTOR))
        return self.summary(table, *self.buckets(tokens))


@cache
def _bag_kernel() -> Any:
    return compiled_module("neuroevo.kernels.bag")


class Moments(Features):
    """The mean and the root mean square along the `axes` on which rows differ. Zeros count as padding."""

    def __init__(self, axes: Sequence[int], size: int, macs: int) -> None:
        super().__init__(axes=axes, size=size, macs=macs)
        self.axes, self.shape, self.macs = list(axes), (2 * size,), macs

    def forward(self, x: Tensor) -> Tensor:
        count = (x != 0).sum(self.axes).clamp(min=1)
        moments = x.sum(self.axes) / count, (x.square().sum(self.axes) / count).sqrt()
        return torch.stack(moments, 1).flatten(1)


class Values(Features):
    """The values as they are or, of a large image, the means of `shape` windows."""

    def __init__(self, shape: Sequence[int], macs: int) -> None:
        super().__init__(shape=shape, macs=macs)
        self.shape, self.macs = tuple(shape), macs

    def forward(self, x: Tensor) -> Tensor:
        return F.adaptive_avg_pool2d(x, (self.shape[1], self.shape[2])) if self.macs else x


# The types that mean the same to a model. Between others, such as uint8 and int64, its code may branch.
SAME_TYPES = {"int32": (torch.int32, torch.int64), "int64": (torch.int32, torch.int64)}
KINDS = {kind.__name__: kind for kind in (Spectrum, Bag, Moments, Values)}


class Featurizer(nn.Module):
    """A batch to float32 `[N, *shape]`, by `parts` that each read the tensor of their name.

    It also checks that a row is like those that the stages were checked on. A row with a value outside
    `ranges`, a length outside `lengths` or an integer type other than `dtypes` gets the features OUTSIDE, and
    one that is not finite gets NaN. With no parts, that is all it does, and other rows get one zero.
    """

    def __init__(
        self,
        parts: Mapping[str, Features],
        ranges: Mapping[str, Sequence[float]],
        lengths: Sequence[Lengths] = (),
        dtypes: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__()
        self.names, self.ranges = list(parts), dict(ranges)
        self.lengths, self.dtypes = list(lengths), dict(dtypes or {})
        self._accepted = {
            name: SAME_TYPES.get(own, [getattr(torch, own)]) for name, own in self.dtypes.items()
        }
        self.parts = nn.ModuleList(parts.values())
        shapes = [part.shape for part in parts.values()]
        self.shape = shapes[0] if len(shapes) == 1 else (max(sum(map(math.prod, shapes)), 1),)
        self.macs = sum(part.macs for part in parts.values())
        self.register_buffer("zero", torch.zeros(1), persistent=False)
        self.zero: Tensor

    def features(self, batch: Batch) -> Tensor:
        """Return the features of every row, without the checks."""
        tensors, zero = tensors_of(batch), self.zero
        if not first_of(batch).shape[0] or not self.names:
            return zero.new_zeros(first_of(batch).shape[0], *self.shape)
        made = [
            part(tensors[name].to(zero.device, None if isinstance(part, Bag) else zero.dtype))
            for name, part in zip(self.names, self.parts, strict=True)
        ]
        features = (
            made[0] if len(made) == 1 else torch.cat([own.reshape(own.shape[0], -1) for own in made], 1)
        )
        return features.reshape(-1, *self.shape).contiguous()

    def forward(self, batch: Batch) -> Tensor:
        features, tensors = self.features(batch), tensors_of(batch)
        exporting = torch.compiler.is_exporting()
        if not exporting and not features.shape[0]:
            return features
        for name, accepted in self._accepted.items():
            if tensors[name].dtype not in accepted:
                features = torch.full_like(features, OUTSIDE)
        for lengths in self.lengths:
            if exporting or not lengths.admits_all(tensors):
                features = self._stopping(
                    features, lengths.admits(tensors), torch.full_like(self.zero, OUTSIDE)
                )
        for name, (low, high) in self.ranges.items():
            if exporting or not _within(tensors[name], low, high):
                x = tensors[name].reshape(features.shape[0], -1).to(features)
                # onnxruntime is slow on booleans, and its extremes may skip NaN.
                finite = (x - x).sum(1) == 0
                inside = finite & (x.amin(1) >= low) & (x.amax(1) <= high)
                features = self._stopping(
                    features, inside, torch.where(finite, OUTSIDE, torch.nan).to(features)
                )
        return features

    def _stopping(self, features: Tensor, admitted: Tensor, marks: Tensor) -> Tensor:
        """The features, with their `marks` in the rows that are not `admitted`."""
        by_row = (-1, *[1] * len(self.shape))
        return torch.where(admitted.to(features.device).view(by_row), features, marks.view(by_row))

    def for_stages(self, batch: Batch) -> Batch:
        """Return the batch at a width that was checked. Rows that pass the checks lose only padding."""
        tensors = given = tensors_of(batch)
        for lengths in self.lengths:
            if not lengths.shortest <= lengths.width(tensors) <= lengths.longest:
                tensors = lengths.resized(tensors)
        return batch if tensors is given else with_tensors(batch, tensors)

    @property
    def frames(self) -> np.ndarray | None:
        """Of a single spectrum: the frame of each feature."""
        if [type(part) for part in self.parts] != [Spectrum]:
            return None
        return np.arange(math.prod(self.shape)) % self.shape[-1]

    def making(self, features: np.ndarray) -> "Featurizer":
        """One that spends less on the other features, if it can."""
        if (frames := self.frames) is None or not 0 < len(kept := np.unique(frames[features])) <= frames[-1]:
            return self
        spectrum: Any = self.parts[0]
        narrow = Spectrum(**spectrum.settings | {"kept": kept.tolist()})
        return self._with_parts({self.names[0]: narrow})

    def guard_alone(self) -> "Featurizer":
        return self._with_parts({})

    def _with_parts(self, parts: Mapping[str, Features]) -> "Featurizer":
        return Featurizer(parts, self.ranges, self.lengths, self.dtypes).to(self.zero.device)

    def to_json(self) -> dict[str, Any]:
        parts: Any = zip(self.names, self.parts, strict=True)
        specs = {name: {"kind": type(part).__name__, **part.settings} for name, part in parts}
        lengths = [own._asdict() for own in self.lengths]
        return {"parts": specs, "ranges": self.ranges, "lengths": lengths, "dtypes": self.dtypes}

    @classmethod
    def restored(cls, data: dict[str, Any], tensors: dict[str, Tensor]) -> "Featurizer":
        parts = {name: _built(**spec) for name, spec in data["parts"].items()}
        lengths = [Lengths(**own) for own in data.get("lengths", ())]
        featurizer = cls(parts, data["ranges"], lengths, data.get("dtypes"))
        featurizer.load_state_dict(tensors)
        return featurizer


def _built(kind: str, **settings: Any) -> Features:
    return KINDS[kind](**settings)


def _within(x: Tensor, low: float, high: float) -> bool:
    least, most = x.aminmax()
    return low <= least.item() and most.item() <= high
