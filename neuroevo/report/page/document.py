"""The page as a list of parts. Each is a template, and a function that gives its values."""

import logging
from collections.abc import Callable
from functools import cache
from typing import Any

import jinja2
from markupsafe import Markup

from neuroevo.report.page import (
    classes,
    examples,
    fit,
    flow,
    formats,
    history,
    networks,
    saving,
    verdict,
)
from neuroevo.report.result import Result

# A function gives None where its part does not apply.
PARTS: dict[str, Callable[[Result], dict[str, Any] | None]] = {
    "verdict": verdict.headline,
    "saving": saving.trade_off,
    "flow": flow.stages,
    "comparison": fit.comparison,
    "confusion": classes.confusion,
    "predicted": fit.predicted,
    "rivals": saving.rivals,
    "cost": lambda result: result.report,
    "classes": classes.by_class,
    "formula": networks.formulas,
    "examples": examples.examples,
    "networks": networks.networks,
    "history": history.history,
}


def document(result: Result) -> str:
    parts = [_part(name, result) for name in PARTS]
    return _environment().get_template("page.html").render(result.report, parts=parts)


def _part(name: str, result: Result) -> Markup:
    try:
        if (values := PARTS[name](result)) is None:
            return Markup()
        return Markup(_environment().get_template(f"{name}.html").render(values))
    except Exception as error:
        logging.getLogger(formats.LOGGER).warning(
            "The %s part of report.html could not be drawn: %r", name, error
        )
        return Markup(_environment().get_template("fault.html").render(name=name, error=repr(error)))


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("neuroevo.report.page"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= formats.FILTERS
    return environment
