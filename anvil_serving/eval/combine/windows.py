"""How long replicas' windows last together, when their clocks may disagree."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from anvil_serving.eval.benchmark.metrics import window_us
from anvil_serving.eval.benchmark.result import Clock, Run
from anvil_serving.eval.combine.format import Bounds


@dataclass(frozen=True)
class Window:
    """Nanoseconds on the wall clock. Windows of one host are placed exactly against each other."""

    host: str
    start: int
    end: int
    doubt: float
    """How far the host's clock may be out. Infinite if nothing bounds it."""


def place(runs: Sequence[Run], clock_error_s: float | None) -> list[Window]:
    """Each host's monotonic clock is tied to the wall once, so a step of its wall clock moves no window alone."""
    anchors: dict[str, Clock] = {}
    windows = []
    for run in runs:
        anchor = anchors.setdefault(run.clock.host, run.clock)
        origin = anchor.start.unix_ns + run.clock.start.monotonic_ns - anchor.start.monotonic_ns
        start, end = (origin + us * 1000 for us in window_us(run.records))
        windows.append(Window(run.clock.host, start, end, _doubt(anchor, clock_error_s)))
    return windows


def _doubt(clock: Clock, clock_error_s: float | None) -> float:
    error = clock.utc_error_ns if clock_error_s is None else clock_error_s * 1e9
    stepped = (clock.end.unix_ns - clock.start.unix_ns) - (clock.end.monotonic_ns - clock.start.monotonic_ns)
    return math.inf if error is None else error + clock.start.precision_ns + abs(stepped)


def overlap(windows: Sequence[Window]) -> float:
    """The share of the whole span that lies in every window, taking the clocks at their word."""
    starts, ends = [window.start for window in windows], [window.end for window in windows]
    return max(min(ends) - max(starts), 0) / (max(ends) - min(starts) or 1)


def union_s(windows: Sequence[Window]) -> Bounds:
    """Of windows that overlap. At worst the hosts' spans lie end to end; at best the longest holds the others."""
    pairs = [
        (last.end - first.start, 0 if first.host == last.host else first.doubt + last.doubt)
        for first in windows
        for last in windows
    ]
    by_host = [[window for window in windows if window.host == host] for host in {window.host for window in windows}]
    end_to_end = sum(max(w.end for w in own) - min(w.start for w in own) for own in by_host)
    shortest = max(span - doubt for span, doubt in pairs)
    longest = min(end_to_end, max(span + doubt for span, doubt in pairs))
    return Bounds(lower=shortest / 1e9, upper=longest / 1e9)
