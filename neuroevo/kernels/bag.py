"""The features of a bag of tokens in one pass, where PyTorch would start two dozen small operations."""

import numpy as np

from neuroevo.nets.caching import cached


@cached
def summarise(tokens: np.ndarray, table: np.ndarray, padding: int, pair_factor: int) -> np.ndarray:
    """Return what `Bag.summary` gives, for int64 `[N, length]` tokens and a `[2 x buckets, width]` table.

    A token's embedding is the sum of two rows of the table: its own, and that of its pair with the next
    token. The result is `[N, 3 x width + 1]`: the sum of the embeddings, the maxima of their positive and
    their negative parts, and the logarithm of one more than the number of tokens.
    """
    n_rows, length = tokens.shape
    n_buckets = len(table) // 2
    width = table.shape[1]
    features = np.zeros((n_rows, 3 * width + 1), np.float32)
    for row in range(n_rows):
        row_features = features[row]
        count = 0
        for place in range(length):
            token = tokens[row, place]
            if token == padding:
                continue
            following = tokens[row, place + 1] if place + 1 < length else padding
            single = token % n_buckets
            pair = (token * pair_factor + following) % n_buckets + n_buckets
            count += 1
            for column in range(width):
                embedding = table[single, column] + table[pair, column]
                row_features[column] += embedding
                row_features[width + column] = max(row_features[width + column], embedding)
                row_features[2 * width + column] = max(row_features[2 * width + column], -embedding)
        row_features[3 * width] = np.log1p(count)
    return features
