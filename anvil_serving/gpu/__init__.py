"""NVML inventory and telemetry, and the torch probe."""
