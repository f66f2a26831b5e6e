"""The choice of the best net. Here a net is one weight, which is also its true loss."""

import numpy as np

from neuroevo import Graph, GraphBatch
from neuroevo.evolve.contest import Contest


def play(contest, qualities, luck=lambda count: 0):
    members = GraphBatch.of([Graph.from_edges(1, 1, [0], [1], [quality]) for quality in qualities])
    graphs = members.followed_by(contest.entries(members, None))
    contest.update(graphs, graphs.weight.astype(float) + luck(len(graphs)))
    return contest.best.weight[0]


def test_without_noise_the_lowest_loss_wins_at_once():
    contest = Contest(Graph)
    assert [play(contest, quality) for quality in ([5, 4], [6, 7], [9, 3], [3.5, 8])] == [4, 4, 3, 3]


def test_one_stroke_of_luck_does_not_unseat_a_proven_net_but_a_better_net_does():
    rng, contest = np.random.default_rng(0), Contest(Graph)

    def noise(count):
        return rng.normal(0, 0.1, count)

    assert [play(contest, [1, 5], noise) for _ in range(10)] == [1] * 10
    assert play(contest, [2, 5], lambda count: noise(count) - 100 * (np.arange(count) == 1)) == 1
    assert [play(contest, [2, 5], noise) for _ in range(10)] == [1] * 10
    assert [play(contest, [0, 5], noise) for _ in range(10)][-1] == 0
