"""A recipe's `preflight` block."""

from pydantic import Field

from anvil_serving.values import Value


class PreflightSettings(Value):
    """How the mode is qualified."""

    gate: bool = Field(False, description="A failed check stops the transition before any route switches.")
