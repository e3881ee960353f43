"""How a command that may change the host ended."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

from anvil_serving.errors import AnvilError
from anvil_serving.mode.fault import Fault
from anvil_serving.mode.health import presence
from anvil_serving.mode.host import Host
from anvil_serving.mode.state import Deployment, Lease
from anvil_serving.recipe.models import IDLE
from anvil_serving.runtimes.protocol import Instance
from anvil_serving.values import Check


@dataclass(frozen=True)
class Outcome:
    outcome: Literal["verified", "unchanged", "rolled_back", "unfinished"]
    transition: int | None
    deployment: Deployment
    """The mode that the ledger names now."""
    checks: Sequence[Check] = ()
    wanted: str | None = None
    fault: Fault | None = None
    """Why the transition was undone."""
    obstacle: Fault | None = None
    """Why it is unfinished."""
    running: Sequence[str] = ()
    cut_streams: int = 0
    lease: Lease | None = None
    restored: bool = False
    """A rollback had to start a serve or move a route back."""

    @property
    def mode(self) -> str | None:
        return None if self.deployment.mode.name == IDLE else self.deployment.mode.name

    @property
    def now(self) -> str:
        if self.outcome == "unfinished":
            return "\n".join(self.running) or "nothing is running"
        if self.mode is None:
            return "the host is idle"
        through = ", ".join(self.deployment.mode.routes)
        again = " again" if self.restored else ""
        return f"{self.mode} is serving{again}; verified " + (f"through {through}" if through else "directly")


def with_lease(host: Host, outcome: Outcome) -> Outcome:
    with suppress(AnvilError):  # An unusable ledger must not hide how the transition ended.
        return replace(outcome, lease=host.history.state().lease)
    return outcome


def what_runs(
    host: Host, owners: Sequence[Deployment], others: Sequence[Instance] = (), whose: str = "an earlier attempt"
) -> list[str]:
    """Exactly, for an operator who has to go on by hand."""
    lines = {}
    for name, instances in (*((each.mode.name, each.instances) for each in owners), (whose, others)):
        for instance in instances:
            if instance.id not in lines:
                found = presence(host, instance)
                state = f"is running at {instance.url}" if found.running else found.problem
                lines[instance.id] = f"{instance.name} of {name} ({instance.id}) {state}" if found.exists else None
    return [line for line in lines.values() if line]
