"""Distilling a sparse ReLU net on the CPU: many AdamW steps in one call.

A step of a net with a few thousand edges takes less time than PyTorch needs to start it. Values have slots,
as in a program: the inputs that are read, and then the nodes in their order. Rows stand in 64 lanes.
"""

import math
from typing import Any

import numpy as np

from neuroevo.kernels.cpu_nodes import RELU
from neuroevo.nets.activations import code_of
from neuroevo.nets.caching import cached
from neuroevo.nets.lanes import inner, load, multiply_add, operate, pointer, spread, store, total_of, zeros

ROWS, STEP = 64, code_of("step")
TINY = np.float32(1e-30)  # moments are kept above the subnormal numbers, which are slow


@cached
def descend(
    net: Any,
    numbers: np.ndarray,
    x: np.ndarray,
    taught: np.ndarray,
    batches: np.ndarray,
    rates: np.ndarray,
    settings: tuple[float, float, float, float],
    sums: np.ndarray,
) -> None:
    """One step on `numbers`, the weights and then the biases, for each of `rates`.

    `x` is `[tiles, inputs, ROWS]` in bfloat16's bits, and `taught` the teacher's softened probabilities,
    `[tiles, classes, ROWS]`. `batches` is `[steps, tiles of a step]`. Unless `sums` is empty, its three rows
    gain each slot's squared gradients, values and squared values.
    """
    temperature, decay, beta1, beta2 = settings
    n_inputs, n_values = len(net.read), ROWS * (len(net.read) + len(net.rectified))
    memory = np.zeros(2 * n_values + 16, np.float32)
    memory = memory[-np.int64(memory.ctypes.data) % 64 // 4 :]  # a slot then fills whole cache lines
    values, deltas = memory[:n_values].reshape(-1, ROWS), memory[n_values : 2 * n_values].reshape(-1, ROWS)
    bits, scratch = memory[:n_values].view(np.uint32).reshape(-1, ROWS), np.empty(ROWS, np.float32)
    value, delta = pointer(values.ctypes.data, np.float32), pointer(deltas.ctypes.data, np.float32)
    gradient, first, second = np.zeros_like(numbers), np.zeros_like(numbers), np.zeros_like(numbers)
    for step, rate in enumerate(rates):
        for tile in batches[step]:
            for slot in range(n_inputs):
                for lane in range(ROWS):
                    bits[slot, lane] = np.uint32(x[tile, net.read[slot], lane]) << 16
            _forward(net, numbers, value, zeros(ROWS))
            _softmax_gradient(net.outputs, values, taught[tile], np.float32(temperature), scratch, deltas)
            _backward(net, numbers, value, delta, gradient, zeros(ROWS))
            if sums.size:
                _add_moments(value, delta, sums, zeros(ROWS))
        stride = rate / (1 - beta1 ** (step + 1))
        unbiased, kept = 1 / (1 - beta2 ** (step + 1)), 1 - rate * decay
        factors = np.array([1 / (ROWS * batches.shape[1]), beta1, beta2, stride, unbiased, kept], np.float32)
        _adamw(numbers, gradient, first, second, factors)


@inner
def _forward(net: Any, numbers: np.ndarray, value: Any, like: Any) -> None:
    n_inputs, n_edges, source = len(net.read), len(net.source), net.source
    for node in range(len(net.rectified)):
        edge, end = net.first_entering[node], net.first_entering[node + 1]
        even, odd = spread(numbers[n_edges + node], like), like  # two sums hide each addition's delay
        while edge + 1 < end:
            even = multiply_add(spread(numbers[edge], like), load(value, ROWS * source[edge], like), even)
            odd = multiply_add(
                spread(numbers[edge + 1], like), load(value, ROWS * source[edge + 1], like), odd
            )
            edge += 2
        if edge < end:
            even = multiply_add(spread(numbers[edge], like), load(value, ROWS * source[edge], like), even)
        total = multiply_add(spread(np.float32(1), like), odd, even)
        store(value, ROWS * (n_inputs + node), operate(RELU, total, total) if net.rectified[node] else total)


@inner
def _softmax_gradient(
    outputs: np.ndarray, values: Any, taught: Any, temperature: Any, scratch: np.ndarray, deltas: Any
) -> None:
    scratch[:] = -np.inf
    for slot in outputs:
        for lane in range(ROWS):
            scratch[lane] = max(scratch[lane], values[slot, lane])
    for slot in outputs:
        for lane in range(ROWS):
            deltas[slot, lane] = math.exp(
                max((values[slot, lane] - scratch[lane]) / temperature, np.float32(-30))
            )
    scratch[:] = 0
    for slot in outputs:
        for lane in range(ROWS):
            scratch[lane] += deltas[slot, lane]
    for label, slot in enumerate(outputs):
        for lane in range(ROWS):
            deltas[slot, lane] = deltas[slot, lane] / scratch[lane] - taught[label, lane]


@inner
def _backward(net: Any, numbers: np.ndarray, value: Any, delta: Any, gradient: np.ndarray, like: Any) -> None:
    """One pass over the edges that leave a slot gives both their gradients and the slot's."""
    n_inputs, n_edges = len(net.read), len(net.source)
    for slot in range(n_inputs + len(net.rectified) - 1, -1, -1):
        own, total = load(value, ROWS * slot, like), like
        for place in range(net.first_leaving[slot], net.first_leaving[slot + 1]):
            edge, arriving = net.leaving[place], load(delta, ROWS * net.leaving_target[place], like)
            total = multiply_add(spread(numbers[edge], like), arriving, total)
            gradient[edge] += total_of(multiply_add(own, arriving, like))
        if slot >= n_inputs:
            if net.rectified[slot - n_inputs]:
                store(delta, ROWS * slot, multiply_add(operate(STEP, own, own), total, like))
            gradient[n_edges + slot - n_inputs] += total_of(load(delta, ROWS * slot, like))


@inner
def _add_moments(value: Any, delta: Any, sums: np.ndarray, like: Any) -> None:
    for slot in range(sums.shape[1]):
        own, felt = load(value, ROWS * slot, like), load(delta, ROWS * slot, like)
        sums[0, slot] += total_of(multiply_add(felt, felt, like))
        sums[1, slot] += total_of(own)
        sums[2, slot] += total_of(multiply_add(own, own, like))


@inner
def _adamw(numbers: np.ndarray, gradient: np.ndarray, first: Any, second: Any, factors: np.ndarray) -> None:
    share, beta1, beta2, stride, unbiased, kept = factors
    zero, one, epsilon = np.float32(0), np.float32(1), np.float32(1e-8)
    for place in range(len(numbers)):
        slope, gradient[place] = share * gradient[place], zero
        mean = beta1 * first[place] + (one - beta1) * slope
        first[place] = mean if abs(mean) > TINY else zero
        second[place] = beta2 * second[place] + (one - beta2) * slope * slope + TINY
        number = kept * numbers[place] - stride * mean / (np.sqrt(unbiased * second[place]) + epsilon)
        numbers[place] = number if abs(number) > TINY or number != number else zero
