"""Whether a level met its latency limits, and its goodput."""

from collections.abc import Sequence

from anvil_serving.eval.benchmark.metrics import latencies_ms, output_tokens, per_second
from anvil_serving.eval.benchmark.result import Distribution, ObjectiveVerdict, Run, SloVerdict
from anvil_serving.recipe.benchmark import Objective, parse_slo


def judge(slo: str, runs: Sequence[Run]) -> SloVerdict:
    objectives = parse_slo(slo)
    verdicts = tuple(_verdict(objective, runs) for objective in objectives)
    good = [tokens for run in runs for tokens in _good_requests(objectives, run)]
    seconds = sum(run.duration_s for run in runs)
    return SloVerdict(
        met=all(verdict.met for verdict in verdicts) and not any(run.failed or run.interrupted for run in runs),
        objectives=verdicts,
        good_requests=len(good),
        goodput_requests_per_s=per_second(len(good), seconds),
        goodput_tokens_per_s=per_second(sum(good), seconds),
    )


def _verdict(objective: Objective, runs: Sequence[Run]) -> ObjectiveVerdict:
    """A limit on something that was never observed is not met."""
    distributions: list[Distribution] = [getattr(run, f"{objective.metric}_ms") for run in runs]
    figures = [getattr(distribution, objective.statistic) for distribution in distributions]
    worst = None if None in figures else max(figures)
    return ObjectiveVerdict(
        objective=str(objective),
        observed_ms=worst,
        met=worst is not None and worst < objective.limit_ms,
        too_few=any(objective.statistic in distribution.too_few for distribution in distributions),
    )


def _good_requests(objectives: Sequence[Objective], run: Run) -> list[int]:
    """The output tokens of each completed request that was itself within every limit."""
    within = [failure is None for failure in run.records.failure]
    for objective in objectives:
        # An answer of one token has no pace to be judged by, but one that was all reasoning never came.
        unknown = objective.metric in ("tpot", "gap")
        times = latencies_ms(run.records, objective.metric)
        within = [
            ok and (unknown if ms is None else ms < objective.limit_ms) for ok, ms in zip(within, times, strict=True)
        ]
    return [tokens for tokens, ok in zip(output_tokens(run.records), within, strict=True) if ok]
