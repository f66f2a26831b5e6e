"""How an `Encoder` is served on a CPU, and what each of its layers costs there."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from neuroevo.compress.encoders.layers import EncoderLayer
from neuroevo.compress.encoders.model import Encoder
from neuroevo.compress.encoders.recognise import SkipUnreadWork
from neuroevo.compress.fixed_plans import INT8
from neuroevo.compress.job import CompressionJob
from neuroevo.compress.plan import AUTO, Plan, Transform
from neuroevo.compress.transforms.quantise import Quantise
from neuroevo.kernels.encoder_weights import KEEP_STEPS, Dense, Int8Layer, Norm
from neuroevo.runtimes.encoder.support import has_instructions
from neuroevo.runtimes.onnx.options import ENCODER_KERNEL
from neuroevo.runtimes.runtime import NotApplicable
from neuroevo.runtimes.timing import Work

TRIAL_WIDTH = 512  # of the layer on which the kernel is compared with the libraries
TRIAL_NEURONS = 2048
TRIAL_TOKENS = 24  # in each row
MAX_TIMED_ROWS = 4
LIBRARY_EFFICIENCY = 0.7  # OpenVINO runs a whole encoder at about this share of the speed of its products
LOW_PRECISION_GAIN = (
    4  # without the kernel, a served layer is about so many times faster than in the fallback
)
MIN_TOKENS = 6  # in a call. With fewer, the time goes to reading the weights
TOKEN_MACS = 48  # a layer's norms and rounding take as long as so many MACs for each feature of a token
ATTENTION_SLOWNESS = 1.6  # a MAC of attention, with its softmax, takes as long as so many of a dense layer
MERGING_SLOWNESS = 2  # the same for the distances between the tokens
MAX_LEADING = 2  # a layer that keeps no more tokens drops the others, which needs no distances

LayerSeconds = Callable[[Any, Any, Any, Any], Any]


@dataclass(frozen=True)
class QuantiseEncoder(Transform):
    """Rounds an `Encoder` to int8, and cuts it at its exits. The runtime `ENCODER_KERNEL` must follow."""

    only_rounds = True
    precision = "int8"

    def apply(self, model: Encoder, job: CompressionJob, rng: np.random.Generator) -> Any:
        from neuroevo.compress.encoders.graphs import quantised_parts  # onnx is slow to import

        if not kernel_pays(job):
            raise NotApplicable("the kernel for encoders is not the fastest runtime here")
        with job.progress.waiting("Quantising"):
            return quantised_parts(model, job)


WHOLE_ENCODER = Plan(INT8.name, (SkipUnreadWork(), QuantiseEncoder()), ENCODER_KERNEL)


def served(name: str, transforms: Sequence[Transform], job: CompressionJob) -> Plan:
    """Return the plan that serves, in int8, the `Encoder` which these transforms make."""
    if kernel_pays(job):
        return Plan(name, (*transforms, QuantiseEncoder()), ENCODER_KERNEL)
    return Plan(name, (*transforms, Quantise(required=False)))


def kernel_pays(job: CompressionJob) -> bool:
    """Return whether the kernel may be used, and is faster than a library here.

    A library wins on a processor with matrix instructions, such as AMX, which the kernel does not use.
    """
    if job.runtime != AUTO or not has_instructions():
        return False
    in_kernel = _kernel_seconds(job, _blank_layer(TRIAL_WIDTH, 0, 1, TRIAL_NEURONS), TRIAL_TOKENS)
    return in_kernel <= _library_seconds(job) / LIBRARY_EFFICIENCY


def _library_seconds(job: CompressionJob) -> float:
    """Return the measured seconds per row that oneDNN takes for the int8 products of the trial layer."""
    n_rows = min(job.batch_size, MAX_TIMED_ROWS)

    def prepare() -> Work:
        x = torch.ones(n_rows * TRIAL_TOKENS, TRIAL_WIDTH, dtype=torch.int8)
        return partial(torch._int_mm, x, torch.ones(TRIAL_WIDTH, 2 * TRIAL_NEURONS, dtype=torch.int8))

    return job.latency.seconds(f"int8 products of a trial layer, {n_rows} rows", prepare) / n_rows


def layer_seconds(job: CompressionJob, layer: EncoderLayer, n_tokens: int) -> LayerSeconds:
    """Return a function that gives the seconds per row of pruned forms of a layer, as they will be served.

    It takes the heads, the neurons, the tokens that enter and the tokens that are kept, as numbers or arrays.
    Smaller heads count as a share of a head. The whole layer is timed in the kernel on rows of `n_tokens`,
    and that time is scaled by the work. Without the kernel, the fallback's own speed gives the scale.
    """
    width = layer.attention_norm.normalized_shape[0]
    head_size = layer.attention.head_size
    fewest = MIN_TOKENS / job.batch_size

    def work(n_heads: Any, n_neurons: Any, n_entering: Any, n_kept: Any) -> Any:
        inner = n_heads * head_size
        keys_and_values = 2 * inner * width * np.maximum(n_entering, fewest)
        rest = (2 * (inner + n_neurons) + TOKEN_MACS) * width * np.maximum(n_kept, fewest)
        merges = (n_kept < n_entering) & (n_kept > MAX_LEADING)
        rest = rest + merges * width * n_entering * (MERGING_SLOWNESS * n_entering + TOKEN_MACS)
        return keys_and_values + rest + ATTENTION_SLOWNESS * 2 * inner * n_entering * n_kept

    sizes = layer.attention.n_heads, layer.feed_forward.n_neurons
    if kernel_pays(job):
        seconds = _kernel_seconds(job, _blank_layer(width, sizes[0], head_size, sizes[1]), n_tokens)
        per_work = seconds / work(*sizes, n_tokens, n_tokens)
    else:
        per_work = job.row_seconds(job.model) / job.macs / LOW_PRECISION_GAIN
    return lambda *shape: per_work * work(*shape)


def _kernel_seconds(job: CompressionJob, layer: Int8Layer, n_tokens: int) -> float:
    """Return the measured seconds per row of one layer."""
    n_rows = min(job.batch_size, MAX_TIMED_ROWS)

    def prepare() -> Work:
        from neuroevo.kernels.encoder_stack import Stack

        return partial(Stack([layer]).run, np.ones((n_rows, n_tokens, layer.width), np.float32), None)

    shape = f"{layer.n_heads} heads of {layer.head_size} and {layer.n_neurons} neurons"
    key = f"{ENCODER_KERNEL} layer of {shape}, on {[n_rows, n_tokens, layer.width]}"
    return job.latency.seconds(key, prepare) / n_rows


def _blank_layer(width: int, n_heads: int, head_size: int, n_neurons: int) -> Int8Layer:
    """Return a layer of this shape whose weights are zero. The kernel's time does not depend on them."""
    zeros = np.zeros(0)
    inner = n_heads * head_size
    norm = Norm(np.ones(width), zeros, 1.0)
    query, key_value, output, up, down = (
        Dense(zeros, zeros, zeros, np.ones(n_outputs), zeros)
        for n_outputs in (inner, 2 * inner, width, n_neurons, width)
    )
    return Int8Layer(query, key_value, output, norm, up, down, norm, "gelu", head_size, False, 1, KEEP_STEPS)
