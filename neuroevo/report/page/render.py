"""Drawing the page, whatever goes wrong."""

import html
import logging

from neuroevo.report.result import Result

LOGGER = logging.getLogger("neuroevo.runs.page")  # the name that the manual gives


def render(result: Result) -> str:
    """A fault in drawing is logged and shown on the page, never raised, as it would lose a trained run."""
    try:
        from neuroevo.report.page.document import document  # matplotlib is slow to import

        page = document(result, LOGGER)
    except Exception as error:
        LOGGER.warning("report.html could not be drawn: %r", error)
        page = (
            '<!doctype html><meta charset="utf-8"><title>neuroevo</title>'
            f"<p>This page could not be drawn: {html.escape(repr(error))}. The figures are in report.json."
        )
    return page.encode(errors="replace").decode()  # a file's name need not be valid Unicode
