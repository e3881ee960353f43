"""Waiting until a serve has no request under way, behind a router whose own count cannot be trusted."""

from anvil_serving.routers.places import Place
from anvil_serving.routers.protocol import Backend, Running
from anvil_serving.routers.sockets import connections_to
from anvil_serving.waiting import wait_for

# An idle keep-alive connection and a stream between two tokens differ only in how long they stay silent.
_LONGEST_PAUSE = 3
# A request that was routed a moment ago has not yet reached the engine's count.
_IDLE_READINGS = 3


def await_idle(backend: Backend, timeout: float, running: Running) -> int:
    """How many requests are under way at the deadline. With no evidence either way, the whole time is waited."""
    port = Place.of(backend.url).port
    # Each question to an engine that has no answer would itself look like traffic.
    ask = running if running() is not None else lambda: None
    readings: list[int | None] = []

    def idle() -> bool:
        readings.append(_under_way(port, ask()))
        return readings[-_IDLE_READINGS:] == [0] * _IDLE_READINGS

    wait_for(idle, timeout, every=0.1)
    return readings[-1] or 0


def _under_way(port: int, by_engine: int | None) -> int | None:
    connections = connections_to(port)
    if connections is None:
        return by_engine
    if by_engine is None:
        return sum(connection.waiting or connection.silent_for < _LONGEST_PAUSE for connection in connections)
    return by_engine or sum(connection.waiting for connection in connections)
