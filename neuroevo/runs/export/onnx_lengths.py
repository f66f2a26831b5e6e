"""`Featurizer.for_stages` in ONNX: a stage's model gets only the widths on which it was checked."""

from collections.abc import Mapping

from neuroevo.backends.onnx_builder import Builder
from neuroevo.cascade.signature import Signature


def for_stages(op: Builder, raw: Mapping[str, str], signature: Signature) -> dict[str, str]:
    """Return the raw inputs, cut or padded to a checked width.

    In an export the stages also run on the rows whose answers are vetoed, and must not fail on them.
    """
    resized = dict(raw)
    for lengths in signature.featurizer.lengths if signature.featurizer else ():
        for name, axis in lengths.axes:
            start, end = (-lengths.longest, 2**62) if lengths.pads_left else (0, lengths.longest)
            value = op("Slice", resized[name], [start], [end], [axis])
            if lengths.shortest > 1:
                width = op("Squeeze", op("Shape", value, start=axis, end=axis + 1))
                places = op("Range", 0, op("Max", width, lengths.shortest), 1)
                value = op("Gather", value, op("Min", places, op("Sub", width, 1)), axis=axis)
            resized[name] = value
    return resized
