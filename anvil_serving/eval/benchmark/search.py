"""The highest load that meets the limits: double until one fails, bisect, and confirm by a second run."""

from collections.abc import Callable

_RATE_PRECISION = 1.05
_RATE_FLOOR = 1 / 16
"""Of the starting rate."""


def highest(meets: Callable[[float], bool], start: float, ceiling: float, *, whole: bool) -> float | None:
    """`meets` runs a load once more. A load that has failed once is never the answer."""
    passed: list[float] = []
    failed: list[float] = []
    floor = 1 if whole else start * _RATE_FLOOR
    load: float | None = start
    while True:
        while load is not None:
            (passed if meets(load) else failed).append(load)
            load = _next(max(passed, default=None), min(failed, default=None), floor, ceiling, whole)
        if not passed:
            return None
        best = max(passed)
        if meets(best):
            return best
        passed.remove(best)
        failed.append(best)
        load = _next(max(passed, default=None), best, floor, ceiling, whole)


def _next(low: float | None, high: float | None, floor: float, ceiling: float, whole: bool) -> float | None:
    if low is None:
        return None if high is None or high <= floor else _tidy(max(high / 2, floor), whole, below=high)
    if high is None:
        return None if low >= ceiling else min(low * 2, ceiling)
    if high - low <= 1 if whole else high / low <= _RATE_PRECISION:
        return None
    return _tidy((low + high) / 2, whole, below=high)


def _tidy(load: float, whole: bool, below: float) -> float | None:
    tidied = int(load) if whole else float(f"{load:.3g}")
    return tidied if tidied < below else None
