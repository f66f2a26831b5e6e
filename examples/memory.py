"""A recurrent controller: push a cart to the origin and stop there, though it never sees its speed.

python memory.py
"""

import numpy as np

import neuroevo


def losses_of(nets, starts):
    """Every net drives one cart from each start, so all arrays are `[nets, carts, 1]`."""
    position = np.tile(starts[:, None], (len(nets), 1, 1))
    speed = np.zeros_like(position)
    losses = 0
    state = None
    for _ in range(50):
        force, state = nets.step(position, state)
        speed += 0.1 * force.clip(-1, 1)
        position += 0.1 * speed
        losses += np.abs(position).mean((1, 2)) / 50
    return losses


rng = np.random.default_rng(0)
for recurrent in (False, True):
    search = neuroevo.Evolution(1, 1, recurrent=recurrent)
    for _ in range(60):
        search.tell(losses_of(search.ask(), rng.uniform(-1, 1, 16)))  # new starts, the same for all nets
    (distance,) = losses_of(neuroevo.PopulationNet([search.best.graph]), np.linspace(-1, 1, 101))
    print(f"recurrent={recurrent}: the mean distance from the origin is {distance:.2f}")
