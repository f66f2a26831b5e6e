"""Putting the page together from its parts.

Each part is a template in templates/, which gets the report and the values from the part's function.
"""

from collections.abc import Callable
from functools import cache
from inspect import getmembers, isfunction
from logging import Logger
from typing import Any, cast
from unicodedata import east_asian_width

import jinja2
from markupsafe import Markup

from neuroevo.report import comparisons, control, formats, reading, verdict
from neuroevo.report.page import classes, examples, fit, headline, history, networks, plans, saving
from neuroevo.report.page import control as policy
from neuroevo.report.result import ControlResult, Result

# In the order of the page. A function returns None if its part does not apply to the run.
PARTS: dict[str, Callable[[Result], dict[str, Any] | None]] = {
    "verdict": headline.tiles,
    "cost": lambda result: {},
    "saving": saving.trade_off,
    "rivals": lambda result: {} if result.report["rivals"] else None,
    "flow": saving.stages,
    "comparison": fit.comparison,
    "confusion": classes.confusion,
    "predicted": fit.predicted,
    "disagreement": classes.disagreement,
    "classes": classes.by_class,
    "formula": lambda result: {} if reading.formulas(result.report["test"]) else None,
    "examples": examples.examples,
    "plans": plans.plans,
    "networks": networks.networks,
    "history": history.history,
}
POLICY_PARTS: dict[str, Callable[[ControlResult], dict[str, Any] | None]] = {
    "policy": policy.tiles,
    "returns": policy.returns,
    "front": policy.front,
    "networks": policy.net,
    "history": policy.generations,
}


def document(result: Result | ControlResult, logger: Logger) -> str:
    """Return the page as HTML. A part that fails is logged, and replaced by its error message."""
    report = result.report
    known = {**report, "report": report, "budget": report["guarantee"] and reading.budget_of(report)}
    known |= {"verdict": verdict, "reading": reading, "comparisons": comparisons, "control": control}

    def drawn(template: str, **values: Any) -> Markup:
        return Markup(_environment().get_template(f"{template}.html").render(known | values))

    parts = []
    wanted = cast(dict[str, Any], PARTS if isinstance(result, Result) else POLICY_PARTS)
    for name, values_of in wanted.items():
        try:
            if (values := values_of(result)) is not None:
                parts.append(drawn(name, **values))
        except Exception as error:
            logger.warning("The %s part of report.html could not be drawn: %r", name, error)
            parts.append(drawn("fault", name=name, error=repr(error)))
    return drawn("page", parts=parts)


def short(name: object, room: int) -> str:
    """Shorten a name to about the width of `room` lower-case letters.

    The middle is cut out, because names often differ only at the end.
    """
    text = str(name)
    width = sum(2 if east_asian_width(letter) in "WF" else 1.45 if letter.isupper() else 1 for letter in text)
    if width <= room:
        return text
    length = int(room * len(text) / width)
    return f"{text[: (length - 1) // 2]}\N{HORIZONTAL ELLIPSIS}{text[-(length // 2) :]}"


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("neuroevo.report.page"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(getmembers(formats, isfunction), short=short)
    return environment
