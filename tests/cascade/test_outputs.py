import math

import torch

from neuroevo.cascade.outputs import Classification, Estimate

NAN = math.nan


def test_classification_on_scores_worked_by_hand():
    output = Classification(2)
    outputs = torch.tensor([[3.0, 1, 0], [0, 1, 0.5], [1, 0, 4], [NAN, 0, 0]])  # the last is "don't know"
    assert output.confidence(outputs)[:3].tolist() == [2, 0.5, -3]
    assert output.accepts(outputs, 1).tolist() == [True, False, False, False]
    assert output.accepts(outputs[:2], 0.5) is None
    assert output.accepts(outputs[:2], 0.5, min_margin=0.2).tolist() == [True, False]
    answers = output.answers(outputs[:, :2], outputs.isfinite().all(1))
    assert answers.tolist() == [0, 1, 0, -1]
    assert output.differing(answers, torch.tensor([[1, 0], [1, 0], [NAN, 0], [0, 1]])).tolist() == [
        False,
        True,
        False,
        True,
    ]
    assert Classification(3).confidence_error(outputs[:1], torch.tensor([[2.0, 2.5, 0]])).item() == 2.5


def test_regression_answers_whatever_is_finite():
    output, outputs = Estimate(), torch.tensor([[1.5], [math.inf], [2]])
    accepted = output.accepts(outputs, 100)
    assert accepted.tolist() == [True, False, True] and output.confidence(outputs).isnan().all()
    answers = output.answers(outputs, accepted)
    assert output.differing(answers, torch.tensor([[1.5], [0], [NAN]])).tolist() == [False, True, False]
