"""Sharing the work of one call among threads."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

Result = TypeVar("Result")


def in_threads(function: Callable[..., Result], *parts: Iterable[Any]) -> list[Result]:
    """Return what `map(function, *parts)` gives, with a thread for each of two or more calls.

    The caller's thread makes the first call. No pool is kept, as it would be dead in a forked process.
    """
    own, *others = zip(*parts, strict=True)
    with ThreadPoolExecutor(len(others)) as pool:
        results = [pool.submit(function, *arguments) for arguments in others]
        return [function(*own), *(result.result() for result in results)]
