"""Every check of the host. Whatever may hang is asked at once, under one deadline."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

from anvil_serving.deadline import Overdue, within
from anvil_serving.errors import AnvilError
from anvil_serving.eval.doctor import containers, driver, serving, storage
from anvil_serving.eval.finding import Finding, fault
from anvil_serving.gpu.inventory import inventory
from anvil_serving.home import Home
from anvil_serving.units import format_duration


def examine_host(home: Home, timeout: float) -> list[Finding]:
    for library in ("docker", "httpx"):
        import_module(library)  # Now, so that the deadline judges the host and not our own start.

    def bounded(name: str, check: Callable[[], list[Finding]]) -> list[Finding]:
        try:
            return within(timeout, check)
        except Overdue:
            return [_unanswered(name, timeout)]
        except AnvilError as error:
            return [fault(name, str(error), error.next)]

    with ThreadPoolExecutor(5) as pool:
        gpus = pool.submit(inventory, timeout)
        local = [
            pool.submit(bounded, "disk", lambda: storage.space_findings(home)),
            pool.submit(bounded, "home", lambda: storage.home_findings(home)),
            pool.submit(bounded, "router", lambda: serving.router_findings(home)),
        ]
        try:
            docker = within(timeout, containers.look)
        except Overdue:
            docker = containers.Docker(_unanswered("docker", timeout))
    return [
        docker.finding,
        containers.gpu_access_finding(docker, gpus.result()),
        *driver.driver_findings(gpus.result()),
        driver.wsl_finding(),
        *([storage.disk_finding("images", docker.root)] if docker.root else []),
        *(finding for asked in local for finding in asked.result()),
    ]


def _unanswered(name: str, timeout: float) -> Finding:
    fix = "It hangs, or it is slow: `anvil-serving doctor --timeout 30s` tells which."
    return fault(name, f"no answer within {format_duration(timeout)}", fix)
