"""Which arms go on from screening."""

from collections.abc import Iterator, Mapping
from itertools import chain, zip_longest

from anvil_serving.eval.campaign.models import Finalists
from anvil_serving.eval.compare.cohorts import Cohort, cohorts
from anvil_serving.eval.compare.comparison import bars
from anvil_serving.eval.compare.metrics import METRICS
from anvil_serving.eval.compare.standing import standing
from anvil_serving.eval.evidence.arms import Evidence
from anvil_serving.progress import Progress


def choose_finalists(evidence: Evidence, rule: Finalists, control: str, progress: Progress) -> tuple[str, ...]:
    """Arms whose answers differ in length are not ranked together: the best of each kind goes before any second."""
    barred = bars(evidence)
    rankings = [list(_ranked(cohort, rule, barred, progress)) for cohort in cohorts(evidence) if cohort.screening]
    others = ([name for name in ranking if name != control] for ranking in rankings)
    return tuple(filter(None, chain.from_iterable(zip_longest(*others))))[: rule.top]


def _ranked(cohort: Cohort, rule: Finalists, barred: Mapping[str, str], progress: Progress) -> Iterator[str]:
    """By the highest load that each arm carried. Going on claims nothing, so an unproven drafter may."""
    seen: set[str] = set()
    for load in reversed(cohort.loads):
        level = standing(cohort, load, barred, unproven={})
        rows = [row for row in level.rows if not row.excluded and row.arm not in seen]
        seen |= {row.arm for row in rows}
        if rule.by == "pareto":
            yield from (choice.arm for choice in level.pareto if any(row.arm == choice.arm for row in rows))
        elif rows:
            metric = METRICS[rule.by if rule.by in level.metrics else "throughput"]
            if metric.key != rule.by:
                progress.note(f"Some arm has no {METRICS[rule.by].title}, so finalists are ranked by throughput.")
            yield from (
                row.arm for row in sorted(rows, key=lambda r: metric.loss(r.figures[metric.key].estimate.value))
            )
