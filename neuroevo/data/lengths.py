"""The row lengths and the padding on which the stages were certified. Other rows go to the fallback."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from neuroevo.core.batches import Array, Batch, tensors_of
from neuroevo.data.layout import with_tensors


class Lengths(NamedTuple):
    """The allowed lengths of some axes of a batch that are always equally long, such as ids and mask.

    A row's *length* leaves out its padding, and a batch's *width* includes it. Run folders store these
    fields.
    """

    axes: Sequence[tuple[str, int]]  # each is a tensor's name and an axis of it
    shortest: int
    longest: int
    # The tensors that show where each row ends, such as a mask: each one's name, and the value that pads it.
    # Without any, every row's length is the width of its batch.
    padding: Mapping[str, float]
    pads_left: bool = False

    def width(self, tensors: Mapping[str, Array]) -> int:
        """Return the size of these axes in the batch with these `tensors`."""
        name, axis = self.axes[0]
        return tensors[name].shape[axis]

    def real(self, tensors: Mapping[str, Array], name: str) -> Array:
        """Return `[N, width]` booleans: where the tensor of this name holds something other than padding."""
        real = tensors[name] != self.padding[name]
        if real.ndim == 2:
            return real
        return real.movedim(dict(self.axes)[name], 1).flatten(2).any(2)

    def pattern(self, lengths: Array, width: int) -> Array:
        """Return what `real` gives for rows of these `[N]` lengths that are padded as in training."""
        import torch  # a bundle only resizes, and has no PyTorch

        positions = torch.arange(width, device=lengths.device)
        return positions >= width - lengths[:, None] if self.pads_left else positions < lengths[:, None]

    def admits(self, tensors: Mapping[str, Array]) -> Array:
        """Return `[N]` booleans: whether each row has an allowed length, and is padded as in training."""
        first = tensors[self.axes[0][0]]
        width = self.width(tensors)
        masks = [self.real(tensors, name) for name in self.padding]
        lengths = masks[0].sum(1) if masks else first.new_full(first.shape[:1], width, dtype=int)
        admitted = (lengths >= self.shortest) & (lengths <= self.longest)
        for mask in masks:
            admitted = admitted & ((mask != self.pattern(lengths, width)).sum(1) == 0)
        return admitted

    def admits_all(self, tensors: Mapping[str, Array]) -> bool:
        """Return True if a quick test shows that `admits` holds for every row. False proves nothing."""
        if not self.shortest <= self.width(tensors) <= self.longest:
            return False
        masks = []
        for name, value in self.padding.items():
            tensor = tensors[name]
            if tensor.is_floating_point() or tensor.ndim != 2 or not tensor.is_cpu:
                return False
            masks.append(tensor.numpy() != value)  # NumPy starts an operation in a third of PyTorch's time
        distinct_masks = {mask.tobytes() for mask in masks}
        if len(distinct_masks) != 1:
            return not distinct_masks
        if b"\0" not in distinct_masks.pop():  # no row is padded
            return True
        real = masks[0][:, ::-1] if self.pads_left else masks[0]
        return bool(real[:, self.shortest - 1].all() and not (real[:, 1:] > real[:, :-1]).any())

    def resized(self, tensors: Mapping[str, Array]) -> dict[str, Array]:
        """Cut or pad the tensors to an allowed width. Rows that `admits` accepts lose only padding."""
        width = self.width(tensors)
        start = max(width - self.longest, 0) if self.pads_left else 0
        positions = np.arange(start, start + np.clip(width, self.shortest, self.longest)).clip(max=width - 1)
        resized = dict(tensors)
        for name, axis in self.axes:
            resized[name] = resized[name][(*[slice(None)] * axis, positions)]
        return resized


def at_allowed_width(batch: Batch, all_lengths: Sequence[Lengths]) -> Batch:
    """Return the batch as the stages get it. Rows that pass the checks lose only padding."""
    tensors = given = tensors_of(batch)
    for lengths in all_lengths:
        if not lengths.shortest <= lengths.width(tensors) <= lengths.longest:
            tensors = lengths.resized(tensors)
    return batch if tensors is given else with_tensors(batch, tensors)
