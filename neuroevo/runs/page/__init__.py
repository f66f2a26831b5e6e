"""report.html: one offline page about a run."""

import html
import logging
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from neuroevo.pipeline import Result


def render(result: "Result") -> str:
    """A fault in drawing is logged and shown on the page, never raised, as it would lose a trained run."""
    try:
        from neuroevo.runs.page.document import document  # matplotlib is slow to import

        page = document(result)
    except Exception as error:
        logging.getLogger(__name__).warning("report.html could not be drawn: %r", error)
        page = (
            '<!doctype html><meta charset="utf-8"><title>neuroevo</title>'
            f"<p>This page could not be drawn: {html.escape(repr(error))}. The figures are in report.json."
        )
    return page.encode(errors="replace").decode()  # a file's name need not be valid Unicode
