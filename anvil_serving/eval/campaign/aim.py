"""Which aliases an arm holds while it is up, and which of its serves or routes is measured."""

from dataclasses import dataclass

from anvil_serving.eval.campaign.models import ArmEntry
from anvil_serving.recipe.nodes import suggestion
from anvil_serving.recipe.resolved import Mode

PRIVATE_PREFIX = "campaign."


@dataclass(frozen=True)
class Aim:
    mode: Mode
    route: str | None
    serve: str | None


def aim(mode: Mode, entry: ArmEntry, production: bool | tuple[str, ...]) -> Aim:
    """Raises ValueError with the fix."""
    route, serve = _target(mode, entry)
    granted = tuple(mode.routes) if production is True else production or ()
    routes = {alias: own for alias, own in mode.routes.items() if alias in granted}
    if route and route not in routes:
        # Only the built-in router has aliases of its own. In any other, a member takes production traffic.
        if mode.router is None or mode.router.kind != "builtin":
            raise ValueError(f"only production traffic goes through this router: add {route} to `production_aliases`")
        routes[PRIVATE_PREFIX + route] = mode.routes[route].model_copy(update={"fallback": None, "hold": 0})
        route = PRIVATE_PREFIX + route
    return Aim(mode.model_copy(update={"routes": routes, "router": mode.router if routes else None}), route, serve)


def _target(mode: Mode, entry: ArmEntry) -> tuple[str | None, str | None]:
    chat = [name for name, serve in mode.serves.items() if serve.probe in ("chat", "completions")]
    if entry.route and entry.serve:
        raise ValueError("give `serve` or `route`, not both")
    if entry.route and entry.route not in mode.routes:
        raise ValueError(f"its recipe has no route `{entry.route}`; {suggestion(entry.route, mode.routes)}")
    if entry.serve and entry.serve not in chat:
        raise ValueError(f"its recipe has no chat serve `{entry.serve}`; {suggestion(entry.serve, chat)}")
    if entry.route or entry.serve:
        return entry.route, entry.serve
    if len(chat) == 1:
        return None, chat[0]
    if chat and len(whole := [alias for alias, route in mode.routes.items() if set(route.serves) == set(chat)]) == 1:
        return whole[0], None
    raise ValueError(f"say what to measure with `serve` or `route`: its recipe has {len(chat)} chat serves")
