"""The names of the built-in designers and tuners, which Python and the command line share."""

from dataclasses import dataclass, field
from typing import Any

from neuroevo.core.errors import InputError, check_choice
from neuroevo.core.targets import build
from neuroevo.evolve.cgp import CgpDesigner
from neuroevo.evolve.coded.blocks import BlocksDesigner
from neuroevo.evolve.coded.layers import LayersDesigner
from neuroevo.evolve.conv.search import ConvDesigner
from neuroevo.evolve.hyperneat.designer import HyperNeatDesigner
from neuroevo.evolve.neat.designer import NeatDesigner
from neuroevo.evolve.neurons.esp import EspDesigner
from neuroevo.evolve.neurons.sane import SaneDesigner
from neuroevo.evolve.search import Designer, Problem, RowSearch
from neuroevo.evolve.tuners.base import SearchSize, Tuner
from neuroevo.evolve.tuners.black_box import AutoTuner, CMATuner, GATuner
from neuroevo.evolve.tuners.hybrid import HybridTuner
from neuroevo.evolve.tuners.mutation import MutationTuner

CONV_SIDE = 12  # designer=auto leaves images with a side of fewer pixels to NEAT


@dataclass(kw_only=True)
class AutoDesigner(NeatDesigner):
    """Uses `conv` for images in a certified cascade with distillation, and NEAT otherwise or if one of its
    settings is changed.
    """

    def searches(self, problem: Problem) -> list[RowSearch]:
        shape = problem.train.x.shape[1:]
        search = problem.settings
        images = len(shape) == 3 and min(shape[1:]) >= CONV_SIDE
        for_neat = self != AutoDesigner() or search.input_cost or search.instance_selection.enabled
        if images and problem.certified and problem.teacher is not None and not for_neat:
            return ConvDesigner().searches(problem)
        return super().searches(problem)


@dataclass(kw_only=True)
class BothDesigners(Designer):
    """Runs the GA designer and the GP designer, with the same budget for each."""

    ga: LayersDesigner = field(default_factory=LayersDesigner)
    gp: BlocksDesigner = field(default_factory=BlocksDesigner)
    selects_inputs = True

    def searches(self, problem: Problem) -> list[RowSearch]:
        size = problem.settings.size(self.search_size(problem))
        return [self.search(problem, size, index) for index in range(2 * size.restarts)]

    def search(self, problem: Problem, size: SearchSize, index: int) -> RowSearch:
        return (self.ga, self.gp)[index % 2].search(problem, size, index)


DESIGNERS: dict[str, Any] = {
    "auto": AutoDesigner,
    "neat": NeatDesigner,
    "conv": ConvDesigner,
    "ga": LayersDesigner,
    "gp": BlocksDesigner,
    "ga_gp": BothDesigners,
    "hyperneat": HyperNeatDesigner,
    "cgp": CgpDesigner,
    "sane": SaneDesigner,
    "esp": EspDesigner,
}
TUNERS: dict[str, Any] = {
    "hybrid": HybridTuner,
    "cma": CMATuner,
    "ga": GATuner,
    "auto": AutoTuner,
    "mutation": MutationTuner,
}
ROLES: dict[str, tuple[type, dict[str, Any]]] = {"designer": (Designer, DESIGNERS), "tuner": (Tuner, TUNERS)}


def component(role: str, given: Any) -> Any:
    """Return a designer or a tuner.

    Args:
        role: "designer" or "tuner".
        given: A built-in name, which stands for its default settings, a dict with a `_target_`, or the object
            itself.
    """
    base, options = ROLES[role]
    if isinstance(given, str):
        check_choice(role, given, options)
        return options[given]()
    if not isinstance(built := build(given, role), base):
        found = f"the class {built.__name__} itself" if isinstance(built, type) else type(built).__name__
        parent = "GraphDesigner" if base is Designer else "Tuner"
        raise InputError(
            f"{role} must be a name, or an object of a subclass of neuroevo.{parent}, not {found}."
        )
    return built


def name_of(kind: type) -> str:
    """Return the name of a built-in designer or tuner class, or else the import path of the class."""
    names = {option: name for _, options in ROLES.values() for name, option in options.items()}
    return names.get(kind, f"{kind.__module__}.{kind.__qualname__}")
