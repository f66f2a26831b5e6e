"""Training the rivals. Several share each batch, since drawing it costs as much as a small net's step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from neuroevo.candidates.rivals import Rival
from neuroevo.core.checkpoints import Checkpoints
from neuroevo.core.progress import Progress
from neuroevo.core.seeds import generator
from neuroevo.data.rows import Rows
from neuroevo.evolve.objectives import Objective
from neuroevo.train.distillation import TeacherLogits

BATCH_SIZE, STEPS_PER_SAVE = 128, 500
WEIGHT_DECAY = 0.1
PRUNING_STARTS, PRUNING_ENDS, CUTS = 0.05, 0.6, 40  # the first two are shares of a course


@dataclass(frozen=True, kw_only=True)
class Course:
    name: str
    steps: int
    learning_rate: float
    taught: bool = True  # the fallback's scores on augmented rows; else the labels of the rows as they are
    edges: int | None = None  # what to prune the first net down to; it never regains an edge


@dataclass(frozen=True, kw_only=True)
class Coach:
    train: Rows
    lessons: TeacherLogits
    objective: Objective
    seed: int
    progress: Progress
    checkpoints: Checkpoints

    @torch.enable_grad()
    def run(self, course: Course, rivals: Sequence[Rival]) -> None:
        """Train `rivals` in place, from wherever an interrupted run left this course."""
        nets = nn.ModuleList(rivals).requires_grad_()
        optimiser = torch.optim.AdamW(
            nets.parameters(), betas=(0.9, 0.99), weight_decay=WEIGHT_DECAY, fused=True
        )
        first_edges = sum(int(weight.count_nonzero()) for weight in rivals[0].weights)
        starts, done = range(0, course.steps, STEPS_PER_SAVE), 0
        if state := self.checkpoints.load(course.name):
            done = _restore(state, nets, optimiser)
        with self.progress.phase(f"Rival {course.name}", len(starts), done) as advance:
            for number, start in list(enumerate(starts))[done:]:
                rng = generator(self.seed, f"rival {course.name}", number)
                masks = [(weight != 0).float() for weight in rivals[0].weights] if course.edges else []
                for step in range(start, min(start + STEPS_PER_SAVE, course.steps)):
                    if course.edges and (edges := _edges_at(step, course.steps, first_edges, course.edges)):
                        masks = _largest(rivals[0], edges)
                    optimiser.param_groups[0]["lr"] = course.learning_rate * _rate(step, course)
                    x, targets = self._batch(course, rng)
                    loss = self.objective.surrogate(torch.stack([net(x) for net in nets]), targets)
                    optimiser.zero_grad()
                    loss.mean(1).sum().backward()
                    optimiser.step()
                    for weight, mask in zip(rivals[0].weights, masks, strict=False):
                        weight.detach().mul_(mask)
                self.checkpoints.save(course.name, _state(number + 1, nets, optimiser))
                advance(f"loss {loss.mean().item():.3f}")
        nets.requires_grad_(False).zero_grad()

    def _batch(self, course: Course, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        x, y = self.train.x, self.train.y
        rows = torch.as_tensor(rng.choice(len(y), min(BATCH_SIZE, len(y)), replace=False), device=x.device)
        return self.lessons.of(x, rows, rng) if course.taught else (x[rows], y[rows])


def _rate(step: int, course: Course) -> float:
    """A warm-up, then a decline to 0. Under pruning it stays up for longer, to mend each cut."""
    share = step / course.steps
    return min((share + 1 / course.steps) / 0.03, 1, (1 - share) / (0.6 if course.edges else 0.97))


def _edges_at(step: int, steps: int, first: int, last: int) -> int | None:
    """The edges to keep if a cut falls on this step: Zhu and Gupta's cubic schedule."""
    start, end = int(PRUNING_STARTS * steps), int(PRUNING_ENDS * steps)
    if not start <= step <= end or (end - step) % math.ceil((end - start + 1) / CUTS):
        return None
    return round(last + max(first - last, 0) * ((end - step) / max(end - start, 1)) ** 3)


@torch.no_grad()
def _largest(rival: Rival, edges: int) -> list[Tensor]:
    """Masks that keep `edges` weights: in each layer its largest, and none that leads nowhere.

    One bar for all layers could empty a layer of small weights. So a squared weight is measured against the
    sum of those in its layer that are at least as large (LAMP; Lee and others, 2021).
    """
    scores = []
    for weight, live in zip(rival.weights, rival.live_edges(), strict=True):
        squares, order = (weight * live).flatten().square().sort(descending=True, stable=True)
        shares = squares / squares.cumsum(0).clamp(min=1e-30)
        scores.append(torch.empty_like(shares).scatter_(0, order, shares).view_as(weight))
    joint = torch.cat([score.flatten() for score in scores])
    floor = joint.kthvalue(len(joint) - edges).values if edges < len(joint) else 0
    return [(score > floor).float() for score in scores]


def _state(done: int, nets: nn.Module, optimiser: torch.optim.Optimizer) -> dict[str, Any]:
    def arrays(tensors: dict[str, Tensor]) -> dict[str, np.ndarray]:
        return {name: tensor.cpu().numpy() for name, tensor in tensors.items()}

    moments = [arrays(moments) for _, moments in sorted(optimiser.state_dict()["state"].items())]
    return {"done": done, "nets": arrays(nets.state_dict()), "moments": moments}


def _restore(state: dict[str, Any], nets: nn.Module, optimiser: torch.optim.Optimizer) -> int:
    def tensors(arrays: dict[str, np.ndarray]) -> dict[str, Tensor]:
        return {name: torch.tensor(array) for name, array in arrays.items()}

    nets.load_state_dict(tensors(state["nets"]))
    optimiser.load_state_dict(
        optimiser.state_dict() | {"state": dict(enumerate(map(tensors, state["moments"])))}
    )
    return state["done"]
