"""How the home's router stands."""

from dataclasses import dataclass

import msgspec

from anvil_serving.errors import AnvilError, Failure
from anvil_serving.gateway import daemon
from anvil_serving.gateway.remote import Remote
from anvil_serving.gateway.store import Settings, Store
from anvil_serving.gateway.wire import RouteReport


@dataclass(frozen=True)
class Status:
    settings: Settings
    pid: int | None
    routes: tuple[RouteReport, ...] = ()
    problem: AnvilError | None = None

    def document(self) -> dict[str, object]:
        return {
            "running": self.pid is not None,
            "url": self.settings.url if self.pid else None,
            "pid": self.pid,
            "host": self.settings.host,
            "client_keys": len(self.settings.key_digests),
            "routes": msgspec.to_builtins(self.routes),
        }


def look(store: Store) -> Status:
    pid, settings = daemon.running(store), store.settings()
    if pid is None:
        cause = f"it has died; its log is {store.path('router.log')}" if settings.detached else None
        stopped = Failure("router_down", "The router is not running.", cause=cause, next="anvil-serving router up")
        return Status(settings, None, problem=stopped)
    try:
        routes = Remote(settings.url, store.token()).report().routes
    except Failure as error:
        return Status(settings, pid, problem=error)
    if dark := ", ".join(route.alias for route in routes if not route.ok):
        problem = Failure("route_unserved", f"No serve can answer for {dark}.", next="anvil-serving mode status")
        return Status(settings, pid, routes, problem)
    return Status(settings, pid, routes)
