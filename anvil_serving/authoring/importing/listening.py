"""Where a service's engine listens, and where the host reaches it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from anvil_serving.authoring.importing.invocation import Server, value_of
from anvil_serving.authoring.importing.service import Service
from anvil_serving.recipe.compose import PublishedPort

LOOPBACK = "127.0.0.1"


@dataclass
class Listening:
    inner: int | None
    port: int | None
    bind: str = LOOPBACK
    on_host: bool = False
    further: tuple[PublishedPort, ...] = ()
    follows_port: bool = False
    """The engine is given `${{ port }}`."""

    @property
    def container_port(self) -> int | None:
        return None if self.on_host or (self.follows_port and self.inner == self.port) else self.inner

    @property
    def url(self) -> str:
        host = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(self.bind, self.bind)
        return f"http://[{host}]:{self.port}" if ":" in host else f"http://{host}:{self.port}"


def listening(service: Service, server: Server, words: Sequence[str]) -> Listening:
    written = value_of(server.port_keys, words, service.environment) or ""
    told = int(written) if re.fullmatch(r"[0-9]{1,5}", written) else None
    if service.settings.get("network_mode") == "host":
        return _on_host(service, server, words, told)
    tcp = [port for port in service.ports if port.protocol == "tcp"]
    targets = [port.target for port in tcp]
    inner = told or (server.port if server.port in targets or not targets else targets[0])
    main = next((port for port in tcp if port.target == inner), None)
    further = tuple(port for port in service.ports if port is not main)
    if inner is None:
        service.notes.append("its port could not be worked out: add `container_port`")
    elif main is None:
        service.notes.append(f"its port {inner} was not published, and now is: on {LOOPBACK}, at a port that is free")
    elif not told and inner != server.port and len(set(targets)) > 1:
        service.notes.append(f"of its ports, {inner} was taken for the engine's: check `port`")
    return Listening(
        inner, main.published if main else None, (main.host_ip or "0.0.0.0") if main else LOOPBACK, further=further
    )


def _on_host(service: Service, server: Server, words: Sequence[str], told: int | None) -> Listening:
    seen = service.running.listening if service.running else ()
    port = told or (server.port if server.port in seen or not seen else seen[0])
    host = value_of((*server.host_keys, "$LLAMA_ARG_HOST"), words, service.environment) or server.host
    if service.ports:
        service.not_carried.append("ports: nothing is published on the host's network")
    if port is None:
        service.notes.append("its port could not be worked out: add `port`")
    return Listening(port, port, host if re.fullmatch(r"[\d.]+|[\da-f]*:[\da-f:]*", host) else LOOPBACK, on_host=True)
