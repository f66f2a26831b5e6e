"""The activations and formula functions as source text, from which every back end generates its code.

An operation is a sequence of expressions in the syntax that Python and C share. `a` starts as the node's
weighted sum, and each expression gives the next `a`. `b` is a function's second argument. A back end supplies
where, exp, tanh, sin, cos, log and abs. Comparisons replace min and max, because NaN must stay NaN.
"""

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

NAMES = tuple(ACTIVATIONS)  # a graph stores an activation as its position here
# Indexed by code: first the activations, with the codes that a graph uses, and then the formulas' functions.
OPERATIONS = (*ACTIVATIONS.values(), *((step, SATURATE) for step in FUNCTIONS.values()))
FUNCTION_CODES = {name: len(NAMES) + number for number, name in enumerate(FUNCTIONS)}
