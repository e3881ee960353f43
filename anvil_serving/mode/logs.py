"""Finding a serve's log, whether it is running, starting or long removed."""

from collections.abc import Iterator
from contextlib import suppress

from anvil_serving.errors import AnvilError, Refused
from anvil_serving.ledger.store import Event
from anvil_serving.mode.host import Host, secrets_of
from anvil_serving.mode.plan import plans_in
from anvil_serving.mode.steps.serves import Start
from anvil_serving.runtimes.logs import read_saved
from anvil_serving.runtimes.protocol import Instance

_SEARCHED = 200


def find_instance(host: Host, name: str, transition: int | None) -> Instance:
    """The one that `transition` started, or else stopped or kept. By default: one that is starting, the current
    one, or the last that there was.
    """
    if found := next((each for each in _candidates(host, transition) if name in (each.name, each.id)), None):
        return found
    known = ", ".join(dict.fromkeys(each.name for each in _candidates(host, transition))) or "none"
    where = "This host has had" if transition is None else f"Transition {transition} has"
    raise Refused(
        "unknown_serve",
        f"{where} no serve named {name}.",
        cause=f"Its serves: {known}.",
        next="anvil-serving ledger log",
    )


def read_log(host: Host, instance: Instance, tail: int | None) -> str:
    with suppress(AnvilError):
        secrets_of(instance, host.reveal(host.history.state().deployment))
    try:
        return host.vault.blank(host.runtime(instance).log(instance, tail))
    except AnvilError:
        if saved := read_saved(host.home, instance.id, tail):  # A removed serve's log needs no daemon.
            return host.vault.blank(saved)
        raise


def _candidates(host: Host, transition: int | None) -> Iterator[Instance]:
    if transition is not None:
        yield from _instances(host, list(host.ledger.events(transition=transition)))
        return
    if (unfinished := host.history.open_transition()) and not unfinished.decided:
        yield from _started(host, list(reversed(unfinished.events)))
    yield from host.history.state().deployment.instances
    for started in reversed(host.ledger.latest(_SEARCHED, kind="started")):
        yield from _started(host, list(host.ledger.events(transition=started.transition or 0))[::-1])


def _started(host: Host, events: list[Event]) -> Iterator[Instance]:
    intents = [event.data for event in events if event.kind == "intent"]
    for plan in plans_in(host.history, events):
        begun = {intent["step"] for intent in intents if intent["undo"] == plan.is_rollback}
        yield from (step.instance for n, step in enumerate(plan.steps, 1) if isinstance(step, Start) and n in begun)


def _instances(host: Host, events: list[Event]) -> Iterator[Instance]:
    for plan in plans_in(host.history, events):
        yield from (*plan.target.instances, *plan.source.instances)
