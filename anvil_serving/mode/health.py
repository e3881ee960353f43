"""Looking at a running mode without sending it any work."""

from collections.abc import Sequence

from anvil_serving.errors import AnvilError
from anvil_serving.mode.facts import Health
from anvil_serving.mode.host import Host, endpoint_of
from anvil_serving.mode.state import Deployment
from anvil_serving.probes.accept import listed
from anvil_serving.routers.protocol import RouteState
from anvil_serving.runtimes.protocol import Instance, Status

LISTING_DEADLINE = 10.0


def not_running(status: Status) -> str:
    if status.state != "exited":
        return "is gone" if status.state == "absent" else "was never started"
    if status.out_of_memory:
        return "was killed for want of memory"
    return "has exited" if status.exit_code is None else f"exited with code {status.exit_code}"


def presence(host: Host, instance: Instance) -> Health:
    """Only whether it is there."""
    try:
        status = host.runtime(instance).status(instance)
    except AnvilError as error:
        return Health(running=False, problem=f"cannot be seen: {error}", seen=False)
    running = status.state == "running"
    return Health(running, None if running else not_running(status), exists=status.state != "absent", run=status.run)


def health(host: Host, instance: Instance, deployment: Deployment) -> Health:
    found = presence(host, instance)
    if not found.running:
        return found
    try:
        problem = "; ".join(host.runtime(instance).drift(instance))
        problem = problem or host.history.failed_verification(instance, found.run) or ""
        if problem:
            return Health(problem=problem, run=found.run)
        listing = listed(endpoint_of(instance, host.reveal(deployment)), instance.serve.probe, LISTING_DEADLINE)
    except AnvilError as error:
        return Health(problem=f"cannot be checked: {error}", silent=True, run=found.run)
    if listing.state == "ready":
        return found
    return Health(problem=host.vault.blank(listing.detail), silent=listing.state != "wrong", run=found.run)


def route_states(host: Host, deployment: Deployment) -> Sequence[RouteState]:
    if deployment.router is None:
        return ()
    return host.router(deployment.router, host.reveal(deployment)).observe(deployment.bindings)
