"""What a plan takes away from its clients, for a while or for good. Pure."""

from collections.abc import Collection, Iterator, Sequence

from anvil_serving.mode.facts import Observation
from anvil_serving.mode.plan import Interruption
from anvil_serving.mode.state import Deployment, same_router
from anvil_serving.mode.steps.base import Step
from anvil_serving.mode.steps.neighbours import Displace
from anvil_serving.mode.steps.routes import Hold
from anvil_serving.mode.steps.serves import Stop
from anvil_serving.routers.protocol import Binding
from anvil_serving.units import format_duration


def interruptions(seen: Observation, target: Deployment, steps: Sequence[Step]) -> Iterator[Interruption]:
    source = seen.state.deployment
    stops = [step for step in steps if isinstance(step, Stop) and seen.health_of(step.instance).running]
    released = {step.instance.id for step in stops if step.phase == "release"}
    carried_on = target.mode.routes if same_router(source.router, target.router) else {}
    held = {binding.alias: binding for step in steps if isinstance(step, Hold) for binding in step.wanted}
    for binding in source.bindings:
        if binding.alias not in carried_on:
            moved = target.router and binding.alias in target.mode.routes
            detail = f"moves to the router at {target.router.url}" if moved and target.router else "is dropped"
            yield Interruption(kind="alias", name=binding.alias, detail=detail)
        elif any(backend.instance in released for backend in binding.backends):
            yield Interruption(
                kind="alias", name=binding.alias, detail=_meanwhile(held.get(binding.alias, binding), released)
            )
    routed = {backend.instance for binding in source.bindings for backend in binding.backends}
    for step in stops:
        # Clients reach a serve that has no route by its port, and no router can move them to another.
        if step.instance.id not in routed:
            successor = target.instance(step.target)
            back = f"is down until it is back at {successor.url}" if successor and successor.serve.port else "stops"
            left = "" if step.restore else ", left by an unfinished transition,"
            yield Interruption(kind="serve", name=step.target, detail=f"at {step.instance.url}{left} {back}")
    for displace in steps:
        if isinstance(displace, Displace):
            yield Interruption(kind="container", name=displace.target, detail="is stopped until this entry goes")


def _meanwhile(binding: Binding, released: Collection[str]) -> str:
    if rest := [backend.name for backend in binding.backends if backend.instance not in released]:
        return f"has only {', '.join(rest)} during the swap"
    if binding.fallback and binding.fallback.instance not in released:
        return f"is answered by its fallback {binding.fallback.name} during the swap"
    if binding.route.hold:
        return f"holds new requests for up to {format_duration(binding.route.hold)} during the swap, then gives 503"
    return "is down until the new serve has started"
