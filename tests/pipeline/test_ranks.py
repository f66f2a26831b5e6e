"""Runs shared by real processes, on loopback. The tests stand in for torchrun, and host its store."""

import errno
import gc
import json
import os
import signal
import socket
import sys
from dataclasses import replace
from itertools import product
from pathlib import Path

import counted_clock
import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import TensorDataset

import neuroevo
from neuroevo.candidates.evolved import Searches
from neuroevo.cascade.models.settings import FallbackSettings
from neuroevo.cli.main import main
from neuroevo.core import checkpoints
from neuroevo.core.checkpoints import Checkpoints
from neuroevo.core.process_group import joined
from neuroevo.core.progress import Progress
from neuroevo.core.ranks import Ranks
from neuroevo.data.augment import Augment
from neuroevo.data.inputs import profile_inputs
from neuroevo.data.splits import SplitSettings
from neuroevo.data.splitter import Splitter
from neuroevo.data.task import Task
from neuroevo.evolve import evaluator
from neuroevo.evolve.components import DESIGNERS, TUNERS
from neuroevo.evolve.fitness import Fitness, objectives_for
from neuroevo.evolve.objectives import ObjectiveSettings
from neuroevo.evolve.search import Problem, SearchSettings
from neuroevo.nets.batch import GraphBatch
from neuroevo.pipeline import flow
from neuroevo.pipeline.settings import Settings
from neuroevo.pipeline.splitting import contexts
from neuroevo.train.distillation import teacher_logits
from neuroevo.train.sampler import Sampler

SMALL = {"evaluations": 24, "population_size": 6}
TUNER_SETTINGS = {
    "hybrid": {"steps": 5, "polish": 1, "cma_evaluations": 32},
    "cma": SMALL,
    "ga": SMALL,
    "auto": {**SMALL, "crossover_point": 40},
    "mutation": {},
}
ALONE = [
    *("run", "task=wdbc", "device=cpu", "tuner=cma", "tuner.evaluations=24", "tuner.population_size=6"),
    *("search.population=3", "search.generations=4", "ensemble.members=1"),
]
CASCADE = [
    *("run", "device=cpu", "cost=macs", "fallback.epochs=4", "search.population=2", "search.generations=2"),
    *(
        "search.halvings=1",
        "tuner.steps=5",
        "tuner.polish=1",
        "tuner.cma_evaluations=0",
        "ensemble.members=1",
    ),
]


def as_rank(work, arguments, rank, size, port, home):
    os.environ.update(
        TORCHELASTIC_RUN_ID="test",
        TORCHELASTIC_USE_AGENT_STORE="True",
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        GLOO_SOCKET_IFNAME="lo",
        WORLD_SIZE=str(size),
        RANK=str(rank),
        LOCAL_RANK=str(rank),
    )
    gc.freeze()  # a collection would otherwise walk, and so copy, all that the parent imported
    torch.set_num_threads(1)
    os.chdir(home)
    with home.with_suffix(".log").open("w") as log:
        os.dup2(log.fileno(), 1), os.dup2(log.fileno(), 2)
    sys.exit(work(rank, *arguments))


