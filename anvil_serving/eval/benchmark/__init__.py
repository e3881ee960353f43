"""The capacity benchmark: workloads, the load generator, metrics and the result file."""
