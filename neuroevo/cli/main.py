"""The `neuroevo` command. It imports a subcommand only to run it, so that help is instant."""

import atexit
import gc
import io
import sys
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from importlib import import_module
from importlib.metadata import version

from neuroevo.core import torchrun
from neuroevo.core.errors import InputError
from neuroevo.core.progress import escaping_output

COMMANDS = ("run", "inspect", "predict", "measure", "recalibrate", "export")
HELP = """\
Usage: neuroevo run|inspect|predict|measure|recalibrate|export [KEY=VALUE ...]

Evolve tiny sparse networks that answer the easy inputs, and leave the rest to a conventional one.

  neuroevo run                                  the embedded digits, in under a minute
  neuroevo run task=mnist max_added_error=0.0017
  neuroevo run task=table task.path=FILE task.target=COLUMN
  neuroevo run task=text task.path=FILE fallback=hub fallback.name=NAME max_disagreement=0.01
  neuroevo run task=gym task.env=CartPole-v1    a policy for a Gymnasium environment
  neuroevo run -m task=wbc,wdbc seed=0,1,2      every combination, a subfolder for each
  neuroevo run --cfg job [KEY=VALUE ...]        print every setting, and stop
  neuroevo inspect task=...                     how the data is read and split; no training
  neuroevo predict run_dir=DIR input=PATH output=FILE.csv [audit=0.02]
  neuroevo measure run_dir=DIR [input=PATH]     time and energy here; with new rows, whether the budget holds
  neuroevo recalibrate run_dir=DIR input=PATH output=NEW_DIR [fallback.weights=FILE]
                                                certify the stages again, with no search
  neuroevo export run_dir=DIR output=FILE.onnx|FILE.c

  task        digits, mnist, fashion_mnist, cifar10, wbc, wdbc, table, image_folder, text, torch, gym
  designer    auto, neat, conv, ga, gp, ga_gp, hyperneat, cgp, sane, esp
  tuner       hybrid, cma, ga, auto, mutation
  fallback    auto, cnn, mlp, custom, hub, none: the network that answers what the small ones defer
  experiment  evolved_cascade, gradient_free, classic_neat, adaptive_ensemble

  max_added_error   the most that the cascade may add to the fallback's error, as a fraction
  max_disagreement  in its place, with no labels: the share of answers that may differ from the fallback's
  rivals=true       also certify simpler first stages, to see whether one does as well
  data_dir, run_dir, seed, device (auto, cpu, cuda)

Your own code is named by a _target_, and the keys beside it are its arguments:

  fallback=custom fallback.model._target_=MODULE.CLASS fallback.weights=FILE
  candidates.NAME.model._target_=...            a small model that competes as a stage
  designer._target_=..., tuner._target_=..., objective._target_=...
"""


def main(arguments: list[str] | None = None) -> int:
    if arguments is None:  # the process is ours
        _collect_rarely(sys.argv[1:2] == ["run"])
    with nullcontext() if torchrun.is_first() else redirect_stdout(io.StringIO()):
        status, message = _command(sys.argv[1:] if arguments is None else arguments)
    if message and torchrun.is_first():
        print(message, file=sys.stderr)
    return status


def _collect_rarely(trains: bool) -> None:
    """Looking for cycles among torch's objects and a table's rows takes a third of a short command."""
    atexit.register(gc.freeze)
    if not trains:  # there, a few objects in a cycle could hold large tensors
        gc.set_threshold(100_000)


def _command(arguments: list[str]) -> tuple[int, str]:
    if not arguments or {"-h", "--help"} & set(arguments):
        print(HELP, end="")
        return 0, ""
    if arguments == ["--version"]:
        print(version("neuroevo"))
        return 0, ""
    if "" not in sys.path:  # a console script cannot otherwise import the user's modules from here
        sys.path.append("")
    try:
        with escaping_output(), _together():
            if arguments[0] not in COMMANDS:
                raise InputError(
                    f"There is no command {arguments[0]!r}; the commands are: {', '.join(COMMANDS)}."
                )
            if arguments[0] == "run" or torchrun.is_first():  # only a run is shared
                import_module(f"neuroevo.cli.{arguments[0]}").main(arguments[1:])
    except (InputError, OSError) as error:
        return 2, f"Error: {error}"
    except MemoryError as error:
        return 2, f"Error: Out of memory{f' ({error})' if str(error) else ''}. Free some, and try again."
    except KeyboardInterrupt:
        return 130, "Interrupted."
    return 0, ""


def _together() -> AbstractContextManager:
    """Under torchrun the ranks join first of all, so that rank 0 hears of whatever another refuses."""
    alone = torchrun.world_size() == 1
    return nullcontext() if alone else import_module("neuroevo.core.process_group").joined()
