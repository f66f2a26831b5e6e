from dataclasses import replace

import pytest

from neuroevo.data.inputs import profile_inputs
from neuroevo.data.splits import SplitSettings
from neuroevo.data.splitter import Splitter
from neuroevo.evolve.fitness import Fitness, objectives_for
from neuroevo.evolve.objectives import ObjectiveSettings
from neuroevo.evolve.search import Problem, SearchSettings, SelectionSettings


@pytest.fixture(scope="session")
def new_search(blobs):
    splitter = Splitter(blobs(600), SplitSettings())
    splits = splitter.splits(splitter.parts(calibrate=False, test=False))

    def make(
        designer,
        tuner,
        population=8,
        generations=10,
        select=False,
        halvings=None,
        scoring="auto",
        shape=(8,),
        **search,
    ):
        train, validation = (
            replace(rows, x=rows.x.view(-1, *shape)) for rows in (splits.train, splits.validation)
        )
        objectives = objectives_for(splits.task.classes, ObjectiveSettings(scoring=scoring), None)
        problem = Problem(
            train=train,
            validation=validation,
            profile=profile_inputs(train.x),
            fitness=Fitness(*objectives, mac_penalty=1e-4),
            tuner=tuner,
            settings=SearchSettings(
                population=population,
                generations=generations,
                halvings=halvings,
                **search,
                instance_selection=SelectionSettings(enabled=select, period=2),
            ),
        )
        return designer.searches(problem)[0]

    return make
