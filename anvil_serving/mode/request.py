"""What is asked for, and where on the stack it leads."""

from dataclasses import dataclass
from typing import Literal

from anvil_serving.mode.state import Deployment, Entry
from anvil_serving.recipe.resolved import Mode
from anvil_serving.values import Value

Command = Literal["enter", "leave", "rollback", "adopt", "restart", "recover", "expire", "rehearse", "visit", "return"]


class Request(Value):
    """`recover` and `expire` are the tool's own. `rehearse`, `visit` and `return` are the parts of a campaign."""

    command: Command
    mode: Mode | None = None
    to: str | None = None
    serve: str | None = None
    adopt: tuple[str, ...] = ()
    displace: tuple[str, ...] = ()
    keep_container: bool = False
    lease: float | None = None
    without_rollback: bool = False
    fresh: bool = False
    """Start an arm again though it is up."""

    @property
    def is_entry(self) -> bool:
        """A recipe is being entered, so it resolves its own secrets and must meet its `expect`."""
        return self.mode is not None

    @property
    def is_undo(self) -> bool:
        """A way back that was approved earlier. It is never refused for want of a way back of its own."""
        return self.command in ("recover", "expire", "return")


@dataclass(frozen=True)
class Destination:
    mode: Mode
    movement: Literal["push", "replace", "cut", "stay"]
    depth: int
    """Of the stack afterwards."""
    entry: Entry | None = None
    """The entry that `cut` or `stay` leaves on top."""
    earlier: Deployment | None = None
    """How the mode was placed before, for its ports and its kept secrets."""
