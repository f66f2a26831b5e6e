"""HyperNEAT evolves a net on 9 x 9 images, and the same CPPN then draws nets for larger ones.

    python finer_resolution.py [SEED ...]

The task is Stanley, D'Ambrosio and Gauci's. An image holds a small box and one three times as wide. The net
has an output for each pixel, and its largest output should lie at the large box's centre.
"""

import sys

import numpy as np
import torch

import neuroevo

SIDE = 9
GENERATIONS = 60


def boxes(count, side, rng):
    """Return `[count, side, side]` images, and the `[count, 2]` centres of their large boxes."""
    small = side // SIDE
    corners = [rng.integers(side - width + 1, size=(4 * count, 2)) for width in (3 * small, small)]
    centres = corners[0] + (3 * small - 1) / 2, corners[1] + (small - 1) / 2
    apart = np.flatnonzero(np.abs(centres[0] - centres[1]).max(1) >= 3 * small)[:count]
    pixels = np.indices((side, side)).transpose(1, 2, 0)
    large, other = (np.abs(pixels - centre[apart, None, None]).max(3) for centre in centres)
    images = (large < 1.5 * small) | (other < 0.5 * small)
    return torch.tensor(images).float(), torch.tensor(centres[0][apart])


def misses(nets, images, centres):
    """Return how far each answer is from the centre along either axis, in widths of the large box."""
    side = images.shape[-1]
    answer = nets(images).argmax(-1)
    return (torch.stack([answer // side, answer % side], -1) - centres).abs().amax(-1) / (side / 3)


def evolve(seed, generations=GENERATIONS):
    designer = neuroevo.HyperNeatDesigner(inputs=[SIDE, SIDE], outputs=[SIDE, SIDE], hidden=0)
    search = neuroevo.Evolution(SIDE**2, SIDE**2, designer, seed=seed, population=50)
    training = boxes(100, SIDE, np.random.default_rng(seed))
    while search.best_loss > 0 and search.generation < generations:
        search.tell(misses(search.ask(), *training).mean(1))
    return search


@torch.no_grad()
def hits(search, side):
    """Return the share of new images on which the answer lies inside the large box, and the net's edges."""
    net = search.population.redrawn(inputs=[side, side], outputs=[side, side])
    fresh = boxes(500, side, np.random.default_rng([1, side]))
    return (misses(net, *fresh) < 0.5).float().mean().item(), net.macs


if __name__ == "__main__":
    for seed in map(int, sys.argv[1:] or [0]):
        search = evolve(seed)
        print(f"Seed {seed}: {search.evaluations:,} evaluations at {SIDE} x {SIDE}.")
        for side in (SIDE, 2 * SIDE, 4 * SIDE):
            share, edges = hits(search, side)
            print(f"  {side} x {side}: {edges:,} edges find the large box in {share:.1%} of fresh images.")
