import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import TensorDataset
from torch.utils.flop_counter import FlopCounterMode

from neuroevo import SparseNet, load
from neuroevo.candidates.ensemble.combiner import EnsembleSettings
from neuroevo.cascade.models.settings import FallbackSettings
from neuroevo.core.checkpoints import Checkpoints
from neuroevo.core.errors import InputError
from neuroevo.core.progress import Progress
from neuroevo.core.ranks import Ranks
from neuroevo.data.augment import Augment
from neuroevo.data.inputs import profile_inputs
from neuroevo.data.rows import Rows
from neuroevo.data.task import Task
from neuroevo.evolve.components import AutoDesigner
from neuroevo.evolve.conv.architecture import widest
from neuroevo.evolve.conv.network import ConvNet
from neuroevo.evolve.conv.search import ConvDesigner, ConvSearch
from neuroevo.evolve.fitness import Fitness, objectives_for
from neuroevo.evolve.objectives import ObjectiveSettings
from neuroevo.evolve.search import Problem, SearchSettings, SelectionSettings
from neuroevo.evolve.tuners.hybrid import HybridTuner
from neuroevo.pipeline import flow
from neuroevo.pipeline.fallback import get_fallback
from neuroevo.pipeline.searches import get_teacher, start_searches
from neuroevo.pipeline.settings import Settings
from neuroevo.pipeline.splitting import contexts
from neuroevo.pipeline.stages import spread_front
from neuroevo.report.files import write_run

SHAPES = st.tuples(st.integers(1, 3), st.integers(1, 15), st.integers(1, 15))


@settings(max_examples=25, deadline=None, derandomize=True)
@given(SHAPES)
@torch.no_grad()
def test_an_unrolled_net_computes_what_torchs_convolutions_do(shape):
    rng, n_inputs = np.random.default_rng(0), int(np.prod(shape))
    layout, usable = widest(shape, 3, 8_000), np.arange(0, n_inputs, 2)
    net = ConvNet(layout, shape, 3, usable, rng)
    x = torch.tensor(rng.normal(1, 2, (16, n_inputs)), dtype=torch.float32)
    net(x)  # gives batch normalisation some statistics
    graph = net.eval().unrolled()
    with FlopCounterMode(display=False) as counter:
        expected = net(x)[0]
    torch.testing.assert_close(SparseNet(graph)(x), expected, atol=1e-5, rtol=1e-4)
    assert graph.macs <= layout.edges == counter.get_total_flops() // (2 * len(x))
    assert set(graph.inputs_read) <= set(usable)


def test_the_network_is_made_as_wide_as_the_limit_allows():
    # 28 -> 14 -> 7 -> 5, with 3, 6 and 8 filters and 24 units.
    three = 196 * 3 * 9 + 49 * 6 * 27 + 25 * 8 * 54 + (200 + 10) * 24
    exact, less = (widest((1, 28, 28), 10, limit) for limit in (three, three - 1))
    assert exact.edges == three and less.convolutions[0].filters == 2
    assert str(exact) == "3 of 3x3 by 2 padded; 6 of 3x3 by 2 padded; 8 of 3x3 by 1; dense 24"


@pytest.fixture(scope="module")
def bars():
    """Noisy 12x12 images with a lying, a standing or a slanting bar somewhere."""
    rng = np.random.default_rng(0)
    y, (row, column) = rng.integers(3, size=1500), rng.integers(7, size=(2, 1500, 1))
    x, along = rng.normal(0, 0.3, (1500, 1, 12, 12)), np.arange(5)
    x[np.arange(1500)[:, None], 0, row + along * (y[:, None] > 0), column + along * (y[:, None] != 1)] += 1.2
    return Task(
        name="bars", train=TensorDataset(torch.tensor(x).float(), torch.tensor(y)), classes=tuple("-|/")
    )


def quick(**changes):
    return Settings(
        **{
            "device": "cpu",
            "max_added_error": 0.05,
            "designer": ConvDesigner(max_edges=12_000),
            "tuner": HybridTuner(steps=20, polish=12, batch_size=64, cma_evaluations=16),
            "search": SearchSettings(population=2, generations=2, halvings=2),
            "fallback": FallbackSettings(epochs=3),
            "ensemble": EnsembleSettings(generations=1),
            "augment": Augment(),
        }
        | changes
    )


@pytest.fixture(scope="module")
def result(bars):
    return flow.run(bars, quick())


def test_a_run_trains_and_halves_and_is_saved(result, tmp_path):
    rows = [row for row in result.history if row["part"] == "conv 1"]
    assert [row["phase"] for row in rows] == ["train", "prune", "prune"]
    first, *sizes = (row["best_macs"] for row in rows)
    assert first <= 12_000 and first / 3 < sizes[0] <= first / 2 and first / 6 < sizes[1] <= first / 4
    assert result.report["guarantee"]["certified"] and result.report["test"]["mac_ratio"] > 1.5
    assert result.report["test"]["cascade"]["error"] < 0.2  # chance is 0.67
    write_run(tmp_path, result, "csv")
    x = result.splits.test.x
    assert torch.equal(load(tmp_path)(x), result.cascade(x))
    page = (tmp_path / "report.html").read_text()
    assert rows[0]["architecture"] in page and "could not be drawn" not in page
    assert "nan" not in page.partition('id="history"')[2].partition("<script")[0].split()


