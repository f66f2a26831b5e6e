"""Encoders in int8: the fused kernel and the portable graph, against the module in float32."""

from copy import deepcopy
from dataclasses import replace
from functools import cache, reduce

import numpy as np
import pytest
import torch
from bundle_cases import assert_independent, assert_same
from torch import nn

import neuroevo
from neuroevo.bundle.predictor import RequestPredictor
from neuroevo.cascade.arithmetic import ArithmeticCheck
from neuroevo.cascade.combination import Combination
from neuroevo.cascade.group import Member
from neuroevo.cascade.guard import Guard
from neuroevo.cascade.signature import Signature
from neuroevo.cascade.stage import StageSpec
from neuroevo.compress.build import PlanBuilder
from neuroevo.compress.encoders import serving
from neuroevo.compress.encoders.graphs import quantised_parts
from neuroevo.compress.encoders.layers import Attention, EncoderLayer, FeedForward, linear
from neuroevo.compress.encoders.model import Head, Shortcut
from neuroevo.compress.encoders.recognise import SkipUnreadWork, recognised
from neuroevo.compress.encoders.rounding import InputMoments, rounded_dense, rounded_layer
from neuroevo.data.featurizer import Featurizer
from neuroevo.data.log import collated
from neuroevo.data.rows import Rows
from neuroevo.nets.margin import margin
from neuroevo.runs.kinds import from_checkpoint, to_checkpoint
from neuroevo.runtimes.encoder import session
from neuroevo.runtimes.encoder.support import has_instructions
from neuroevo.runtimes.onnx.model import OnnxModel
from neuroevo.runtimes.onnx.options import ENCODER_KERNEL
from neuroevo.runtimes.onnx.unpadding import Padding

pytestmark = pytest.mark.skipif(not has_instructions(), reason="the kernel needs AVX-512 VNNI")


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def random_layer(width=40, n_heads=2, head_size=26, n_neurons=70, activation=None, **options):
    def dense(n_inputs, n_outputs):
        return linear(torch.randn(n_outputs, n_inputs) / max(n_inputs, 1) ** 0.5, torch.randn(n_outputs) / 3)

    def norm():
        layer = nn.LayerNorm(width)
        layer.weight.uniform_(0.5, 1.5)
        layer.bias.normal_(std=0.3)
        return layer

    inner = n_heads * head_size
    attention = Attention(*(dense(width, inner) for _ in range(3)), dense(inner, width), head_size)
    feed_forward = FeedForward(dense(width, n_neurons), activation or nn.GELU(), dense(n_neurons, width))
    return EncoderLayer(attention, norm(), feed_forward, norm(), **{"pre_norm": False} | options)


def stack_of(*layers, threads=1):
    from neuroevo.kernels.encoder_stack import Stack

    statistics = {module: InputMoments() for layer in layers for module in layer.modules()}
    return Stack([rounded_layer(layer, statistics) for layer in layers], threads)


def padded_states(lengths, width=40):
    torch.manual_seed(0)
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    return torch.randn(*mask.shape, width), mask


def run(stack, x, mask):
    return stack.run(x.numpy(), mask.numpy()[:, :, None])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"pre_norm": True, "activation": nn.ReLU()},
        {"n_heads": 0, "activation": nn.SiLU()},
        {"n_neurons": 0, "n_heads": 1, "head_size": 64},
        {"width": 64, "activation": nn.GELU("tanh")},
        {"keep": 0.0, "n_leading": 2, "activation": nn.Tanh()},
        {"keep": 0.0, "n_heads": 0, "activation": nn.Identity()},
    ],
    ids=str,
)
def test_the_kernel_computes_a_layer(options):
    x, mask = padded_states([*range(2, 15), 33, 150], options.get("width", 40))
    layer = random_layer(**options)
    expected, kept = layer(x, mask)
    found, found_kept, refused = run(stack_of(layer), x, mask)
    kept = torch.ones(expected.shape[:2], dtype=torch.bool) if kept is None else kept
    assert refused is None
    assert np.array_equal(found_kept[:, :, 0], kept)
    assert np.abs(found - expected.numpy())[kept].max() < 0.1
    assert np.abs(found - expected.numpy())[kept].mean() < 0.012


