"""Preflights and benchmarks in the ledger, bound to the fingerprints of the serves that they judged."""

from collections.abc import Mapping, Sequence
from typing import Any

from anvil_serving.ledger.store import Ledger
from anvil_serving.recipe.resolved import Mode
from anvil_serving.runtimes.protocol import Instance

_CONSULTED = 1000


def record_evaluation(
    ledger: Ledger,
    kind: str,
    data: Mapping[str, object],
    mode: Mode,
    instances: Sequence[Instance],
    transition: int,
) -> None:
    serves = {instance.name: instance.serve.fingerprint for instance in instances}
    ledger.append(kind, {**data, "mode": mode.name, "serves": serves}, transition=transition)


def recorded_evaluations(ledger: Ledger, kind: str, instances: Sequence[Instance]) -> list[dict[str, Any]]:
    """Oldest first. While some of the serves have never been judged, only the failures count."""
    wanted = {instance.serve.fingerprint for instance in instances}
    found = [event.data for event in ledger.latest(_CONSULTED, kind=kind)]
    found = [data for data in found if wanted & set(data["serves"].values())]
    judged = {fingerprint for data in found for fingerprint in data["serves"].values()}
    return found if wanted <= judged else [data for data in found if data.get("ok") is False]
