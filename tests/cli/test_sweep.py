"""Sweeps, through each launcher. Slurm is a few shell scripts that accept jobs and run none."""

import json
import logging
import os
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest
import submitit
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from rich.console import Console

from neuroevo.cli.main import main
from neuroevo.cli.run import main as run_command
from neuroevo.cli.sweep.launch import resources_for
from neuroevo.cli.sweep.plan import planned
from neuroevo.core.errors import InputError
from neuroevo.pipeline import flow
from neuroevo.report import sweep_table
from neuroevo.runs.sweep_folder import SweepJob

# A tuner without gradients spares each job's process the slow import of PyTorch's optimisers.
TINY = ["device=cpu", "search.generations=2", "search.population=4", "search.restarts=1", "tuner=mutation"]
MODULE = """
import os, signal
from pathlib import Path
from neuroevo.core.checkpoints import Checkpoints

def signal_once(save):
    def saved(self, name, state):
        save(self, name, state)
        if "digest" not in name and not Path("data/signalled").exists():
            Path("data/signalled").touch()
            os.kill(os.getpid(), signal.SIGUSR2)
    return saved

class Rows:
    def __init__(self, root, fate="fine"):
        self.rows = int((Path(root) / "count").read_text())
        if fate == "broken" and Path("outputs").exists():
            raise ValueError("only once the sweep has begun")
        if "SUBMITIT_EXECUTOR" in os.environ:
            Path("data/gpus").write_text(os.environ.get("CUDA_VISIBLE_DEVICES", "unset"))
            if fate == "killed":
                os.kill(os.getpid(), signal.SIGKILL)
            if fate == "requeued":
                Checkpoints.save = signal_once(Checkpoints.save)
    def __len__(self):
        return self.rows
    def __getitem__(self, row):
        return [row % 2, row / 100], row % 2
"""
TASK = """
defaults: [torch, _self_]
task: {dataset: {_target_: my_rows.Rows, root: data}}
fallback: {kind: none}
"""


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "hydra")  # for its debug log, it would compose each config five times
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr(submitit.Job, "_results_timeout_s", 0)  # its wait for a slow file system


@pytest.fixture
def own_files(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "my_rows", raising=False)
    save("my_rows.py", MODULE)
    save("data/count", "60")
    save("mine.yaml", TASK)
    save("presets/experiment/sure.yaml", "# @package _global_\nconfidence: 0.99")
    return {path.name for path in tmp_path.iterdir()} | {"__pycache__"}


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    scripts = {
        "sbatch": 'cp "$1" submitted.sh; echo $OMP_NUM_THREADS > threads; echo Submitted batch job 7',
        "sacct": "printf 'JobID|State|NodeList\\n7_0|OUT_OF_MEMORY|a\\n7_1|CANCELLED|a\\n'",
        "srun": "exit 1",
    }
    for name, script in scripts.items():
        save(f"bin/{name}", f"#!/bin/sh\n{script}\n").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")


def save(name, text):
    (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def sweep(*arguments):
    return main(["run", "-m", *TINY, *arguments])


def table_in(folder):
    return pd.read_csv(Path(folder, "sweep.csv"))


def words(text):
    return " ".join(text.split())


def test_a_sweep_outlives_a_failure_and_an_interruption_and_then_continues(monkeypatch, capsys):
    arguments, run, began = ["task=wdbc", "seed=0,1,2", "run_dir=s"], flow.run, []

    def troubled(task, settings, *rest):
        if settings.seed == 0:
            raise RuntimeError("out of [red]memory")
        result = run(task, settings, *rest)
        if settings.seed == 2:
            raise KeyboardInterrupt
        return result

    monkeypatch.setattr(flow, "run", troubled)
    assert sweep(*arguments) == 130
    assert table_in("s")["status"].tolist() == ["failed", "finished", "unfinished"]
    assert "Job 0 failed: RuntimeError: out of [red]memory" in capsys.readouterr().out

    assert sweep("task=wdbc", "seed=0,1,3", "run_dir=s") == 2
    assert "s/2 holds an unfinished run in which seed was 2" in capsys.readouterr().err

    assert sweep("task=wdbc", "seed=0,1", "run_dir=s") == 2
    assert "more jobs than these 2" in capsys.readouterr().err

    shutil.rmtree("s/logs")  # multirun.yaml and the run folders are all that a sweep needs
    monkeypatch.setattr(flow, "run", lambda *given: began.append(given[1].seed) or run(*given))
    assert sweep(*arguments) == sweep(*arguments) == 0
    table, printed = table_in("s"), words(capsys.readouterr().out)
    assert began == [0, 2] and table["seed"].tolist() == [0, 1, 2] and set(table["status"]) == {"finished"}
    for folder, error in zip(table["folder"], table["error"], strict=True):
        report = json.loads(Path(folder, "report.json").read_text())
        assert report["test"]["cascade"]["error"] == pytest.approx(error)
    assert printed.count("does not cover picking the best") == 2 and "neuroevo measure" not in printed


def test_joblibs_workers_find_the_users_files_and_keep_off_the_terminal(own_files, tmp_path, capfd):
    launcher = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]
    own = ["task=mine.yaml", "--config-dir", "presets", "experiment=sure"]
    assert sweep(*launcher, *own, "task.dataset.fate=fine,broken") == 2
    (root,), printed = Path("outputs").iterdir(), capfd.readouterr()
    assert {path.name for path in tmp_path.iterdir()} - own_files == {"outputs"}
    assert table_in(root)["status"].tolist() == ["finished", "failed"]
    assert "confidence: 0.99" in (root / "0" / "config.yaml").read_text()
    assert json.loads((root / "0" / "report.json").read_text())["threads"] == 1
    assert "Saved in" in (root / "logs" / "0.log").read_text() and "Saved in" not in printed.out
    assert f"neuroevo measure run_dir={root}/0" in printed.out
    assert f"run_dir={root}\nError: 1 of 2 jobs did not finish." in printed.err


