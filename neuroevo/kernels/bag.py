"""A bag of tokens in one pass. In PyTorch it takes two dozen operations, which cost more than their work."""

import numpy as np

from neuroevo.nets.caching import cached


@cached
def summarise(tokens: np.ndarray, table: np.ndarray, padding: int, pair_factor: int) -> np.ndarray:
    """Return what `Bag.summary` gives for int64 `[N, length]` tokens and a `[2 x buckets, width]` table."""
    n_rows, length = tokens.shape
    n_buckets, width = len(table) // 2, table.shape[1]
    features = np.zeros((n_rows, 3 * width + 1), np.float32)
    for row in range(n_rows):
        own, count = features[row], 0
        for place in range(length):
            token = tokens[row, place]
            if token == padding:
                continue
            following = tokens[row, place + 1] if place + 1 < length else padding
            single = token % n_buckets
            pair = (token * pair_factor + following) % n_buckets + n_buckets
            count += 1
            for column in range(width):
                said = table[single, column] + table[pair, column]
                own[column] += said
                own[width + column] = max(own[width + column], said)
                own[2 * width + column] = max(own[2 * width + column], -said)
        own[3 * width] = np.log1p(count)
    return features
