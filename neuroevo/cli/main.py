"""The `neuroevo` command. A subcommand is imported only when it runs, so that `--help` is quick."""

import atexit
import gc
import io
import sys
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec

from neuroevo.core import torchrun
from neuroevo.core.errors import InputError
from neuroevo.core.escaping import escaping_output

COMMANDS = ("run", "inspect", "predict", "measure", "recalibrate", "export", "serve", "play")
HELP = """\
Usage: neuroevo run|inspect|predict|measure|recalibrate|export|serve|play [KEY=VALUE ...]

Build a cascade: cheap stages answer the easy inputs, and pass the rest to a larger model, the fallback.

  neuroevo run                                  a demo on built-in digits, in under a minute
  neuroevo run task=mnist max_added_error=0.0017
  neuroevo run task=table task.path=FILE task.target=COLUMN
  neuroevo run task=text task.path=FILE fallback=hub fallback.name=NAME max_disagreement=0.01
  neuroevo run task=gym task.env=CartPole-v1    evolve a policy for a Gymnasium environment
  neuroevo run -m task=wbc,wdbc seed=0,1,2      run every combination, each in its own subfolder
  neuroevo run --cfg job [KEY=VALUE ...]        print every setting, and stop
  neuroevo inspect task=...                     show how the data is read and split, without training
  neuroevo inspect run_dir=DIR                  show in which form the stages run on this machine
  neuroevo predict run_dir=DIR input=PATH output=FILE.csv [audit=0.02]
  neuroevo measure run_dir=DIR [input=PATH]     measure time and energy; with new rows, check the budget
  neuroevo recalibrate run_dir=DIR input=PATH output=NEW_DIR [fallback.weights=FILE]
                                                certify the stages on new rows, without a new search
  neuroevo export run_dir=DIR output=FILE.onnx|FILE.c
  neuroevo export run_dir=DIR output=BUNDLE format=bundle
                                                write a folder that is served without PyTorch
  neuroevo serve bundle=BUNDLE [port=8000]      answer HTTP requests from a bundle
  neuroevo play run_dir=DIR output=FILE.gif     film an episode of a policy; also .png and .mp4

  task        digits, mnist, fashion_mnist, cifar10, wbc, wdbc, table, image_folder, text, torch, gym
  designer    auto, neat, conv, ga, gp, ga_gp, hyperneat, cgp, sane, esp
  tuner       hybrid, cma, ga, auto, mutation
  fallback    auto, cnn, mlp, custom, hub, none: the model that answers the inputs that stages pass on
  experiment  evolved_cascade, gradient_free, classic_neat, adaptive_ensemble

  max_added_error   the most that the cascade may add to the fallback's error, as a fraction
  max_disagreement  a budget without labels: the share of answers that may differ from the fallback's
  rivals=true       also certify simpler first stages, to compare them with the evolved ones
  data_dir, run_dir, seed, device (auto, cpu, cuda)

To use your own code, name it in a _target_. The keys beside it are its arguments:

  fallback=custom fallback.model._target_=MODULE.CLASS fallback.weights=FILE
  candidates.NAME.model._target_=...            a small model that competes as a stage
  designer._target_=..., tuner._target_=..., objective._target_=..., compression._target_=...
"""


def main(arguments: list[str] | None = None) -> int:
    """Run a command, by default that of `sys.argv`. Return 0, or 2 after an error, or 130 if interrupted."""
    if arguments is None:  # this process runs only the command
        _collect_rarely(sys.argv[1:2] == ["run"])
    with nullcontext() if torchrun.is_first() else redirect_stdout(io.StringIO()):
        status, message = _run_command(sys.argv[1:] if arguments is None else arguments)
    if message and torchrun.is_first():
        print(message, file=sys.stderr)
    return status


def _collect_rarely(trains: bool) -> None:
    """Run the garbage collector less often. It would take a third of the time of a short command."""
    atexit.register(gc.freeze)
    if not trains:  # in training, a few objects in a cycle could hold large tensors
        gc.set_threshold(100_000)


def _run_command(arguments: list[str]) -> tuple[int, str]:
    """Run the command, and return its exit status and its error message, which may be empty."""
    if not arguments or {"-h", "--help"} & set(arguments):
        print(HELP, end="")
        return 0, ""
    if arguments == ["--version"]:
        print(version("neuroevo"))
        return 0, ""
    if "" not in sys.path:  # a console script cannot otherwise import the user's modules from here
        sys.path.append("")
    try:
        with escaping_output(), _joined_ranks():
            if arguments[0] not in COMMANDS:
                raise InputError(f"There is no command {arguments[0]!r}. Choose from: {', '.join(COMMANDS)}.")
            if arguments[0] == "run" or torchrun.is_first():  # only `run` uses several ranks
                import_module(f"neuroevo.cli.{arguments[0]}").main(arguments[1:])
    except (InputError, OSError) as error:
        return 2, f"Error: {error}"
    except ModuleNotFoundError as error:
        if arguments[0] == "serve" or find_spec("torch"):
            raise
        return 2, f"Error: This command needs {error.name}. Install neuroevo with its dependencies."
    except MemoryError as error:
        return (
            2,
            f"Error: Out of memory{f' ({error})' if str(error) else ''}. Free some memory, and try again.",
        )
    except KeyboardInterrupt:
        return 130, "Interrupted."
    return 0, ""


def _joined_ranks() -> AbstractContextManager:
    """Under torchrun, join the ranks before anything else, so that rank 0 can report any rank's error."""
    alone = torchrun.world_size() == 1
    return nullcontext() if alone else import_module("neuroevo.core.process_group").joined()