def test_joblibs_time_limit_ends_the_sweep_with_its_table(capsys):
    launcher = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "hydra.launcher.timeout=0.001"]
    assert sweep(*launcher, "task=wdbc", "seed=0,1", "run_dir=s") == 2
    assert "workers timed out" in capsys.readouterr().err and set(table_in("s")["status"]) == {"unfinished"}


def test_submitit_continues_a_requeued_job_and_outlives_a_killed_one(own_files, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    launcher = ["hydra/launcher=submitit_local", "hydra.sweeper.max_batch_size=2"]
    assert sweep(*launcher, "task=mine.yaml", "task.dataset.fate=killed,requeued", "run_dir=é ${x}") == 2
    root = Path("é ${x}")
    assert {path.name for path in tmp_path.iterdir()} - own_files == {root.name}
    assert table_in(root)["status"].tolist() == ["failed", "finished"]
    assert "ended without a result" in table_in(root)["cause"][0]
    assert (root / "logs" / "1.log").read_text().count("Job 1 task.dataset.fate=requeued") == 2
    assert Path("data/gpus").read_text() == "3"


def test_slurm_gets_a_request_for_a_gpu_that_the_login_node_lacks(slurm):
    assert sweep("hydra/launcher=submitit_slurm", "task=wdbc", "seed=0,1", "device=cuda:99", "run_dir=s") == 2
    script = Path("submitted.sh").read_text()
    for request in ("array=0-1%2", "time=120", "cpus-per-task=4", "mem=16GB", "gpus-per-node=1"):
        assert f"#SBATCH --{request}\n" in script
    assert f"--output={Path('s').resolve()}/.submitit/" in script and Path("threads").read_text() == "4\n"
    assert table_in("s")["cause"].str.extract(r"says (\w+)")[0].tolist() == ["OUT_OF_MEMORY", "CANCELLED"]


def test_slurms_refusal_is_passed_on_and_our_defaults_give_way(slurm, capsys):
    save("bin/sbatch", '#!/bin/sh\ncp "$1" submitted.sh; echo invalid partition >&2; exit 1')
    own = ["hydra.launcher.mem_per_cpu=2G", "hydra.launcher.gres=gpu:2", "hydra.launcher.timeout_min=9"]
    assert sweep("hydra/launcher=submitit_slurm", *own, "task=wdbc", "device=cuda", "run_dir=s") == 2
    script = Path("submitted.sh").read_text()
    assert "--time=9" in script and "--mem=" not in script and "--gpus" not in script
    assert "Error: The jobs were not accepted: invalid partition" in capsys.readouterr().err
    assert table_in("s")["status"].tolist() == ["unfinished"]


def test_a_job_knows_its_own_number_folder_and_variables(monkeypatch):
    seen = []

    def noted(config, *_):
        seen.append((config.seed, config.run_dir, os.environ["MINE"]))

    monkeypatch.setattr("neuroevo.cli.sweep.worker.run", noted)
    sweep(
        "task=wdbc,digits",
        "max_added_error=0.1",
        "seed=${hydra:job.num}",
        "+hydra.job.env_set.MINE=a",
        "run_dir=${s}",
    )
    assert seen == [(0, "${s}/0", "a"), (1, "${s}/1", "a")] and "MINE" not in os.environ


@pytest.mark.parametrize(
    ("arguments", "at_once", "threads"),
    [
        ("hydra/launcher=joblib seed=0,1", 2, 4),
        ("hydra/launcher=joblib hydra.launcher.n_jobs=2 seed=0,1,2", 2, 4),
        ("hydra/launcher=submitit_local seed=0,1,2", 3, 2),
        ("hydra/launcher=submitit_local hydra.launcher.cpus_per_task=4 seed=0,1,2", 2, 4),
    ],
)
def test_jobs_share_out_the_cores(arguments, at_once, threads, monkeypatch):
    monkeypatch.setattr("joblib.cpu_count", lambda only_physical_cores: 8)
    monkeypatch.setattr("torch.get_num_threads", lambda: 8)
    resources = resources_for(planned(arguments.split()))
    assert (resources.at_once, resources.threads) == (at_once, threads)


def test_jobs_are_numbered_as_hydra_numbers_them_and_named_as_typed(own_files):
    save("presets/experiment/two.yaml", "# @package _global_\nhydra: {sweeper: {params: {seed: 'range(2)'}}}")
    jobs = planned(["--config-dir=presets", "experiment=two", "task=wdbc,mine.yaml"]).jobs
    assert [(job.folder.name, *job.swept.values()) for job in jobs] == [
        ("0", "0", "wdbc"),
        ("1", "0", "mine.yaml"),
        ("2", "1", "wdbc"),
        ("3", "1", "mine.yaml"),
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-m task=wdbc seed=0,-1", "seed must"),
        ("-m task=wdbc,wbc hydra/launcher=joblib", "breast-cancer-wisconsin.data"),
        ("-m task=wdbc seed=0,-1 --config-dir .", "seed must"),
        ("hydra.mode=MULTIRUN task=wdbc seed=0,-1", "seed must"),
        ("-m device=cpu,cuda:99 hydra/launcher=submitit_local", "Use device=cpu"),
        ("-m task=wdbc seed=0,1 run_dir=.", "other files"),
        ("-m hydra/launcher=submitit_slurm", "not on PATH"),
        ("-m hydra/launcher=submitit_local hydra.launcher.tasks_per_node=2", "one process"),
        ("-m hydra/launcher=basic,joblib", "one value"),
        ("-m seed=interval(0,1)", "no values"),
        ("-m seed=0,1 hydra.sweep.subdir=same", "one folder"),
        ("-m max_added_error=0.02,0.001", "Job 1 max_added_error=0.001: Too few rows"),
        ("-m hydra.launcher=joblib", "with a slash"),
        ("-m hydra.launcher.n_jobs=2", "--cfg hydra"),
        ("-m +hydra.callbacks.mine._target_=mine.Callback", "Remove hydra/sweeper and hydra.callbacks"),
        ("-m --cfg job", "does not go with -m"),
        ("hydra/launcher=submitit_slurm", "Add -m"),
    ],
)
def test_a_bad_sweep_gets_one_line_and_writes_nothing(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PATH", "")
    (tmp_path / "mine.txt").touch()
    assert main(["run", *arguments.split()]) == 2
    printed = capsys.readouterr().err
    assert message in printed and printed.count("\n") == 1
    assert [path.name for path in tmp_path.iterdir()] == ["mine.txt"]


@pytest.mark.parametrize(("launcher", "extra"), [("joblib", "joblib"), ("submitit_slurm", "submitit")])
def test_a_missing_launcher_names_its_extra(launcher, extra, monkeypatch, capsys):
    Plugins.instance()
    monkeypatch.delitem(ConfigStore.instance().repo["hydra"]["launcher"], f"{launcher}.yaml")
    assert sweep(f"hydra/launcher={launcher}") == 2
    assert f"pip install 'hydra-{extra}-launcher" in capsys.readouterr().err


def test_torchrun_is_refused(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    with pytest.raises(InputError, match="Remove -m"):
        run_command(["-m", "seed=0,1"])  # below the entry point, which would wait for the other rank


def test_the_widest_table_fits_80_columns_and_users_text_stays_text(capsys):
    def report(classes, error, deferred=0, guarantee=None, added_error=None, mac_ratio=None):
        test = {"samples": 100, "added_error": added_error, "mac_ratio": mac_ratio}
        test["cascade"] = {"error": error, "deferred": deferred}
        return json.dumps(
            {"task": {"classes": classes}, "guarantee": guarantee, "test": test | {"fallback": None}}
        )

    reports = [
        report(["a"], 0.01, 0, {"certified": True, "validation_macs": 16985.2}, 0.0009, 135),
        report(["a"], 0.125, 25),
        report([], 1234.56),
        "{",
        None,
    ]
    targets = ["=1+1", "[red]x", "\x1b[2J", "long" * 20, "-1"]
    jobs = [SweepJob(n, Path("s"), Path(f"s/{n}"), {"task.target": name}) for n, name in enumerate(targets)]
    for job, text in zip(jobs[:4], reports, strict=False):
        save(job.folder / "report.json", text)
    assert sweep_table.save_and_show(Path("s"), jobs, Console(width=80)) == 2
    printed, table = capsys.readouterr().out, table_in("s")
    assert max(map(len, printed.splitlines())) <= 80 and "…" not in printed and "\x1b" not in printed
    for shown in (
        "yes +0.09% 135.0x 16,985",
        "12.50%",
        "(25.0%)",
        "1,235",
        "[red]x",
        "damaged",
        "unfinished",
    ):
        assert shown in words(printed)
    assert table["task.target"].tolist() == ["'=1+1", *targets[1:]]
    assert table["rmse"].notna().tolist() == [False, False, True, False, False]
