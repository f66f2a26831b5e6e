"""Training the built-in fallback network. This is the only module that uses Lightning."""

import logging
import math
import re
import signal
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
import torch.distributed as dist
import torch.nn.functional as F
from pytorch_lightning.accelerators import CUDAAccelerator
from pytorch_lightning.callbacks import LambdaCallback
from pytorch_lightning.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from pytorch_lightning.strategies import DDPStrategy
from torch import Tensor
from torch.optim.lr_scheduler import OneCycleLR

from neuroevo.cascade.models.dense import DenseNetwork
from neuroevo.cascade.models.settings import FallbackSettings
from neuroevo.core.checkpoints import Checkpoints
from neuroevo.core.errors import InputError
from neuroevo.core.progress import Advance, LogHistory, Progress
from neuroevo.core.ranks import LostRankError, Ranks
from neuroevo.core.seeds import generator
from neuroevo.core.torch_state import overridden
from neuroevo.data.augment import Augment, moved
from neuroevo.data.ranges import without_outliers
from neuroevo.data.rows import Rows
from neuroevo.data.splits import Splits
from neuroevo.runtimes.model import run_batched
from neuroevo.train.batch_norm import shared_statistics

# The first learning-rate cycle takes at least this long.
MIN_EPOCHS = 15
MIN_STEPS = 1_500
# An MLP gets further cycles, each twice as long as the last, within these limits.
MAX_CYCLES = 5
MAX_STEPS = 200_000


class Epochs:
    """Yields shuffled, augmented batches. Those of an epoch depend only on the seed and on `epoch`.

    Each item is this rank's inputs and labels, which may be empty, and the size of the whole batch.
    """

    def __init__(self, rows: Rows, augment: Augment, batch_size: int, seed: int, ranks: Ranks) -> None:
        self.rows = rows
        self.augment = augment
        self.batch_size = batch_size
        self.seed = seed
        self.rank = ranks.rank
        self.n_ranks = ranks.size
        self.epoch = 0

    def __len__(self) -> int:
        return math.ceil(len(self.rows) / self.batch_size)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor, int]]:
        rng = generator(self.seed, "fallback epoch", self.epoch)
        order = torch.as_tensor(rng.permutation(len(self.rows)), device=self.rows.x.device)
        for batch in order.tensor_split(len(self)):
            part = slice(self.rank, None, self.n_ranks)
            x = self.rows.x[batch[part]]
            if self.n_ranks == 1:
                x = self.augment(x, rng)
            elif self.augment.active:  # maps are drawn for the whole batch, so all ranks draw the same
                x = moved(x, self.augment.maps(len(batch), x, rng)[part])
            yield x, self.rows.y[batch[part]], len(batch)