def conv_search(bars, **tuner):
    """With hardly any training, and no pruning. The last class is missing, which CMA-ES can still learn."""
    x, y = bars.train[:300]
    rows = Rows(x, y.clamp(max=1), np.arange(300))
    problem = Problem(
        train=rows,
        validation=rows,
        profile=profile_inputs(x),
        fitness=Fitness(*objectives_for(bars.classes, ObjectiveSettings())),
        tuner=HybridTuner(**{"steps": 1, "polish": 1, "cma_evaluations": 0} | tuner),
        settings=SearchSettings(halvings=0),
    )
    return ConvDesigner(max_edges=12_000).searches(problem)[0]


def test_cma_es_improves_the_champion(bars):
    losses = []
    for evaluations in (0, 160):
        search = conv_search(bars, cma_evaluations=evaluations)
        search.step()
        (champion,), (x, y) = search.champions(), search.evaluator.validation
        losses.append(torch.nn.functional.cross_entropy(SparseNet(champion)(x), y))
    assert losses[1] < 0.9 * losses[0]


def interrupted(task, settings, folder, monkeypatch, at):
    step = ConvSearch.step

    def stopping(self):
        if self.steps == at:
            raise KeyboardInterrupt
        return step(self)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ConvSearch, "step", stopping)
        flow.run(task, settings, checkpoints=Checkpoints(folder))


def test_a_search_stopped_in_any_phase_ends_as_an_unbroken_one(bars, result, tmp_path, monkeypatch):
    for at in (1, 2):
        interrupted(bars, quick(), tmp_path, monkeypatch, at)
    again, x = flow.run(bars, quick(), checkpoints=Checkpoints(tmp_path)), result.splits.test.x
    assert torch.equal(again.cascade(x), result.cascade(x)) and again.history == result.history


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_one_seed_gives_one_search_on_a_gpu(bars):
    first, second = (flow.run(bars, quick(device="cuda")) for _ in range(2))
    x = first.splits.test.x
    assert torch.equal(first.cascade(x), second.cascade(x)) and first.history == second.history


TINY = {
    "tuner": HybridTuner(steps=1, polish=1, cma_evaluations=0),
    "search": SearchSettings(population=2, generations=1, halvings=0),
    "fallback": FallbackSettings(kind="mlp", epochs=1),
}


def context_of(task, **changes):
    settings = quick(**{"fallback": TINY["fallback"], "copies": False} | changes)
    return contexts(task, settings, Progress(), Checkpoints(), Ranks())[0]


def designer_of(task, **changes):
    context = context_of(task, **TINY | changes)
    fallback = get_fallback(context)
    (name,) = start_searches(context, fallback, get_teacher(context, fallback)).names
    return name


def test_auto_is_conv_only_for_distilled_images_and_untouched_neat_settings(bars, blobs):
    assert designer_of(bars, designer="auto", search=SearchSettings()) == "conv"
    assert designer_of(bars, designer=AutoDesigner(max_edges=500)) == "neat"
    assert designer_of(bars, designer="auto", search=SearchSettings(halvings=0)) == "conv"
    assert designer_of(bars, designer="auto", certify=False) == "neat"
    assert designer_of(bars, designer="auto", tuner="mutation") == "neat"
    assert designer_of(blobs(), designer="auto") == "neat"


def test_a_search_that_another_designer_began_begins_again(bars, tmp_path):
    for designer, name in (("neat", "neat"), ("auto", "conv")):
        settings = quick(**TINY, designer=designer, copies=False)
        result = flow.run(bars, settings, checkpoints=Checkpoints(tmp_path))
        assert list(result.report["search"]["designers"]) == [name]
        assert {row["part"] for row in result.history} - {"fallback", "combiner"} == {f"{name} 1"}


def test_a_search_that_evolved_whole_cascades_begins_again(bars, tmp_path):
    checkpoints = Checkpoints(tmp_path)
    history = [{"part": "conv 1", "phase": "evolve", "stages": "500, 4000"}]
    checkpoints.save("search1", {"history": history, "evolution": {"generation": 2}})
    result = flow.run(bars, quick(**TINY, copies=False), checkpoints=checkpoints)
    assert [row["phase"] for row in result.history if row["part"] == "conv 1"] == ["train"]


def test_conv_also_fits_a_model_on_its_own_within_a_limit_that_one_filter_exceeds(bars):
    x, y = bars.train[:200]
    task = Task(name="height", train=TensorDataset(x.repeat(1, 3, 2, 2), y.float()), kind="regression")
    settings = quick(
        **TINY | {"designer": ConvDesigner(max_edges=1_000), "fallback": FallbackSettings(kind="none")}
    )
    result = flow.run(task, settings)
    assert 0 < result.cascade.members[0].model.macs <= 1_000


def test_the_candidates_of_several_searches_still_span_all_sizes():
    sizes = np.sort(np.outer(1500 * 2 ** np.arange(9), [1, 1.02, 1.05]).ravel())
    kept = spread_front(sizes, 1 / sizes)
    assert len(kept) == 10 and set(kept) > set(range(2, 27, 3))


def test_conv_refuses_what_it_cannot_do(blobs, bars):
    with pytest.raises(InputError, match="diverged"):
        flow.run(
            bars,
            quick(**TINY | {"tuner": HybridTuner(steps=20, polish=1, learning_rate=10, weight_decay=1000)}),
        )
    with pytest.raises(InputError, match="tuner=hybrid"):
        Settings(designer="conv", tuner="cma")
    with pytest.raises(InputError, match="instance_selection"):
        Settings(designer="conv", search=SearchSettings(instance_selection=SelectionSettings(enabled=True)))
    with pytest.raises(InputError, match="for images"):
        flow.run(blobs(), quick())
