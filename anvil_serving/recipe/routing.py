"""A recipe's `routes` and `router`."""

from typing import Literal

from pydantic import Field

from anvil_serving.recipe.scalars import Duration, Secret
from anvil_serving.values import Value


class Route(Value):
    """A model alias, and the serves behind it."""

    serves: tuple[str, ...] = Field(min_length=1, description="The serves that answer for this alias.")
    balance: Literal["least", "prefix"] = Field(
        "least",
        description="`least`: the serve with the fewest requests in flight. `prefix`: one serve a conversation.",
    )
    concurrency: int | None = Field(
        None, ge=1, description="Requests in flight on each serve. Default: its effective admission, where known."
    )
    queue: int = Field(256, ge=0, description="Requests that may wait for a free serve before the router answers 429.")
    drain: Duration = Field(30, description="How long a swap waits for streams under way.")
    hold: Duration = Field(0, description="How long new requests wait during an interruption before they get 503.")
    fallback: str | None = Field(None, description="The serve that takes this alias's traffic during an interruption.")


class Router(Value):
    """The router in front of the serves."""

    kind: Literal["builtin", "smg", "sglang", "haproxy", "static"] = Field("builtin", description="Which router it is.")
    url: str = Field(description="Where clients reach it.")
    token: Secret | None = Field(None, description="The admin credential.")
    api_key: Secret | None = Field(None, description="A client's key, for the requests that verify each route.")
