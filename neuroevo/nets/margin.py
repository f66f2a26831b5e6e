"""The margin, which measures how confident a classifier is, and quick ways to read scores."""

import torch
from torch import Tensor

# One call of `topk` is quicker than comparing column by column if there are few scores, or many classes.
FEW_SCORES = 8192
MANY_CLASSES = 64


def top_two(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Return the largest and the second largest score along the last axis. On a tie they are equal."""
    if scores.shape[-1] > (1 if scores.numel() <= FEW_SCORES else MANY_CLASSES):
        first, second = scores.topk(2).values.unbind(-1)
        return first, second
    first, *others = scores.unbind(-1)
    second = torch.full_like(first, -torch.inf)
    for column in others:
        second = torch.maximum(second, torch.minimum(first, column))
        first = torch.maximum(first, column)
    return first, second


def score_of(outputs: Tensor, labels: Tensor) -> Tensor:
    """Return `[P, N]`: each net's output for each row's label, from `[P, N, outputs]` and `[N]` labels."""
    places = torch.arange(len(labels), device=labels.device).add_(labels, alpha=len(labels))
    return outputs.transpose(1, 2).flatten(1).index_select(1, places)  # several times as fast as gather


def margin(outputs: Tensor, n_classes: int) -> Tensor:
    """The top class's output minus the larger of the runner-up's and "don't know".

    `outputs` is `[..., n_classes]`, or has one more column for "don't know".
    """
    if outputs.shape[-1] == n_classes:
        return torch.sub(*top_two(outputs))
    best, rival = top_two(outputs[..., :n_classes])
    return best - torch.maximum(rival, outputs[..., n_classes])
