"""A lease, as every command shows it."""

import time
from typing import TYPE_CHECKING, Any

from anvil_serving.cli.output import say

if TYPE_CHECKING:
    from anvil_serving.mode.state import Lease


def lease_document(lease: "Lease | None") -> dict[str, Any] | None:
    from anvil_serving.values import timestamp

    if lease is None:
        return None
    left = round(max(0, lease.deadline - time.time()), 1)
    return {"returns_to": lease.returns_to, "deadline": timestamp(lease.deadline), "seconds_left": left}


def show_lease(lease: "Lease | None", *, stderr: bool = False) -> None:
    from anvil_serving.units import format_duration

    if not (shown := lease_document(lease)):
        return
    name, left, deadline = shown["returns_to"], shown["seconds_left"], shown["deadline"]
    if left:
        text = f"returns to {name} in {format_duration(left)} ({deadline}), unless `mode confirm` comes first"
    else:
        text = f"its lease ended at {deadline}, so it is due to return to {name}"
    say(f"  {text}", "yellow", stderr=stderr)
