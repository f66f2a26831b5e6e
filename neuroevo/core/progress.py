"""Progress bars on a terminal, and a few plain lines in a log."""

import io
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich import progress as bars
from rich.console import Console

Advance = Callable[..., None]  # takes a status and, if it is not 1, the number of steps
Log = Callable[[list[dict[str, Any]]], None]  # takes all the rows of history that one part has so far


@contextmanager
def escaping_output() -> Iterator[None]:
    """Within it, a letter that the output's encoding lacks is printed as an escape, as on stderr."""
    if not isinstance(stream := sys.stdout, io.TextIOWrapper):
        yield
        return
    before = stream.errors
    stream.reconfigure(errors="backslashreplace")
    try:
        yield
    finally:
        stream.reconfigure(errors=before)


class Progress:
    """Silent without a console."""

    def __init__(self, console: Console | None = None, log: Log = lambda _: None) -> None:
        self._console, self.log = console or Console(quiet=True), log

    def without_log(self) -> "Progress":
        return Progress(self._console)

    def say(self, text: str) -> None:
        self._console.print(text, markup=False, highlight=False, soft_wrap=True)

    @contextmanager
    def waiting(self, title: str) -> Iterator[None]:
        """On a terminal, a moving bar and the time so far, for work whose length is not known."""
        if self._console.quiet or not self._console.is_terminal:
            yield
            return
        columns = bars.TextColumn(f"{title:<18}"), bars.BarColumn(bar_width=20), bars.TimeElapsedColumn()
        with bars.Progress(*columns, console=self._console, transient=True) as display:
            display.add_task(title, total=None)
            yield

    @contextmanager
    def phase(self, title: str, total: int, done: int = 0) -> Iterator[Advance]:
        """Yields a function to call after each of `total` steps, with a word on how things stand."""
        display = bars.Progress(
            bars.TextColumn("{task.description:<18}", markup=False),
            bars.BarColumn(bar_width=20),
            bars.MofNCompleteColumn(),
            bars.TimeRemainingColumn(elapsed_when_finished=True),
            bars.TextColumn("{task.fields[status]}", markup=False),
            console=self._console,
            disable=self._console.quiet or not self._console.is_terminal or not total,
        )
        bar = display.add_task(title, total=total, completed=done, status="")

        def advance(status: str, steps: int = 1) -> None:
            nonlocal done
            done += steps
            display.update(bar, completed=done, status=status)
            if display.disable and done * 4 // total > (done - steps) * 4 // total:
                self.say(f"{title} {done}/{total}  {status}")

        if display.disable:
            yield advance
        else:
            with display:
                yield advance
