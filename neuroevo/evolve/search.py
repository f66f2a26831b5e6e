"""Setting up the searches of a run, and gathering their champions."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from neuroevo.core.checkpoints import Checkpoints
from neuroevo.core.errors import InputError, check_range
from neuroevo.core.progress import Advance, Progress
from neuroevo.core.ranks import Ranks
from neuroevo.core.seeds import generator
from neuroevo.core.torch_state import overridden
from neuroevo.data.augment import Augment
from neuroevo.data.inputs import InputProfile
from neuroevo.data.instance_selection import InstanceSelection
from neuroevo.data.rows import Rows
from neuroevo.evolve.coded.blocks import BlocksDesigner, BlocksSettings
from neuroevo.evolve.coded.layers import LayersDesigner, LayersSettings
from neuroevo.evolve.components import Designer, SearchSpace, Tuner
from neuroevo.evolve.conv.search import ConvEvolution, ConvSettings
from neuroevo.evolve.evaluator import Fitness, RowEvaluator
from neuroevo.evolve.loop import Evolution
from neuroevo.evolve.neat.designer import Neat
from neuroevo.evolve.neat.settings import NeatSettings
from neuroevo.evolve.objectives import CascadeCost
from neuroevo.evolve.tuners.hybrid import HybridTuner
from neuroevo.evolve.tuners.mutation import MutationTuner
from neuroevo.nets.graph import Graph

LARGE = 5_000_000  # training values, from which one long search does better than several short ones
MIN_SELECTED_ROWS = 256
CONV_SIDE = 12  # pixels; designer=auto leaves smaller images to NEAT
DECAY_FACTORS = (1, 4, 0.25, 16)  # restarts differ in weight decay, so that validation can choose it


@dataclass(kw_only=True)
class SelectionSettings:
    enabled: bool | None = None  # None: with tuners that score whole row sets, on rows that are not augmented
    share: float = 0.15
    period: int | None = None  # generations between draws; None: 50, or a tenth of a short run

    def __post_init__(self) -> None:
        check_range("search.instance_selection.share", self.share, 1e-6, 1)
        check_range("search.instance_selection.period", self.period, 1)


@dataclass(kw_only=True)
class SearchSettings:
    """None is chosen from the tuner and the size of the data."""

    population: int | None = None
    generations: int | None = None
    restarts: int | None = None  # independent searches for each designer, whose champions share one pool
    # Ever smaller copies of the best net. None: with designer=conv, down to 100 edges for each output;
    # else 4 if a fallback teaches, and 0 if not.
    halvings: int | None = None
    fitness_rows: int = 16_384  # at most, in each generation
    min_significance: float = 0.0
    augment: bool = True  # false: only the fallback sees augmented rows, which the smallest nets cannot fit
    # Without a fallback: what an edge, and an input that is read, add to the loss summed over all rows.
    edge_cost: float = 0.02
    input_cost: float | None = None  # None: 0 for NEAT; for the others, more than a column of noise gains
    instance_selection: SelectionSettings = field(default_factory=SelectionSettings)

    def __post_init__(self) -> None:
        check_range("search.population", self.population, 2, 100_000)
        for name in ("generations", "restarts", "fitness_rows"):
            check_range(f"search.{name}", getattr(self, name), 1)
        check_range("search.min_significance", self.min_significance, 0, 1)
        check_range("search.halvings", self.halvings, 0)
        check_range("search.edge_cost", self.edge_cost, 0)
        check_range("search.input_cost", self.input_cost, 0)

    def effort(self, designer: Any, tuner: Tuner, train: Rows, taught: bool) -> tuple[int, int, int]:
        """Population, generations and restarts. Nets `taught` by a fallback need no restarts."""
        large = train.x.numel() >= LARGE
        if isinstance(designer, ConvSettings):
            automatic = 6, 3, 1
        elif isinstance(tuner, MutationTuner):
            automatic = 150, 300, 1
        elif isinstance(tuner, HybridTuner):
            automatic = (6, 50, 1) if large else (12, 60, 1) if taught else (12, 24, 4)
        else:
            automatic = (8, 60, 1) if large else (12, 20, 1)
        return (
            self.population or automatic[0],
            self.generations or automatic[1],
            self.restarts or automatic[2],
        )


@dataclass(kw_only=True)
class AutoSettings(NeatSettings):
    """`conv` for images in a certified cascade whose fallback teaches; else NEAT."""

    def for_neat(self, search: SearchSettings) -> list[str]:
        """The settings that were changed, and that `conv` lacks or reads otherwise."""
        plain = asdict(AutoSettings())
        own = [f"designer.{name}" for name, value in asdict(self).items() if value != plain[name]]
        changed = {
            "search.halvings": search.halvings is not None,
            "search.input_cost": search.input_cost,
            "search.instance_selection.enabled": search.instance_selection.enabled,
        }
        return own + [name for name, value in changed.items() if value]


@dataclass(kw_only=True)
class BothSettings:
    """The GA and GP designers, on an even budget."""

    ga: LayersSettings = field(default_factory=LayersSettings)
    gp: BlocksSettings = field(default_factory=BlocksSettings)


DESIGNERS: dict[type, tuple[str, Any]] = {
    AutoSettings: ("neat", Neat),
    NeatSettings: ("neat", Neat),
    ConvSettings: ("conv", ConvEvolution),
    LayersSettings: ("ga", LayersDesigner),
    BlocksSettings: ("gp", BlocksDesigner),
}


class Found(NamedTuple):
    graphs: list[Graph]  # they read the task's inputs as they come
    history: list[dict[str, Any]]
    row_evaluations: int


@dataclass(frozen=True, kw_only=True)
class Searches:
    train: Rows
    validation: Rows
    profile: InputProfile
    goal: Fitness
    designer: Any
    tuner: Tuner
    settings: SearchSettings
    augment: Augment
    seed: int
    fallback_macs: int = 0
    ranks: Ranks = field(default_factory=Ranks)

    def evolution(self, designer_settings: Any, index: int) -> Evolution | ConvEvolution:
        """The search with this number, at generation 0."""
        settings, goal, tuner = self.settings, self.goal, self.tuner
        seed, taught = int(generator(self.seed, "search", index).integers(2**62)), goal.lessons is not None
        population, generations, _ = settings.effort(designer_settings, tuner, self.train, taught)
        evaluator = RowEvaluator(self.train, self.validation, self.profile, self.augment, goal, self.ranks)
        if isinstance(tuner, HybridTuner):
            factor = DECAY_FACTORS[index % len(DECAY_FACTORS)]
            tuner = replace(tuner, weight_decay=tuner.weight_decay * factor)
            if isinstance(designer_settings, ConvSettings):
                return ConvEvolution(
                    designer_settings,
                    tuner,
                    evaluator,
                    population=population,
                    generations=generations,
                    fitness_rows=settings.fitness_rows,
                    seed=seed,
                    halvings=settings.halvings,
                    fallback_macs=self.fallback_macs,
                )
        brief = SearchSpace(
            profile=self.profile,
            n_outputs=goal.objective.n_outputs,
            population=population,
            generations=generations,
            fitted=not isinstance(tuner, MutationTuner),
            large=isinstance(tuner, HybridTuner) and self.train.x.numel() >= LARGE,
        )
        designer: Designer = DESIGNERS[type(designer_settings)][1](
            designer_settings, brief, generator(seed, "designer")
        )
        return Evolution(
            designer,
            tuner,
            evaluator,
            generations=generations,
            fitness_rows=settings.fitness_rows,
            seed=seed,
            halvings=4 * taught if settings.halvings is None else settings.halvings,
            selection=self._selection(generations, seed),
        )

    def _selection(self, generations: int, seed: int) -> InstanceSelection | None:
        settings, y = self.settings.instance_selection, self.train.y
        # Gradient steps cost the same on few rows as on many, and so do batches far smaller than the data.
        helps = not isinstance(self.tuner, HybridTuner) and len(y) <= self.settings.fitness_rows
        if not (helps and not self.augment.active if settings.enabled is None else settings.enabled):
            return None
        selection = InstanceSelection(
            np.zeros(len(y)) if y.is_floating_point() else y.cpu().numpy(),
            share=settings.share,
            period=settings.period or min(50, max(1, generations // 10)),
            min_rows=MIN_SELECTED_ROWS,
            generator=generator(seed, "instance selection"),
        )
        return None if selection.takes_all_rows else selection

    def _designers(self, progress: Progress, checkpoints: Checkpoints) -> list[Any]:
        """The settings of each search."""
        designer, shape, taught = self.designer, self.train.x.shape[1:], self.goal.lessons is not None
        # config.yaml cannot tell auto from neat, so it is the history that says which designer began.
        history = self.ranks.first(lambda: (checkpoints.load("search1") or {}).get("history"))
        began = history[0]["part"].split()[0] if history else None
        images = len(shape) == 3 and min(shape[1:]) >= CONV_SIDE
        suits = images and taught and isinstance(self.goal.judge, CascadeCost)
        if isinstance(designer, AutoSettings) and suits and began != "neat":
            if stray := designer.for_neat(self.settings):
                progress.say(f"Note: {stray[0]} selects NEAT. On images, designer=conv usually saves more.")
            else:
                designer = ConvSettings()
        if began == "conv" and not isinstance(designer, ConvSettings):
            raise InputError("This run began with designer=auto. Repeat that, or set another run_dir.")
        restarts = self.settings.effort(designer, self.tuner, self.train, taught)[2]
        return ([designer.ga, designer.gp] if isinstance(designer, BothSettings) else [designer]) * restarts

    def run(self, progress: Progress, checkpoints: Checkpoints) -> Found:
        designers = self._designers(progress, checkpoints)
        steps = self.evolution(designers[0], 0).generations + 1
        with (
            progress.phase("Evolution", len(designers) * steps) as advance,
            # On a card, handing each small backward pass to another thread costs more than running it.
            torch.autograd.set_multithreading_enabled(False),
            overridden(torch.backends.cudnn, deterministic=True, benchmark=False),  # one seed, one result
        ):
            states = [
                self._search(designer, index, advance, checkpoints)
                for index, designer in enumerate(designers)
            ]
        centre, scale = self.profile.centre, self.profile.scale
        return Found(
            [Graph(**graph).reading_raw(centre, scale) for state in states for graph in state["champions"]],
            [row for state in states for row in state["history"]],
            sum(state["evaluations"] for state in states),
        )

    def _search(
        self, designer: Any, index: int, advance: Advance, checkpoints: Checkpoints
    ) -> dict[str, Any]:
        """Run one search to its end, from wherever it stood, and give its last saved state."""
        name, evolution = f"search{index + 1}", self.evolution(designer, index)
        state = self.ranks.first(lambda: checkpoints.load(name)) or {"history": []}
        history = state["history"]
        if "evolution" in state:
            evolution.load_state_dict(state["evolution"])
        for generation in range(evolution.generations):
            if generation == len(history):
                history.append({"part": f"{DESIGNERS[type(designer)][0]} {index + 1}", **evolution.step()})
                if self.ranks.leads:
                    checkpoints.save(name, {"history": history, "evolution": evolution.state_dict()})
            row = history[generation]
            phase = f"{row['phase']}: " if "phase" in row else ""
            advance(f"{phase}best {row['best_macs']:,} edges, validation loss {row['validation_loss']:.4f}")
        if "champions" not in state:
            champions = [graph.state_dict() for graph in evolution.finish()]
            evaluations = evolution.evaluator.collect_evaluations()
            state = {"history": history, "champions": champions, "evaluations": evaluations}
            if self.ranks.leads:
                checkpoints.save(name, state)
        advance(f"champions: {len(state['champions'])}")
        return state