class FallbackModule(pl.LightningModule):
    """The network with its optimiser. It saves its own state, as Lightning's checkpoints are pickles."""

    def __init__(
        self, network: DenseNetwork, settings: FallbackSettings, batches: Epochs, validation: Rows
    ) -> None:
        super().__init__()
        self.network = network
        self.batches = batches
        self.validation = validation
        self.history: list[dict[str, Any]] = []
        self.settings = settings
        self.before: dict[str, Tensor] = {}  # the weights at the end of the previous cycle

    def begin_cycle(self, epochs: int) -> None:
        """Start a learning-rate cycle of so many epochs, with a fresh optimiser."""
        rate = self.settings.learning_rate
        steps = epochs * len(self.batches)
        self.optimiser = torch.optim.AdamW(
            self.parameters(), rate, weight_decay=self.settings.weight_decay, fused=True
        )
        self.schedule = OneCycleLR(self.optimiser, rate, total_steps=steps, pct_start=0.15)

    def forward(self, x: Tensor) -> Tensor:
        return self.network(x)

    def configure_optimizers(self) -> Any:
        return {"optimizer": self.optimiser, "lr_scheduler": {"scheduler": self.schedule, "interval": "step"}}

    def training_step(self, batch: tuple[Tensor, Tensor, int]) -> Tensor:
        x, y, batch_size = batch
        if self.batches.n_ranks == 1:
            return F.cross_entropy(self(x), y)
        # DDP takes the mean over ranks, whose parts may differ in size.
        return F.cross_entropy(self(x), y, reduction="sum") * (self.batches.n_ranks / batch_size)

    def validation_error(self) -> float:
        scores = run_batched(self.network.eval(), self.validation.x)
        self.network.train()
        if not scores.isfinite().all():
            raise InputError("The fallback's training diverged. Lower fallback.learning_rate.")
        return (scores.argmax(1) != self.validation.y).double().mean().item()

    def end_epoch(self, error: float) -> None:
        self.batches.epoch += 1
        self.history.append({"part": "fallback", "step": self.batches.epoch, "validation_error": error})

    def progress(self) -> dict[str, Any]:
        """Return the state from which `restore` continues the training, as arrays and JSON."""

        def arrays(tensors: dict[str, Tensor]) -> dict[str, np.ndarray]:
            return {name: tensor.cpu().numpy() for name, tensor in tensors.items()}

        optimiser = self.optimiser.state_dict()
        return {
            "history": self.history,
            "network": arrays(self.network.state_dict()),
            "before": arrays(self.before),
            "moments": [arrays(moments) for _, moments in sorted(optimiser["state"].items())],
            "groups": optimiser["param_groups"],
            "schedule": self.schedule.state_dict(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        def tensors(arrays: dict[str, np.ndarray]) -> dict[str, Tensor]:
            return {name: torch.tensor(array) for name, array in arrays.items()}

        self.before = tensors(state["before"])
        self.network.load_state_dict(tensors(state["network"]))
        moments = dict(enumerate(map(tensors, state["moments"])))
        self.optimiser.load_state_dict({"state": moments, "param_groups": state["groups"]})
        self.schedule.load_state_dict(state["schedule"])


def train_fallback(
    splits: Splits,
    settings: FallbackSettings,
    augment: Augment,
    seed: int,
    progress: Progress,
    checkpoints: Checkpoints,
    ranks: Ranks | None = None,
) -> tuple[DenseNetwork, list[dict[str, Any]]]:
    """Train the built-in fallback on the training rows. Return it, and a history entry for each epoch.

    Learning-rate cycles follow each other until one fails to lower the validation error. That cycle is
    undone, unless it is the first. Training continues from `checkpoints` if they hold an earlier attempt.
    """
    ranks = ranks or Ranks()
    shape = splits.train.x.shape[1:]
    device = splits.train.x.device
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(generator(seed, "fallback weights").integers(2**62)))
        network = DenseNetwork.built_in(settings.kind_for(len(shape)), shape, len(splits.task.classes))
    train = replace(splits.train, x=without_outliers(splits.train.x, splits.train.cluster))
    network.to(device).fit_scaling(train.x)
    batches = Epochs(train, augment, settings.batch_size, seed, ranks)
    module = FallbackModule(network, settings, batches, splits.validation)
    if state := ranks.first(lambda: checkpoints.load("fallback")):
        module.history = state["history"]
        batches.epoch = len(module.history)
        progress.log(module.history)

    for start, end in _cycles(settings, network.kind, len(batches)):
        if batches.epoch > end:  # an interrupted run was past this cycle
            continue
        module.begin_cycle(end - start)
        if state:
            module.restore(state)
            state = None
        if batches.epoch < end:
            with progress.phase("Fallback", end - start, batches.epoch - start) as advance:
                _train(module, end - batches.epoch, advance, progress.log, checkpoints, ranks)
        errors = [row["validation_error"] for row in module.history]
        # The first cycle has no earlier one to beat, so it must beat its own first half.
        error_to_beat = errors[start - 1] if start else min(errors[: end // 2], default=0)
        if errors[-1] >= error_to_beat:
            if start:
                network.load_state_dict(module.before)
                del module.history[start:]
            break
        module.before = {name: tensor.clone() for name, tensor in network.state_dict().items()}
    if ranks.size > 1:  # machines may round their steps differently
        network.load_state_dict(ranks.first(network.cpu().state_dict))
    return network.to(device).eval().requires_grad_(False), module.history


def _cycles(settings: FallbackSettings, kind: str, steps_per_epoch: int) -> list[tuple[int, int]]:
    """Return the epochs at which each cycle starts and ends. A CNN needs only one cycle."""
    first = settings.epochs or max(MIN_EPOCHS, math.ceil(MIN_STEPS / steps_per_epoch))
    more = [] if settings.epochs or kind == "cnn" else [first * (2**n - 1) for n in range(2, MAX_CYCLES + 1)]
    return list(pairwise([0, first, *(end for end in more if end * steps_per_epoch <= MAX_STEPS)]))


def _train(
    module: FallbackModule,
    epochs: int,
    advance: Advance,
    log: LogHistory,
    checkpoints: Checkpoints,
    ranks: Ranks,
) -> None:
    """Run Lightning for so many `epochs`, and validate and save a checkpoint after each."""

    def after_epoch(*_: object) -> None:
        module.end_epoch(ranks.first(module.validation_error))
        ranks.first(lambda: checkpoints.save("fallback", module.progress()))
        log(module.history)
        advance(f"validation error {module.history[-1]['validation_error']:.2%}")

    device = module.validation.x.device
    with _lightning_contained(), _placement(module.network, device, ranks) as placement:
        pl.Trainer(
            accelerator=_GPUAccelerator() if device.type == "cuda" else device.type,
            devices=[device.index or 0] if device.type == "cuda" else 1,
            max_epochs=epochs,
            callbacks=[LambdaCallback(on_train_epoch_end=after_epoch)],
            barebones=True,
            **placement,
        ).fit(module, module.batches)


class _GPUAccelerator(CUDAAccelerator):
    def setup_device(self, device: torch.device) -> None:
        """Skip Lightning's advice on TF32, which raises an error if the user has set `fp32_precision`."""
        torch.cuda.set_device(device)


class _OneDeviceEach(TorchElasticEnvironment):
    """Shows each process only its own device, so that machines may run different numbers of processes."""

    def local_rank(self) -> int:
        return 0

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        pass


@contextmanager
def _placement(network: DenseNetwork, device: torch.device, ranks: Ranks) -> Iterator[dict[str, Any]]:
    """Yield the arguments of Lightning's `Trainer` that say which processes train."""
    if ranks.size == 1:
        yield {"plugins": [LightningEnvironment()]}  # or Lightning would join any job that it finds
        return
    group = dist.new_group(backend="nccl" if device.type == "cuda" else "gloo")
    try:
        with shared_statistics(network, group):
            yield {"strategy": DDPStrategy(cluster_environment=_OneDeviceEach(), process_group=group)}
    except RuntimeError as error:
        if re.search("Connection (closed|reset)|Broken pipe", str(error)):  # gloo's errors have no type
            raise LostRankError from error
        raise
    finally:
        dist.destroy_process_group(group)


@contextmanager
def _lightning_contained() -> Iterator[None]:
    """Silence Lightning inside the block, and undo its signal handlers and cuDNN flags after it."""
    loggers = [logging.getLogger(name) for name in ("pytorch_lightning", "lightning_fabric")]
    levels = [logger.level for logger in loggers]
    on_interrupt = signal.getsignal(signal.SIGINT)
    for logger in loggers:
        logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(), overridden(torch.backends.cudnn, deterministic=True, benchmark=False):
            warnings.filterwarnings("ignore", module="pytorch_lightning|lightning_fabric")
            warnings.filterwarnings("ignore", "Grad strides do not match")  # DDP's, about an axis of length 1
            yield
    except SystemExit as stop:
        if isinstance(stop.__context__, KeyboardInterrupt):
            signal.signal(signal.SIGINT, on_interrupt)
            raise KeyboardInterrupt from None
        # Lightning's own exit on SIGTERM has status 0, which would look like success.
        raise SystemExit(stop.code or 128 + signal.SIGTERM) from None
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
