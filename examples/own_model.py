"""A faster replacement for a trained network, from Python. Run it in a copy of this folder."""

import shapes
from torch import nn
from torchvision.transforms import Normalize
from torchvision.transforms.functional import to_tensor

import neuroevo
from neuroevo.evolve.search import SearchSettings
from neuroevo.evolve.tuners.hybrid import HybridTuner

# Leave these out for a full search.
short = neuroevo.Settings(
    search=SearchSettings(generations=1, population=3), tuner=HybridTuner(steps=40, polish=15)
)

train_set = shapes.Shapes(600)
unseen = shapes.Shapes(900, seed=1)
model = shapes.trained(train_set)
transform = Normalize(shapes.MEAN, shapes.SPREAD)
cascade = neuroevo.fit_cascade(
    train_set,
    held_out=unseen,
    fallback=model,
    max_added_error=0.03,
    transform=transform,
    classes=shapes.CLASSES,
    settings=short,
    run_dir="outputs/own_model",
)
print("Certified:", cascade.report["guarantee"]["certified"])

# Later, in another program. Loading runs no code from the folder, so the model is passed in.
cascade = neuroevo.load("outputs/own_model", fallback=nn.Sequential(transform, model))
image, name = shapes.Shapes(1, seed=2)[0]
out = cascade.predict(to_tensor(image)[None])
print(f"A {name} is called a {cascade.classes[out.label[0]]} by stage {out.stage[0]}.")
