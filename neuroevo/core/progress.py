"""Showing progress: bars on a terminal, and a few plain lines when the output goes to a file."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich import progress as bars
from rich.console import Console

Advance = Callable[..., None]  # takes a status text, and the number of steps done if that is not 1
LogHistory = Callable[[list[dict[str, Any]]], None]  # takes the whole history so far of one step of a run


class Progress:
    """Reports progress on a console, and passes training histories to `log`.

    Without a console, it prints nothing.
    """

    def __init__(self, console: Console | None = None, log: LogHistory = lambda _: None) -> None:
        self._console = console or Console(quiet=True)
        self._shows_bars = self._console.is_terminal and not self._console.quiet
        self.log = log

    def without_log(self) -> "Progress":
        """Return a `Progress` on the same console that discards histories."""
        return Progress(self._console)

    def say(self, text: str) -> None:
        """Print one line of plain text."""
        self._console.print(text, markup=False, highlight=False, soft_wrap=True)

    @contextmanager
    def waiting(self, title: str) -> Iterator[None]:
        """Show a moving bar and the elapsed time on a terminal, during work of unknown length."""
        if not self._shows_bars:
            yield
            return
        columns = bars.TextColumn(f"{title:<18}"), bars.BarColumn(bar_width=20), bars.TimeElapsedColumn()
        with bars.Progress(*columns, console=self._console, transient=True) as display:
            display.add_task(title, total=None)
            yield

    @contextmanager
    def phase(self, title: str, total: int, done: int = 0) -> Iterator[Advance]:
        """Show a bar of `total` steps, of which `done` are finished, and yield the function that advances it.

        Without a terminal, a line is printed after each quarter of the steps.
        """
        display = bars.Progress(
            bars.TextColumn("{task.description:<18}", markup=False),
            bars.BarColumn(bar_width=20),
            bars.MofNCompleteColumn(),
            bars.TimeRemainingColumn(elapsed_when_finished=True),
            bars.TextColumn("{task.fields[status]}", markup=False),
            console=self._console,
            disable=not (self._shows_bars and total),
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