@pytest.mark.parametrize("pre_norm", [False, True])
def test_the_kernel_merges_tokens_and_counts_their_sizes(pre_norm):
    x, mask = padded_states([1, 2, 9, 20, 41, *[33] * 20])
    layers = [random_layer(keep=keep, pre_norm=pre_norm) for keep in (0.5, 0.5, 1.0)]
    expected, sizes = reduce(lambda tokens, layer: layer(*tokens), layers, (x, mask))
    found, kept, _ = run(stack_of(*layers), x, mask)
    assert kept.sum((1, 2)).tolist()[:5] == [1, 2, 3, 6, 11]
    distances = torch.cdist(torch.from_numpy(found), expected, torch.inf).amin(2)  # their order is free
    is_same = (distances * (sizes > 0)).amax(1) < 0.15
    assert is_same.float().mean() >= 0.5  # in the other rows, rounding has decided a close choice


def test_a_row_does_not_depend_on_its_batch_its_padding_or_the_threads(monkeypatch):
    monkeypatch.setattr("neuroevo.kernels.encoder_stack.MIN_THREAD_MACS", 1)
    x, mask = padded_states([30, 7, 1, 60, 13, 600, 25])
    layers = random_layer(), random_layer(keep=0.5), random_layer(keep=0.0)
    stack = stack_of(*layers)
    alone = [run(stack, row[None, real], real[None, real])[0] for row, real in zip(x, mask, strict=True)]
    x[~mask] = torch.nan
    for threads in (1, 3):
        assert np.array_equal(run(stack_of(*layers, threads=threads), x, mask)[0], np.concatenate(alone))


def test_rows_without_a_first_token_or_with_huge_values_spoil_no_other():
    x, mask = padded_states([5, 9, 9, 9, 9, 9])
    stack = stack_of(random_layer(keep=0.5), random_layer(pre_norm=True))
    expected = run(stack, x, mask)[0]
    x[1, 3, 39] = torch.inf
    mask[2, 0] = False
    mask[3] = False
    x[4] *= 1e37
    found, _, refused = run(stack, x, mask)
    assert refused.tolist() == [False, True, True, True, False, False]
    assert np.array_equal(found[[0, 5]], expected[[0, 5]])


def test_smoothing_keeps_a_huge_feature_from_blurring_the_others():
    torch.manual_seed(0)
    sizes = torch.ones(64).index_fill(0, torch.tensor([5]), 100)
    x = torch.randn(500, 64) * sizes + 3 * sizes
    layer = linear(torch.randn(32, 64) / sizes, None)
    observed = InputMoments()
    observed.add(x)

    def error(inputs):
        factors, shifts, levels, scales, biases = rounded_dense([layer], inputs)
        smooth = x.numpy() * factors + shifts
        step = np.ptp(smooth, axis=1, keepdims=True) / 254
        return np.abs((np.rint(smooth / step) * step) @ levels * scales + biases - layer(x).numpy()).mean()

    assert error(observed) < 0.25 * error(InputMoments())


@pytest.fixture(scope="module")
def built(job_of):
    """Return a job, its encoder with an exit, which merges tokens if it may do that, and its parts."""

    @cache
    def build(family):
        job = job_of(family)
        encoder = recognised(job.editable_model(), job)
        torch.manual_seed(0)
        encoder.exits["1"] = Head([], 0, [nn.Linear(32, 8), nn.ReLU(), nn.Linear(8, 3)])
        if encoder.head.n_leading:
            encoder.exits["1"] = Shortcut(deepcopy(encoder.layers[1:]), encoder.head)
            encoder.exits["1"].layers[0].keep = 0.5
        return job, encoder, quantised_parts(encoder, job)

    return build


@pytest.mark.parametrize("family", ["roberta", "own", "deit_tiny_distilled_patch16_224"])
def test_both_forms_of_a_chain_give_the_scores_of_the_module(built, family):
    job, encoder, (first, last) = built(family)
    batch = collated(job.x[:50])
    early = encoder.exits["1"](*encoder.layers[0](*encoder.embeddings(batch)))
    portable = last.portable()
    portable.before = (first.portable(),)
    assert (first.runtime, portable.runtime) == (ENCODER_KERNEL, "onnxruntime")
    for model, expected in [(first, early), (first.portable(), early), (last, None), (portable, None)]:
        expected = encoder(batch) if expected is None else expected
        assert (model(batch) - expected).abs().median() < 0.05 * expected.std(0).mean()
    assert torch.equal(last.joined_with([first])(batch), last(batch))


def test_a_saved_part_holds_each_weight_once_and_runs_again(built):
    job, encoder, (first, last) = built("roberta")
    batch = collated(job.x[:9])
    whole = last.joined_with([first])
    stored = [tensor for tensor in whole.exported(batch).graph.initializer if tensor.data_type == 3]
    dense = [layer.weight for layer in encoder.layers.modules() if isinstance(layer, nn.Linear)]
    assert (
        sum(np.prod(tensor.dims) for tensor in stored if tensor.dims)
        == sum(map(torch.numel, dense)) + 50 * 32
    )
    for again in (from_checkpoint(to_checkpoint(whole)), deepcopy(whole)):
        assert again.runtime == ENCODER_KERNEL
        assert torch.equal(again(batch), whole(batch))


