"""Reading numbers from an engine's log."""

import re

_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def plain(log: str) -> str:
    return _ESCAPES.sub("", log)


def latest(pattern: str, log: str) -> re.Match[str] | None:
    """The last match, since a log may hold several starts."""
    return next(reversed(list(re.finditer(pattern, log))), None)


def latest_number(pattern: str, log: str) -> int | None:
    """The pattern's first group, which may have thousands separators. Engines write 0 or -1 for "none"."""
    match = latest(pattern, log)
    return (int(match[1].replace(",", "")) or None) if match else None


def latest_seconds(pattern: str, log: str) -> float | None:
    match = latest(pattern, log)
    return float(match[1]) if match else None
