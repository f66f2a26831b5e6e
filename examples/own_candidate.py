"""Your own small network competes with the evolved ones for a stage. Run it in a copy of this folder."""

import shapes
from torch import nn
from torchvision.transforms import Normalize

import neuroevo
from neuroevo.evolve.search import SearchSettings
from neuroevo.evolve.tuners.hybrid import HybridTuner

# Leave these out for a full search.
short = neuroevo.Settings(
    search=SearchSettings(generations=1, population=3), tuner=HybridTuner(steps=5, polish=1)
)

train_set = shapes.Shapes(600)
unseen = shapes.Shapes(900, seed=1)
normalise = Normalize(shapes.MEAN, shapes.SPREAD)
large, small = (nn.Sequential(normalise, shapes.trained(train_set, width)) for width in (32, 4))
# A bare module will do if its outputs are in the order of the task's classes.
mine = {"small": {"model": small, "classes": shapes.CLASSES}}
cascade = neuroevo.fit_cascade(
    train_set,
    held_out=unseen,
    fallback=large,
    max_added_error=0.03,
    classes=shapes.CLASSES,
    candidates=mine,
    settings=short,
    run_dir="outputs/own_candidate",
)

cascade = neuroevo.load("outputs/own_candidate", fallback=large, candidates=mine)
print("Stages:", [stage.name for stage in cascade.stages])
