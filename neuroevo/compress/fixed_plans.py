"""The plans that a run tries for its fallback. Their names are the released names of the stages.

The int8 model keeps a small last layer and its recurrent layers in floating point. If it is so noisy that
deferring its doubtful rows would be expensive, the GA searches the precision of its layers, and those whose
rounding costs more time than it saves stay in floating point too. Padding on the right of tokens is not
computed. With AVX-512 VNNI, the kernel in `kernels/vnni.py` competes for a network of plain convolutions, if
PyTorch has one thread or many layers are narrow.

The early exits lie at about a third, a half, two thirds and five sixths of the model's time. Exits that are
not chosen as stages are removed.
"""

from collections.abc import Sequence

from neuroevo.compress.plan import GraphTransform, Plan, Transform, name_of
from neuroevo.compress.transforms.distil import Distil
from neuroevo.compress.transforms.exits import EarlyExits
from neuroevo.compress.transforms.quantise import Quantise
from neuroevo.compress.transforms.trees import FirstTrees
from neuroevo.runtimes.sparse import SparseRuntime

# After a transform of the module: recover the accuracy, and then use int8 wherever that is possible.
RECOVER = (Distil(), Quantise(float_layers=None, required=False))

COMPILED = Plan("compiled copy", runtime=SparseRuntime.name)
FLOAT = Plan("float copy", float_precision="float32")
BFLOAT16 = Plan("bfloat16 copy", float_precision="bfloat16")
FIRST_TREES = Plan("first trees", (FirstTrees(1 / 12),), float_precision="float32")
INT8 = Plan("int8 copy", (Quantise(float_layers=None),))
INT8_WITH_EXITS = Plan(INT8.name, (*INT8.transforms, EarlyExits()), exit_name="exit {number}")


def own_plans(items: Sequence[Transform | Plan]) -> list[Plan]:
    """Return a plan for each item of the setting `compression`. `RECOVER` follows a bare transform."""
    plans = []
    for position, item in enumerate(items):
        if isinstance(item, Transform):
            transforms = (item,) if isinstance(item, GraphTransform) else (item, *RECOVER)
            item = Plan(name_of(item, items[:position]), transforms)
        plans.append(item)
    return plans