def test_the_kernel_gets_whole_batches_so_that_threads_can_share_them(built, monkeypatch):
    job, _, (first, _) = built("roberta")
    model = first.with_options(first.options._replace(call_rows=16))
    session = model._session()
    run, counts = session.run, []

    def counted(outputs, feeds):
        counts.append(len(feeds["input_ids"]))
        return run(outputs, feeds)

    monkeypatch.setattr(session, "run", counted)
    model(collated(job.x[:41]))
    assert counts == [16, 16, 9]


def test_an_unknown_token_is_deferred_and_not_read_from_beyond_its_table(built):
    job, _, (first, _) = built("roberta")
    batch = collated(job.x[:2])
    batch["input_ids"][0, 1] = 50
    stage = deepcopy(first)
    stage.serve_in_stage(3)
    assert stage(batch).isnan().all()


@pytest.mark.parametrize("family", ["roberta", "own"])
def test_in_a_bundle_requests_share_the_calls_of_a_chain_and_keep_their_bits(built, family, tmp_path):
    job, _, parts = built(family)
    signature = Signature(
        shape=(9,), classes=tuple("abc"), n_outputs=3, layout=job.x.layout, featurizer=Featurizer({}, {})
    )
    pool = [Member(f"part {number}", part) for number, part in enumerate(deepcopy(parts))]
    for _, part in pool:
        part.padding = part.padding or Padding("input_ids", 1)
    batch = collated(job.x[:40])
    threshold = float(margin(parts[0](batch), 3).unique()[15:17].mean())
    plans = [StageSpec("exit", Combination((0,)), threshold), StageSpec("rest", Combination((1,)))]
    cascade = neuroevo.Cascade(signature, Guard.behind_featurizer("cpu"), pool, plans)
    cascade.arithmetic = ArithmeticCheck.recorded(
        cascade, Rows(job.x, torch.zeros(200), np.arange(200)), None
    )
    served = RequestPredictor(neuroevo.export_bundle(cascade, tmp_path))
    assert_same(served.predict(batch), cascade.predict(batch))
    assert set(served.predict(batch).stage) == {0, 1}
    assert [model.shares_calls for model in served._router.later] == [True, True]
    requests = [collated(job.x[start : start + 1 + start % 3]) for start in range(40)]
    assert_independent(served, requests)
    requests[3]["input_ids"][0, 1] = 50  # it makes the whole call fail
    assert_independent(served, requests)


def test_a_graph_whose_layers_do_not_fit_their_description_is_refused(built):
    _, _, (_, last) = built("roberta")
    model = last.exported(None)
    for node in model.graph.node:
        node.doc_string = node.doc_string.replace('"gelu", 8,', '"gelu", 12,')
    with pytest.raises(ValueError, match="cannot run it"):
        OnnxModel(model.SerializeToString(), 1, options=last.options)


def test_without_the_instructions_a_stage_opens_and_has_its_portable_form(built, monkeypatch):
    job, _, (first, _) = built("roberta")
    batch = collated(job.x[:5])
    monkeypatch.setattr(session, "has_instructions", lambda: False)
    moved = from_checkpoint(to_checkpoint(first))
    assert torch.equal(moved.portable()(batch), first.portable()(batch))
    with pytest.raises(ImportError, match="AVX-512"):
        moved(batch)


def test_the_kernel_serves_only_where_it_is_allowed_and_faster(job_of, monkeypatch):
    job = job_of("distilbert")
    plan = serving.served("whole", [SkipUnreadWork()], job)
    (model,) = PlanBuilder(job, [plan]).build(plan)
    assert (model.runtime, plan.precision, plan.only_rounds) == (ENCODER_KERNEL, "int8", True)
    assert serving.served("whole", [], replace(job, runtime="openvino")).runtime == "auto"
    monkeypatch.setattr(serving, "_library_seconds", lambda _: 1e-9)
    assert serving.served("whole", [], job).runtime == "auto"


def test_a_layer_costs_less_with_fewer_heads_neurons_or_tokens(job_of):
    seconds = serving.layer_seconds(job_of("distilbert"), random_layer(), 30)
    whole, *pruned = seconds(*np.array([[2, 70, 30, 30], [1, 70, 30, 30], [2, 0, 30, 30], [2, 70, 30, 15]]).T)
    assert 0 < min(pruned) <= max(pruned) < 0.85 * whole
