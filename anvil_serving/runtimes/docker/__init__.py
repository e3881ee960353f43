"""The runtime that runs a serve in a Docker container."""
