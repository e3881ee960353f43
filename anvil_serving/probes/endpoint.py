"""A server to send requests to."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Endpoint:
    url: str
    """With no `/v1` and no trailing slash."""
    model: str
    api_key: str | None = field(default=None, repr=False)
    engine: str = "openai"
