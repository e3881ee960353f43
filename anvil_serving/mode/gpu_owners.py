"""Who is on each GPU, in words for `gpu status`."""

from collections.abc import Mapping

from anvil_serving.gpu.inventory import inventory
from anvil_serving.home import Home
from anvil_serving.mode.claims import gpu_claim
from anvil_serving.mode.health import presence
from anvil_serving.mode.host import Host
from anvil_serving.mode.observe import plans_of
from anvil_serving.mode.ownership import other_holders
from anvil_serving.runtimes.protocol import Instance


def gpu_owners(home: Home) -> Mapping[str, list[str]]:
    """By UUID: this home's serves, then everyone else."""
    host, gpus = Host(home), inventory()
    if not gpus.gpus:
        return {}
    serves = _our_serves(host)
    ours = [instance for _, instance in serves]
    others = other_holders(host, ours, host.neighbourhood.neighbours(ours), gpus)
    return {
        gpu.uuid: [
            *(f"{mode}/{mine.name}" for mode, mine in serves if gpu.uuid in mine.gpus),
            *(other.label for other in others.get(gpu_claim(gpu.uuid), ())),
        ]
        for gpu in gpus.gpus
    }


def _our_serves(host: Host) -> list[tuple[str, Instance]]:
    """Each with its mode's name. In mid-transition they are those of either mode that run at this moment."""
    unfinished = host.history.open_transition()
    passing = (
        each for plan in (plans_of(host, unfinished) if unfinished else ()) for each in (plan.source, plan.target)
    )
    found = {
        instance.id: (deployment.mode.name, instance)
        for deployment in (*passing, host.history.state().deployment)
        for instance in deployment.instances
    }
    return [(mode, instance) for mode, instance in found.values() if not unfinished or presence(host, instance).running]
