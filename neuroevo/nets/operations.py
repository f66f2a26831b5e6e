"""What a node does with its sum `a`, written once for every back end.

The steps are in the syntax that Python and C share. Each gives the next `a`, and `b` is a formula's second
argument. A back end supplies where, exp, tanh, sin, cos, log and abs. NaN must stay NaN, so comparisons
stand in for min and max.
"""

from neuroevo.nets.activations import NAMES

UNIT = "where(a < -1, -1, where(a > 1, 1, a))"
SATURATE = "where(a < -3.4028234e38, -3.4028234e38, where(a > 3.4028234e38, 3.4028234e38, a))"

ACTIVATIONS: dict[str, tuple[str, ...]] = {
    "identity": (),
    "relu": ("where(a < 0, 0, a)",),
    "sigmoid": ("1 / (1 + exp(-a))",),
    "bipolar_sigmoid": ("tanh(a / 2)",),
    "tanh": ("tanh(a)",),
    "gaussian": ("exp(-a * a / 2)",),
    "gaussian_complement": ("1 - exp(-a * a / 2)",),
    "step": ("where(a > 0, 1, where(a <= 0, 0, a))",),
    "sine": ("sin(a)",),
    "abs": ("abs(a)",),
    "ramp": ("where(a < 0, 0, where(a > 1, 1, a))",),
    "bipolar_ramp": (UNIT,),
    "square": (UNIT, "a * a"),
    "cube": (UNIT, "a * a * a"),
    "exp": ("exp(where(a > 1, 1, a))",),
}
FUNCTIONS = {
    "add": "a + b",
    "sub": "a - b",
    "mul": "a * b",
    "div": "a / where(b == 0, 1, b)",
    "sin": "sin(a)",
    "cos": "cos(a)",
    "log": "log(where(a == 0, 1, abs(a)))",
    "exp": "exp(a)",
    "tanh": "tanh(a)",
    "abs": "abs(a)",
    "min": "where((a < b) | (a != a), a, b)",
    "max": "where((a > b) | (a != a), a, b)",
}

# By code. An activation keeps the code that it has in a graph.
OPERATIONS = (*(ACTIVATIONS[name] for name in NAMES), *((step, SATURATE) for step in FUNCTIONS.values()))
FUNCTION_CODES = {name: len(NAMES) + number for number, name in enumerate(FUNCTIONS)}
