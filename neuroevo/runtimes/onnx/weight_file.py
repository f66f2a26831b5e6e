"""One file for the weights of several ONNX graphs, which refer to it as their external data."""

import hashlib
import math
import mmap
from pathlib import Path
from typing import BinaryIO

import numpy as np
from onnx import ModelProto, TensorProto, external_data_helper, helper

NAME = "weights.bin"  # in the folder of the graphs
MIN_BYTES = 1024  # smaller tensors stay in their graph, where the runtimes look for shapes and axes
ALIGNMENT = 64  # a cache line


class WeightWriter:
    """Moves the weights of graphs into a file. Equal tensors are written once, whichever graphs have them."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._offsets: dict[bytes, int] = {}  # by the digest of the tensor

    def take_from(self, model: ModelProto) -> None:
        """Replace the large tensors of `model` with references to the file."""
        for tensor in model.graph.initializer:
            if len(content := tensor.raw_data) < MIN_BYTES:
                continue
            if (digest := hashlib.sha256(content).digest()) not in self._offsets:
                self._offsets[digest] = self._file.tell()
                self._file.write(content)
                self._file.write(bytes(-len(content) % ALIGNMENT))
            external_data_helper.set_external_data(tensor, NAME, self._offsets[digest], len(content))
            tensor.ClearField("raw_data")


class WeightFile:
    """Maps that file into memory. A page is read when it is first used, and processes share it."""

    def __init__(self, folder: Path) -> None:
        with (folder / NAME).open("rb") as file:
            # Nothing writes to the arrays, but numba would compile each kernel again for read-only ones.
            self._memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)

    def array(self, tensor: TensorProto) -> np.ndarray:
        """Return the values of a tensor that `WeightWriter` has taken, without copying them."""
        offset = external_data_helper.ExternalDataInfo(tensor).offset or 0
        dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
        return np.frombuffer(self._memory, dtype, math.prod(tensor.dims), offset).reshape(tensor.dims)

    def release(self) -> None:
        """Give back the pages that have been read, such as those that a kernel has copied for itself."""
        if hasattr(mmap, "MADV_DONTNEED"):  # Windows lacks it
            self._memory.madvise(mmap.MADV_DONTNEED)
