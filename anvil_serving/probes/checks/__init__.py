"""The preflight checks. Each takes a `Trial`, and says what passed or raises `Failed` or `CannotRun`."""
