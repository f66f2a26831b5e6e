"""The plans that a run tries for its fallback. Their names are the released names of the stages."""

from neuroevo.compress.plan import GraphTransform, Plan, Transform
from neuroevo.compress.transforms.blocks import DropBlocks
from neuroevo.compress.transforms.distil import Distil
from neuroevo.compress.transforms.exits import EarlyExits
from neuroevo.compress.transforms.quantise import Quantise
from neuroevo.compress.transforms.resolution import LowerResolution
from neuroevo.runtimes.sparse import SparseRuntime

# After a transform of the module: recover the accuracy, and then use int8 wherever that is possible.
RECOVER = (Distil(), Quantise(required=False))

COMPILED = Plan("compiled copy", runtime=SparseRuntime.name)
FLOAT = Plan("float copy")
INT8 = Plan("int8 copy", (Quantise(float_layers=None),))
INT8_WITH_EXITS = Plan(INT8.name, (*INT8.transforms, EarlyExits()), exit_name="exit {number}")
SLIM = Plan("slim copy", (LowerResolution(), DropBlocks(), *RECOVER))


def plan_for(item: Transform | Plan) -> Plan:
    """Return the plan for an item of the setting `compression`. `RECOVER` follows a bare transform."""
    if isinstance(item, Plan):
        return item
    return Plan(type(item).__name__, (item,) if isinstance(item, GraphTransform) else (item, *RECOVER))
