"""Which results may be ranked against each other."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from anvil_serving.eval.benchmark.result import Workload
from anvil_serving.eval.compare.statistics import mean_length, same_lengths
from anvil_serving.eval.evidence.arms import Arm, Evidence
from anvil_serving.eval.evidence.measurement import Load, Measurement, Sample
from anvil_serving.values import canonical


@dataclass(frozen=True)
class Cohort:
    """Its arms hold only the measurements that belong to it."""

    screening: bool
    arms: tuple[Arm, ...]
    split: bool = False
    """Other arms ran the same workload, and their answers had other lengths."""

    @property
    def workload(self) -> Workload:
        return self.arms[0].measurements[0].workload

    @property
    def loads(self) -> list[Load]:
        return sorted({sample.load for arm in self.arms for m in arm.measurements for sample in m.samples})

    @property
    def mean_length(self) -> float:
        return mean_length(sum(map(_lengths, self.arms), Counter[int]()))


def samples_at(arm: Arm, load: Load) -> list[list[Sample]]:
    """The runs at a load, in one list for each result."""
    found = ([sample for sample in measured.samples if sample.load == load] for measured in arm.measurements)
    return [runs for runs in found if runs]


def cohorts(evidence: Evidence) -> list[Cohort]:
    """Headline workloads first."""
    alike: dict[tuple[bool, str], dict[str, list[Measurement]]] = {}
    for arm in evidence.arms:
        for measured in (measured for measured in arm.measurements if not measured.unusable):
            phase = evidence.phases.get(measured.source)
            screening = phase != "headline" if phase else measured.workload.like == "screen"
            key = screening, canonical(measured.workload.traffic())
            alike.setdefault(key, {}).setdefault(arm.name, []).append(measured)
    found = []
    for (screening, _), own in alike.items():
        arms = [replace(arm, measurements=tuple(own[arm.name])) for arm in evidence.arms if arm.name in own]
        parts = list(_by_length(sorted(arms, key=lambda arm: arm.control is not None)))
        found += [Cohort(screening, part, split=len(parts) > 1) for part in parts]
    return sorted(found, key=lambda cohort: cohort.screening)


def _by_length(arms: Sequence[Arm]) -> Iterator[tuple[Arm, ...]]:
    lengths = {arm.name: _lengths(arm) for arm in arms}
    while arms:
        first = max((lengths[arm.name] for arm in arms), key=bool)
        like = {arm.name for arm in arms if same_lengths(first, lengths[arm.name])}
        yield tuple(arm for arm in arms if arm.name in like)
        arms = [arm for arm in arms if arm.name not in like]


def _lengths(arm: Arm) -> Counter[int]:
    return sum((sample.lengths for measured in arm.measurements for sample in measured.samples), Counter[int]())
