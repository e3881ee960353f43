"""The metrics that are compared, and how their numbers are written. Times are medians unless they say otherwise."""

from dataclasses import dataclass

from anvil_serving.eval.compare.statistics import Estimate


@dataclass(frozen=True)
class Metric:
    key: str
    title: str
    unit: str
    objective: bool
    """It is one of the axes of the Pareto set."""
    more_is_better: bool = False
    tail: bool = False
    """It rests on a few requests of each run."""

    def loss(self, change: float) -> float:
        """A relative change, signed so that worse is positive."""
        return -change if self.more_is_better else change


METRICS = {
    metric.key: metric
    for metric in (
        Metric("throughput", "throughput", "tok/s", objective=True, more_is_better=True),
        Metric("ttft", "TTFT", "ms", objective=True),
        Metric("ttft_p99", "p99 TTFT", "ms", objective=False, tail=True),
        Metric("tpot", "time per token", "ms", objective=False),
        Metric("e2e", "end-to-end time", "ms", objective=True),
        Metric("energy", "energy", "J/token", objective=True),
    )
}


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.1f}" if value >= 10 else f"{value:#.3g}"


def percent(change: float) -> str:
    return f"{change:+,.0%}" if abs(change) >= 1 else f"{change:+.1%}"


def interval(change: Estimate) -> str:
    return "" if change.low is None or change.high is None else f"{percent(change.low)} to {percent(change.high)}"


def listed(words: list[str] | tuple[str, ...]) -> str:
    return " and ".join(filter(None, (", ".join(words[:-1]), *words[-1:])))