@pytest.fixture
def launch(tmp_path, forkserver):
    """Gives each rank's status and output. Each has its own working folder, as on a machine of its own."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())

    def start(work, *arguments, size=2):
        homes = [tmp_path / f"rank{rank}" for rank in range(size)]
        processes = []
        for rank, home in enumerate(homes):
            home.mkdir(exist_ok=True)
            given = (work, arguments, rank, size, port, home)
            processes.append(forkserver.Process(target=as_rank, args=given))
            processes[-1].start()
        try:
            for process in processes:
                process.join(180)
            return [one.exitcode for one in processes], [one.with_suffix(".log").read_text() for one in homes]
        finally:
            for process in processes:
                process.kill()

    yield start
    del store


def passes(outcome):
    statuses, outputs = outcome
    assert not any(status != 0 for status in statuses), "\n".join(outputs)


def command(rank, arguments, by_rank=((), ())):
    return main([*arguments, *by_rank[rank]])


def interrupted(rank, arguments, victim, name, error=None):
    """At the second save of `name`, rank 0 raises `error`; without one, `victim` gets kill -9."""
    Path(f"../{rank}.pid").write_text(str(os.getpid()))
    write, written = checkpoints.write_whole, []

    def writing(path, content):
        write(path, content)
        written.append(path.stem)
        if path.stem == name and written.count(name) == 2:
            if error:
                raise error
            os.kill(int(Path(f"../{victim}.pid").read_text()), signal.SIGKILL)

    checkpoints.write_whole = writing
    return main(arguments)


def outcome_in(folder):
    return [(folder / name).read_bytes() for name in ("model.json", "history.csv", "test_results.csv")]


def search_in(folder):
    return json.loads((folder / "report.json").read_text())["search"]


def dataset(rows, shape=(8,), seed=0):
    rng = np.random.default_rng(seed)
    y, values = rng.integers(3, size=rows), int(np.prod(shape))
    x = 2 * np.eye(values)[y] + 0.5 * rng.normal(size=(rows, values))
    return TensorDataset(torch.tensor(x).float().view(rows, *shape), torch.tensor(y))


def splits_of(rows, shape=(8,)):
    splitter = Splitter(Task(name="blobs", train=dataset(rows, shape), classes=tuple("abc")), SplitSettings())
    return splitter.splits(splitter.parts(calibrate=False, test=False))


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    assert main([*ALONE, f"run_dir={folder}"]) == 0
    return folder


def sharing(rank):
    with joined() as ranks:
        assert ranks.map(lambda job: (job, rank), "abcd", [1, 5, 2, 2]) == list(
            zip("abcd", [1, 0, 1, 2], strict=True)
        )
        assert ranks.map(lambda job: ranks.map(abs, job), [[-1, -2]]) == [[1, 2]]
        assert ranks.map(abs, []) == []
        assert ranks.in_turn(lambda: rank) == rank
        costs, loads = [4, 4, 5, 5], [0, 0, 0]
        relayed = ranks.relay(lambda job, share: [*job, (rank, share)], [[]] * 4, costs)
        for cost, legs in zip(costs, relayed, strict=True):
            assert legs[-1][1] == 1
            for (by, _), leg in zip(legs, np.diff([0, *(share for _, share in legs)]), strict=True):
                assert leg > 0
                loads[by] += cost * leg
        assert loads == pytest.approx([6, 6, 6])
    evolving(rank, [("neat", "hybrid"), ("neat", "cma")], population=2)


def test_jobs_are_shared_evenly_and_ranks_may_outnumber_the_population(launch):
    passes(launch(sharing, size=3))


def searched(designer, problem):
    searches = Searches(DESIGNERS[designer]().searches(problem), problem, Progress(), Checkpoints())
    searches.evolve()
    searches.prune()
    return searches, searches.champions()


def evolving(rank, pairs, population=3):
    evaluator.CHUNK_MACS = evaluator.CHUNK_EDGES_PER_INPUT = 1  # so that even these nets are scored in shares
    with joined() as ranks:
        for designer, tuner in pairs:
            splits = splits_of(400, (1, 4, 4) if designer == "conv" else (8,))
            problem = Problem(
                train=splits.train,
                validation=splits.validation,
                profile=profile_inputs(splits.train.x),
                fitness=Fitness(*objectives_for(splits.task.classes, ObjectiveSettings()), mac_penalty=1e-4),
                tuner=TUNERS[tuner](**TUNER_SETTINGS[tuner]),
                settings=SearchSettings(population=population, generations=3, restarts=1),
            )
            shared, shared_graphs = searched(designer, replace(problem, ranks=ranks))
            if rank:
                continue
            alone, alone_graphs = searched(designer, problem)
            assert shared.row_evaluations == alone.row_evaluations, (designer, tuner)
            exact = tuner != "hybrid" or designer == "conv"
            assert not exact or shared.history == alone.history, (designer, tuner)
            for one, other in zip(shared_graphs, alone_graphs, strict=True):
                np.testing.assert_array_equal(one.source, other.source)
                np.testing.assert_allclose(one.vector, other.vector, rtol=0, atol=0 if exact else 1e-4)


def test_every_designer_and_tuner_gives_the_one_process_result(launch):
    passes(launch(evolving, [*product(["neat", "ga", "gp"], TUNERS), ("conv", "hybrid")]))


def training(rank):
    from neuroevo.train.fallback import train_fallback

    # With BatchNorm, on batches of 9 and 8; then on batches of 1, of which rank 1 gets nothing.
    augment = Augment(shift=1, rotate=5)
    with joined() as ranks:
        for rows, batch_size in ((50, 9), (9, 1)):
            splits = splits_of(rows, (1, 12, 12))
            settings = FallbackSettings(epochs=2, batch_size=batch_size, learning_rate=1e-4)
            shared, alone = (
                train_fallback(splits, settings, augment, 0, Progress(), Checkpoints(), one)[0]
                for one in (ranks, Ranks())
            )
            torch.testing.assert_close(shared(splits.train.x), alone(splits.train.x), atol=2e-3, rtol=0)
            torch.testing.assert_close(shared.layers[1].running_var, alone.layers[1].running_var)
        logits = [
            teacher_logits(shared, 1, splits.train.x, augment, np.random.default_rng(0), Progress(), one)
            for one in (ranks, Ranks())
        ]
        assert torch.equal(logits[0].scores, logits[1].scores)


def test_the_fallback_and_its_logits_are_those_of_one_process(launch):
    passes(launch(training))


def test_ranks_share_the_episodes_of_a_policy_and_give_the_one_process_result(launch, tmp_path):
    arguments = [
        "run",
        "task=gym",
        "task.env=Pendulum-v1",
        "task.max_episode_steps=20",
        "search.generations=2",
    ]
    assert main([*arguments, f"run_dir={tmp_path / 'alone'}"]) == 0
    passes(launch(command, [*arguments, "run_dir=shared"]))
    assert outcome_in(tmp_path / "rank0/shared") == outcome_in(tmp_path / "alone")
    assert search_in(tmp_path / "rank0/shared")["processes"] == 2 and not any((tmp_path / "rank1").iterdir())


def evolved(rank, folder):
    """Run a search with a fitness of one net, and save it with the number of nets that this rank scored."""
    scored = []

    def fitness(net):
        scored.append(net)
        return (net(torch.eye(2)) - 1).square().sum()

    search = neuroevo.Evolution(2, 1)
    search.run(fitness, 96)
    search.save(folder / f"{rank}-{len(scored)}")


def test_ranks_share_the_nets_of_a_fitness_and_all_end_with_the_one_process_search(launch, tmp_path):
    evolved("alone", tmp_path)
    passes(launch(evolved, tmp_path))
    assert len({(tmp_path / name).read_bytes() for name in ("alone-96", "0-48", "1-48")}) == 1


def test_only_rank_0_writes_and_prints_and_the_model_is_that_of_one_process(launch, unbroken, tmp_path):
    statuses, outputs = launch(command, ALONE)
    assert (statuses, outputs[1]) == ([0, 0], "")
    assert not any((tmp_path / "rank1").iterdir())
    (folder,) = (tmp_path / "rank0/outputs").iterdir()
    assert outcome_in(folder) == outcome_in(unbroken)
    assert [search_in(one)["processes"] for one in (folder, unbroken)] == [2, 1]
    assert search_in(folder)["row_evaluations"] == search_in(unbroken)["row_evaluations"]


@pytest.mark.parametrize(("victim", "before", "after"), [(0, 2, 1), (1, 2, 2), (0, 1, 2)])
def test_a_killed_rank_leaves_a_run_that_any_number_continue(
    launch, unbroken, tmp_path, victim, before, after
):
    arguments = [*ALONE, "run_dir=run"]
    statuses, outputs = launch(interrupted, arguments, victim, "search1", size=before)
    assert statuses == [-signal.SIGKILL if rank == victim else 2 for rank in range(before)], outputs
    statuses, outputs = launch(command, arguments, size=after)
    assert statuses == [0] * after and "Continuing" in outputs[0], outputs
    assert outcome_in(tmp_path / "rank0/run") == outcome_in(unbroken)


def test_a_restart_finds_the_default_folder_after_a_kill_or_a_full_disk_in_ddp(launch, tmp_path):
    statuses, outputs = launch(interrupted, CASCADE, 0, "fallback", OSError(errno.ENOSPC, "No space"))
    assert (statuses, outputs[1]) == ([2, 2], "") and "No space" in outputs[0], outputs
    statuses, outputs = launch(interrupted, CASCADE, 1, "fallback")
    assert statuses == [2, -signal.SIGKILL] and "has stopped" in outputs[0], outputs
    statuses, outputs = launch(command, CASCADE)
    assert (statuses, outputs[1]) == ([0, 0], ""), outputs
    (folder,) = (tmp_path / "rank0/outputs").iterdir()
    assert neuroevo.load(folder).fallback is not None and search_in(folder)["processes"] == 2


@pytest.mark.parametrize(
    ("by_rank", "message"),
    [
        (([], ["sed=1"]), "On rank 1: "),
        (([], ["seed=1"]), "differ in seed: 0 on rank 0, and 1 on rank 1"),
        (([], ["task=digits", "fallback=none"]), "The ranks differ"),
        ((["run_dir=.."], []), "holds other files"),
    ],
)
def test_a_refusal_on_any_rank_ends_all_with_one_message(launch, tmp_path, by_rank, message):
    statuses, outputs = launch(command, ALONE, by_rank)
    assert (statuses, outputs[1]) == ([2, 2], "")
    assert message in outputs[0] and len(outputs[0].splitlines()) == 1
    assert not [path for path in tmp_path.glob("rank*/**/*") if path.is_file()]


def scripted(rank):
    class Own(nn.Module):  # a local class, which pickle cannot send
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.eye(8, 3))

        def forward(self, x):
            return x @ self.weight

    settings = Settings(
        device="cpu",
        tuner=TUNERS["hybrid"](**TUNER_SETTINGS["hybrid"]),
        search=SearchSettings(population=2, generations=2),
        cost="macs",
    )
    settings.ensemble.members = 1

    def fit(seed):
        return neuroevo.fit_cascade(
            dataset(300, seed=seed),
            dataset(900, seed=9),
            Own(),
            0.05,
            candidates={"mine": {"model": Own(), "macs": 1}},
            settings=settings,
            verbose=False,
        )

    with pytest.raises(neuroevo.InputError, match="Rank 1 read other data"):
        fit(rank)
    dist.init_process_group("gloo")  # a script's own group is left as it is
    cascade = fit(0)
    scores = cascade(dataset(200).tensors[0])
    theirs = scores.clone()
    dist.broadcast(theirs, 0)
    assert torch.equal(scores, theirs) and cascade.report["search"]["processes"] == 2
    assert isinstance(cascade.fallback.model, Own) and isinstance(cascade.members[0].model.model, Own)


def test_fit_cascade_gives_every_rank_the_cascade_and_refuses_other_data(launch):
    passes(launch(scripted))


def on_unlike_machines(rank):
    counted_clock.scale_rates(pytest.MonkeyPatch(), 1 + 99 * rank)
    task = Task(name="blobs", train=dataset(900), classes=tuple("abc"))
    settings = Settings(device="cpu", max_added_error=0.05, fallback=FallbackSettings(epochs=1))
    settings.search = SearchSettings(population=2, generations=1, restarts=1, halvings=0)
    settings.tuner = TUNERS["hybrid"](**TUNER_SETTINGS["hybrid"])
    with joined() as ranks:
        searched = flow._search(contexts(task, settings, Progress(), Checkpoints(), ranks)[0])
        problem = searched.searches.problem
        own = (searched.context.latency.entries, problem.fallback_edges, problem.fitness.mac_penalty)
        assert own[0] and ranks.gather(lambda: own) == [own, own]


def test_all_ranks_search_with_the_times_of_rank_0(launch):
    passes(launch(on_unlike_machines))


def test_only_torchrun_joins_and_each_process_takes_the_next_gpu(monkeypatch):
    for name, value in {"WORLD_SIZE": "2", "RANK": "1", "SLURM_NTASKS": "2", "SLURM_PROCID": "1"}.items():
        monkeypatch.setenv(name, value)
    with joined() as ranks:
        assert ranks.size == 1 and not dist.is_initialized()

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert Settings().torch_device(1) == torch.device("cuda:1")
    with pytest.raises(neuroevo.InputError, match="no cuda:2"):
        Settings(device="cuda:1").torch_device(1)


@pytest.mark.parametrize("augment", [Augment(), Augment(shift=1, rotate=5)])
def test_the_draws_that_every_rank_repeats_are_plain_draws(augment):
    splits = splits_of(400, (1, 40, 40))
    sampler = Sampler(splits.train, profile_inputs(splits.train.x), augment)
    readers = GraphBatch.of([neuroevo.Graph.from_edges(1600, 3, [5, 70], [1600, 1601], [1.0, 1.0])])
    for given, read in ((None, slice(None)), (readers, [5, 70])):
        rng = np.random.default_rng(0)
        for x, y in sampler.draws(2, 200, np.random.default_rng(0), given):
            expected = sampler.draw(200, rng)
            assert torch.equal(y, expected.y)
            torch.testing.assert_close(x[:, read], expected.x[:, read])
