"""The router of the current mode, or else the home's own, and its token."""

from anvil_serving.errors import Refused
from anvil_serving.eval.finding import Finding, caution
from anvil_serving.home import Home
from anvil_serving.mode.host import Host
from anvil_serving.recipe.scalars import Secret
from anvil_serving.recipe.secrets import resolve
from anvil_serving.routers.builtin import router_checks

_FIXES = {
    "router": "Start the router at the recipe's `router.url`. The built-in one starts with `anvil-serving router up`.",
    "router token": "Give the recipe's `router.token` the value that the router was started with.",
}


def router_findings(home: Home) -> list[Finding]:
    host = Host(home)
    deployment = host.history.state().deployment
    if (router := deployment.router) is None:
        return [Finding(**check.model_dump()) for check in router_checks(home)]
    checks = host.router(router, host.reveal(deployment)).prove(deployment.bindings)
    return [
        *(Finding(**check.model_dump(), fix=None if check.ok else _FIXES.get(check.name)) for check in checks),
        *(finding for secret in (router.token, router.api_key) if secret and (finding := _not_loaded(secret))),
    ]


def _not_loaded(secret: Secret) -> Finding | None:
    """The current mode has its kept value, but a recipe that is being entered resolves its own."""
    try:
        resolve(secret)
    except Refused as error:
        return caution(
            "router credential", f"{error.message} Entering a recipe from this shell would be refused", error.next
        )
    return None
