"""Rebuilding users' transformers, and what the rebuilt layers compute."""

import pytest
import torch

from neuroevo.compress.encoders.recognise import recognised
from neuroevo.data.log import collated
from neuroevo.runtimes.onnx.trace import Trace
from neuroevo.runtimes.runtime import NotApplicable

TEXT = ["bert", "distilbert", "roberta", "electra", "own"]
IMAGES = ["vit", "vit_tiny_patch16_224", "deit_tiny_distilled_patch16_224"]


def encoder_of(job):
    return recognised(job.editable_model(), job)


@pytest.mark.parametrize("family", TEXT + IMAGES)
def test_the_rebuilt_model_gives_the_same_scores(job_of, family):
    job = job_of(family)
    encoder = encoder_of(job)
    batch = collated(job.x[:40])
    assert torch.allclose(encoder(batch), job.scores[:40], atol=1e-4)
    assert encoder.layers[-1].keep == (family == "own")  # which reads the mean of all its tokens
    in_half = encoder.bfloat16()(batch)
    assert (in_half - job.scores[:40]).abs().mean() < 0.1 * job.scores.std()


@pytest.mark.parametrize("family", ["causal", "roformer"])
def test_other_attention_is_turned_down(job_of, family):
    with pytest.raises(NotApplicable):
        encoder_of(job_of(family))


def test_a_convolutional_network_is_turned_down(pictures):
    with pytest.raises(NotApplicable):
        encoder_of(pictures[2].job)


def test_merged_tokens_do_not_depend_on_the_batch_or_on_the_runtime(job_of):
    job = job_of("bert")
    encoder = encoder_of(job)
    encoder.layers[0].keep = 0.75
    encoder.layers[1].keep = 0.25
    batch = collated(job.x[:20])
    alone = torch.cat([encoder(collated(job.x[row : row + 1])) for row in range(20)])
    assert not torch.allclose(alone, job.scores[:20], atol=0.01)
    assert torch.allclose(encoder(batch), alone, atol=1e-4)
    trace = Trace(encoder, job)
    trace.check(encoder)
    assert torch.allclose(trace.model(batch), alone, atol=1e-4)
