"""Distilling a sparse ReLU net on the CPU, with many AdamW steps in one compiled call.

For a net of a few thousand edges, a step takes less time than PyTorch needs to start it. Each value has a
slot: first the inputs that are read, and then the nodes in order. A slot holds `ROWS` rows in SIMD lanes.
"""

import math
from typing import Any

import numpy as np

from neuroevo.kernels.cpu_nodes import RELU
from neuroevo.nets.activation_codes import code_of
from neuroevo.nets.caching import cached
from neuroevo.nets.lanes import inner, load, multiply_add, operate, pointer, spread, store, total_of, zeros

ROWS = 64
STEP = code_of("step")
TINY = np.float32(1e-30)  # moments are kept above the subnormal numbers, which are slow


@cached
def descend(
    net: Any,
    numbers: np.ndarray,
    x: np.ndarray,
    targets: np.ndarray,
    batches: np.ndarray,
    rates: np.ndarray,
    settings: tuple[float, float, float, float],
    sums: np.ndarray,
) -> None:
    """Train `numbers` in place, on the cross-entropy against a teacher's probabilities.

    Args:
        net: the topology, as tables of the edges that enter and leave each slot.
        numbers: the weights, and then the biases.
        x: `[tiles, inputs, ROWS]`, the bits of bfloat16 values.
        targets: `[tiles, classes, ROWS]`, the teacher's probabilities at the same temperature.
        batches: `[steps, tiles of a step]`, positions in `x`.
        rates: `[steps]`, the learning rates.
        settings: the softmax temperature, the weight decay, and AdamW's two betas.
        sums: empty, or `[3, slots]`, to which each slot's squared gradients, values and squared values are
            added.
    """
    temperature, decay, beta1, beta2 = settings
    n_inputs = len(net.read)
    n_values = ROWS * (len(net.read) + len(net.rectified))
    memory = np.zeros(2 * n_values + 16, np.float32)
    memory = memory[-np.int64(memory.ctypes.data) % 64 // 4 :]  # a slot then fills whole cache lines
    values = memory[:n_values].reshape(-1, ROWS)
    deltas = memory[n_values : 2 * n_values].reshape(-1, ROWS)
    bits = memory[:n_values].view(np.uint32).reshape(-1, ROWS)
    scratch = np.empty(ROWS, np.float32)
    value, delta = pointer(values.ctypes.data, np.float32), pointer(deltas.ctypes.data, np.float32)
    gradient, first, second = np.zeros_like(numbers), np.zeros_like(numbers), np.zeros_like(numbers)
    for step, rate in enumerate(rates):
        for tile in batches[step]:
            for slot in range(n_inputs):
                for lane in range(ROWS):
                    bits[slot, lane] = np.uint32(x[tile, net.read[slot], lane]) << 16
            _forward(net, numbers, value, zeros(ROWS))
            _softmax_gradient(net.outputs, values, targets[tile], np.float32(temperature), scratch, deltas)
            _backward(net, numbers, value, delta, gradient, zeros(ROWS))
            if sums.size:
                _add_moments(value, delta, sums, zeros(ROWS))
        step_size = rate / (1 - beta1 ** (step + 1))
        unbiased = 1 / (1 - beta2 ** (step + 1))
        kept = 1 - rate * decay
        share = 1 / (ROWS * batches.shape[1])
        factors = np.array([share, beta1, beta2, step_size, unbiased, kept], np.float32)
        _adamw(numbers, gradient, first, second, factors)


@inner
def _forward(net: Any, numbers: np.ndarray, value: Any, like: Any) -> None:
    n_inputs = len(net.read)
    n_edges = len(net.source)
    source = net.source
    for node in range(len(net.rectified)):
        edge = net.first_entering[node]
        end = net.first_entering[node + 1]
        # Two independent sums hide the latency of each addition.
        even = spread(numbers[n_edges + node], like)
        odd = like
        while edge + 1 < end:
            even = multiply_add(spread(numbers[edge], like), load(value, ROWS * source[edge], like), even)
            second = load(value, ROWS * source[edge + 1], like)
            odd = multiply_add(spread(numbers[edge + 1], like), second, odd)
            edge += 2
        if edge < end:
            even = multiply_add(spread(numbers[edge], like), load(value, ROWS * source[edge], like), even)
        total = multiply_add(spread(np.float32(1), like), odd, even)
        store(value, ROWS * (n_inputs + node), operate(RELU, total, total) if net.rectified[node] else total)


@inner
def _softmax_gradient(
    outputs: np.ndarray, values: Any, targets: Any, temperature: Any, scratch: np.ndarray, deltas: Any
) -> None:
    """Write the softmax of the outputs, minus the targets, to the outputs' rows of `deltas`."""
    scratch[:] = -np.inf
    for slot in outputs:
        for lane in range(ROWS):
            scratch[lane] = max(scratch[lane], values[slot, lane])
    for slot in outputs:
        for lane in range(ROWS):
            logit = (values[slot, lane] - scratch[lane]) / temperature
            deltas[slot, lane] = math.exp(max(logit, np.float32(-30)))
    scratch[:] = 0
    for slot in outputs:
        for lane in range(ROWS):
            scratch[lane] += deltas[slot, lane]
    for label, slot in enumerate(outputs):
        for lane in range(ROWS):
            deltas[slot, lane] = deltas[slot, lane] / scratch[lane] - targets[label, lane]


@inner
def _backward(net: Any, numbers: np.ndarray, value: Any, delta: Any, gradient: np.ndarray, like: Any) -> None:
    """Backpropagate. One pass over the edges that leave a slot gives their gradients and the slot's."""
    n_inputs, n_edges = len(net.read), len(net.source)
    for slot in range(n_inputs + len(net.rectified) - 1, -1, -1):
        activation = load(value, ROWS * slot, like)
        total = like
        for place in range(net.first_leaving[slot], net.first_leaving[slot + 1]):
            edge = net.leaving[place]
            arriving = load(delta, ROWS * net.leaving_target[place], like)
            total = multiply_add(spread(numbers[edge], like), arriving, total)
            gradient[edge] += total_of(multiply_add(activation, arriving, like))
        if slot >= n_inputs:
            if net.rectified[slot - n_inputs]:
                store(delta, ROWS * slot, multiply_add(operate(STEP, activation, activation), total, like))
            gradient[n_edges + slot - n_inputs] += total_of(load(delta, ROWS * slot, like))


@inner
def _add_moments(value: Any, delta: Any, sums: np.ndarray, like: Any) -> None:
    for slot in range(sums.shape[1]):
        activation, slopes = load(value, ROWS * slot, like), load(delta, ROWS * slot, like)
        sums[0, slot] += total_of(multiply_add(slopes, slopes, like))
        sums[1, slot] += total_of(activation)
        sums[2, slot] += total_of(multiply_add(activation, activation, like))


@inner
def _adamw(numbers: np.ndarray, gradient: np.ndarray, first: Any, second: Any, factors: np.ndarray) -> None:
    """Take one AdamW step, and reset `gradient` to zero."""
    share, beta1, beta2, step_size, unbiased, kept = factors
    zero = np.float32(0)
    unit = np.float32(1)
    epsilon = np.float32(1e-8)
    for place in range(len(numbers)):
        slope = share * gradient[place]
        gradient[place] = zero
        mean = beta1 * first[place] + (unit - beta1) * slope
        first[place] = mean if abs(mean) > TINY else zero
        second[place] = beta2 * second[place] + (unit - beta2) * slope * slope + TINY
        number = kept * numbers[place] - step_size * mean / (np.sqrt(unbiased * second[place]) + epsilon)
        numbers[place] = number if abs(number) > TINY or number != number else zero
