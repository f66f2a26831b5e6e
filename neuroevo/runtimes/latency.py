"""The latency table: measured times of models and other work on this machine."""

from collections.abc import Callable
from time import process_time

Work = Callable[[], object]


class LatencyTable:
    """Times each piece of work once, and remembers the result under a key that describes the work."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = {}

    def seconds(self, key: str, prepare: Callable[[], Work]) -> float:
        """Return the seconds of one call of some work, on one thread.

        Args:
            key: describes everything that the time depends on, such as shapes and precision, but no weights.
            prepare: returns the work. It is called only if the table does not have the key.
        """
        if key not in self._seconds:
            work = prepare()
            times = []
            for _ in range(4):
                start = process_time()
                work()
                times.append(process_time() - start)
            self._seconds[key] = min(times)
        return self._seconds[key]
