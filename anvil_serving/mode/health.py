"""Looking at a running mode without sending it any work."""

from collections.abc import Sequence

from anvil_serving.errors import AnvilError
from anvil_serving.mode.facts import Health
from anvil_serving.mode.host import Host, endpoint_of
from anvil_serving.mode.state import Deployment
from anvil_serving.probes.accept import listed
from anvil_serving.routers.protocol import RouteState
from anvil_serving.runtimes.protocol import Instance, Status
from anvil_serving.waiting import wait_for

LISTING_DEADLINE = 10.0
RUNTIME_RETURNS = 60.0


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


def await_runtimes(host: Host, instances: Sequence[Instance]) -> None:
    """A daemon that is restarting is back within the minute, and giving up on it would leave nothing serving."""

    def reachable() -> bool:
        unseen = next((found for found in (presence(host, each) for each in instances) if not found.seen), None)
        if unseen:
            host.progress.status(f"waiting for the runtime: {unseen.problem}")
        return unseen is None

    wait_for(reachable, RUNTIME_RETURNS, every=0.5)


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
