"""One result from the results of replicas, or the reason why they cannot be added."""

import math
from collections.abc import Iterator, Sequence
from itertools import combinations

from anvil_serving.errors import Refused
from anvil_serving.eval.benchmark.metrics import per_second, summarise
from anvil_serving.eval.benchmark.result import Level, Result, Run
from anvil_serving.eval.combine.format import Bounds, Combined, CombinedLevel, Input, Joined
from anvil_serving.eval.combine.windows import overlap, place, union_s
from anvil_serving.eval.evidence.soundness import populations, same_requests, traffic_differences, unusable

_GOOD_OVERLAP = 0.8


def join(
    inputs: Sequence[Input], replicas: Sequence[Result], clock_error_s: float | None, labels: Sequence[str] = ()
) -> Combined:
    """`labels` are what a refusal calls the replicas, in place of their files' bare names."""
    named = list(zip(labels or [source.name for source in inputs], replicas, strict=True))
    for name, replica in named:
        if reason := unusable(replica):
            raise Refused("unusable_result", f"{name} cannot be combined.", cause=reason)
    for first, second in combinations(named, 2):
        _require_joinable(*first, *second)
    levels = tuple(_level(side, clock_error_s) for side in zip(*(r.levels for r in replicas), strict=True))
    return Combined(
        clock_error_s=clock_error_s,
        warnings=tuple(_warnings(replicas, levels, clock_error_s)),
        inputs=tuple(inputs),
        workload=replicas[0].workload,
        levels=levels,
        replicas=tuple(replicas),
    )


def _require_joinable(name: str, result: Result, other_name: str, other: Result) -> None:
    both = f"{name} and {other_name}"
    if result.id == other.id or populations(result) & populations(other):
        raise Refused("duplicate_population", f"{same_requests(name, other_name)}: nothing may be counted twice.")
    if differences := traffic_differences(result.workload, other.workload):
        raise Refused("mismatched_workloads", f"{both} measured different workloads.", cause=differences)
    if [len(level.runs) for level in result.levels] != [len(level.runs) for level in other.levels]:
        raise Refused("mismatched_workloads", f"{both} do not have the same number of levels and repeats.")


def _level(side_by_side: Sequence[Level], clock_error_s: float | None) -> CombinedLevel:
    repeats = list(zip(*(level.runs for level in side_by_side), strict=True))
    runs = [_repeat(together, clock_error_s) for together in repeats]
    window = Bounds(lower=sum(run.window_s.lower for run in runs), upper=sum(run.window_s.upper for run in runs))
    pooled = _pool([run for together in repeats for run in together], window, min(run.overlap for run in runs))
    return CombinedLevel(
        **dict(pooled),
        concurrency=sum(level.concurrency or 0 for level in side_by_side) or None,
        rate=sum(level.rate or 0.0 for level in side_by_side) or None,
        runs=tuple(runs),
    )


def _repeat(together: Sequence[Run], clock_error_s: float | None) -> Joined:
    windows = place(together, clock_error_s)
    if not (shared := overlap(windows)):
        gap = (max(window.start for window in windows) - min(window.end for window in windows)) / 1e9
        raise Refused(
            "no_overlap",
            "These replicas were not under load at the same time, so their throughputs cannot be added.",
            cause=f"One window begins {gap:.3f} s after another has ended.",
            next="Start the benchmarks together, with one level each and a --duration.",
        )
    return _pool(together, union_s(windows), round(shared, 4))


def _pool(runs: Sequence[Run], window: Bounds, shared: float) -> Joined:
    gaps = (gap for run in runs for gap in run.gaps_us)
    metrics = summarise([run.records for run in runs], gaps, window.upper)
    rate = Bounds(lower=metrics.output_tokens_per_s, upper=per_second(metrics.total_output_tokens, window.lower))
    return Joined(**dict(metrics), window_s=window, output_tokens_per_s_bounds=rate, overlap=shared)


def _warnings(replicas: Sequence[Result], levels: Sequence[Joined], clock_error_s: float | None) -> Iterator[str]:
    windows = place([replica.levels[0].runs[0] for replica in replicas], clock_error_s)
    if len({window.host for window in windows}) > 1 and any(math.isinf(window.doubt) for window in windows):
        yield (
            "A host's clock was not synchronised, so the bounds allow for any error in it. "
            "If you know how far it can be out, give --clock-error."
        )
    if (least := min(level.overlap for level in levels)) < _GOOD_OVERLAP:
        yield f"The replicas were all under load for only {least:.0%} of the window."
    if len({(window.host, r.subject.url) for window, r in zip(windows, replicas, strict=True)}) < len(replicas):
        yield "Some of these results measured the same address: they are several clients, not several replicas."
