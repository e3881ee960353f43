"""The approval that binds an operator to one plan."""

import socket
from collections.abc import Sequence
from typing import Literal

from pydantic import Field

from anvil_serving.errors import Refused
from anvil_serving.mode.lock import operator
from anvil_serving.values import Value


class Approval(Value):
    how: Literal["terminal", "plan id", "lease", "campaign", "recovery", "not needed"]
    """`lease`, `campaign` and `recovery` were approved with the transition that they follow from."""
    plan_id: str | None = None
    allow_interruption: bool = False
    user: str = Field(default_factory=operator)
    host: str = Field(default_factory=socket.gethostname)

    def require(self, plan_id: str, interrupts: Sequence[str]) -> None:
        if self.plan_id is None:
            raise Refused(
                "approval_required",
                "This changes the host, and its plan has not been approved.",
                next="Run it with --preview, read the plan, then run it with --approve and the plan's id.",
            )
        self.require_current(plan_id)
        if interrupts and not self.allow_interruption:
            raise Refused(
                "interruption_not_allowed",
                f"The plan interrupts {', '.join(interrupts)}.",
                next="If that is acceptable now, add --allow-interruption.",
            )

    def require_current(self, plan_id: str) -> None:
        if self.plan_id is not None and self.plan_id.strip().lower() != plan_id:
            raise Refused(
                "stale_plan",
                "The plan that was approved is not the plan now.",
                cause="The recipe, the options or the host have changed since the preview, or the id is mistyped.",
                next="Run it with --preview again.",
            )
