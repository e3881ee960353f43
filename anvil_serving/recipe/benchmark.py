"""A recipe's `benchmark` block."""

from anvil_serving.values import Value


class BenchmarkSettings(Value):
    """How the mode is measured."""
