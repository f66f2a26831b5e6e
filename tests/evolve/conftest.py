import pytest

from neuroevo.data.augment import Augment
from neuroevo.data.inputs import profile_inputs
from neuroevo.data.splits import SplitSettings, Splitter
from neuroevo.evolve.fitness import Prices, make_goal
from neuroevo.evolve.objectives import ObjectiveSettings
from neuroevo.evolve.search import Searches, SearchSettings, SelectionSettings


@pytest.fixture(scope="session")
def evolution(blobs):
    splitter = Splitter(blobs(600), SplitSettings())
    splits = splitter.splits(splitter.parts(calibrate=False, test=False))

    def make(designer, tuner, population=8, generations=10, seed=0, select=False):
        return Searches(
            train=splits.train,
            validation=splits.validation,
            profile=profile_inputs(splits.train.x),
            goal=make_goal(splits.task.classes, ObjectiveSettings(), Prices(1e-4), None),
            designer=designer,
            tuner=tuner,
            settings=SearchSettings(
                population=population,
                generations=generations,
                instance_selection=SelectionSettings(enabled=select, period=2),
            ),
            augment=Augment(),
            seed=seed,
        ).evolution(designer, 0)

    return make
