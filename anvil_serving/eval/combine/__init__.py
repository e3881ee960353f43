"""Joining the results of replicas that ran at the same time."""
