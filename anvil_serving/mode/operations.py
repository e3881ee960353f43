"""What an operator does to the current mode short of a transition: confirm it, drain a serve, read a log."""

from anvil_serving.engines.table import engine_for
from anvil_serving.errors import Refused
from anvil_serving.mode.change import refusals_recorded
from anvil_serving.mode.host import Host, endpoint_of
from anvil_serving.mode.journal import describe_state
from anvil_serving.mode.lock import operator, shared
from anvil_serving.mode.state import Deployment, Lease, stored
from anvil_serving.routers.protocol import RouterClient
from anvil_serving.runtimes.protocol import Instance


def confirm(host: Host, command: str) -> tuple[str | None, Lease | None]:
    """End the lease and stay. Gives the mode, and the lease if there was one."""
    with refusals_recorded(host, command), shared(host.home, command):
        state = host.history.state()
        if state.lease:
            after = state.model_copy(update={"lease": None})
            data = {"mode": state.name, "user": operator(), **describe_state(after)}
            host.ledger.append("confirmed", data, transition=state.lease.transition, blobs=[stored(after)])
        return state.name, state.lease


def drain(host: Host, name: str, timeout: float | None, command: str) -> int:
    """Gives how many requests are still under way. None is cut: the serve keeps running."""
    with refusals_recorded(host, command), shared(host.home, command):
        deployment, instance, router = _routed(host, name)
        if deployment.router and deployment.router.kind == "static":
            raise Refused("router_is_static", "A static router is never changed, so it cannot drain a serve.")
        bindings, endpoint = deployment.bindings_of(instance), endpoint_of(instance, host.reveal(deployment))
        wait = max(binding.route.drain for binding in bindings) if timeout is None else timeout
        engine = engine_for(instance.serve.engine)
        host.ledger.append("drain_started", {"serve": name, "instance": instance.id, "user": operator()})
        host.progress.phase("drain", name)
        for binding in bindings:
            if binding.route.serves == (name,) and binding.fallback is None:
                host.progress.note(f"{binding.alias} has no other serve: nothing answers it until {name} is readmitted")
        backend = deployment.backend(instance)
        left = router.drain(backend, bindings, wait, lambda: engine.running(endpoint.url, endpoint.api_key))
        host.ledger.append("drained", {"serve": name, "instance": instance.id, "user": operator(), "in_flight": left})
        return left


def readmit(host: Host, name: str, command: str) -> None:
    with refusals_recorded(host, command), shared(host.home, command):
        deployment, instance, router = _routed(host, name)
        router.readmit(deployment.backend(instance), deployment.bindings_of(instance))
        host.ledger.append("readmitted", {"serve": name, "instance": instance.id, "user": operator()})


def _routed(host: Host, name: str) -> tuple[Deployment, Instance, RouterClient]:
    deployment = host.history.state().deployment
    routed = {instance.name: instance for instance in deployment.instances if deployment.bindings_of(instance)}
    if deployment.router is None or name not in routed:
        cause = f"The routed serves of {deployment.mode.name}: {', '.join(routed) or 'none'}."
        raise Refused("unknown_serve", f"No serve {name} is behind a route.", cause=cause)
    return deployment, routed[name], host.router(deployment.router, host.reveal(deployment))
