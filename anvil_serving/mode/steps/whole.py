"""Steps that concern the whole host."""

from typing import ClassVar, Literal

from anvil_serving.errors import Failure
from anvil_serving.gpu.inventory import Gpu, inventory
from anvil_serving.mode.ownership import port_holder, port_is_free
from anvil_serving.mode.steps.base import ORDINARY_LIMIT, Phase, Run, Step
from anvil_serving.mode.verify import patience, verify
from anvil_serving.units import format_duration
from anvil_serving.waiting import wait_for


class AwaitFree(Step):
    """Workers can outlive their server, and hold memory after its port is free."""

    action: Literal["wait_free"] = "wait_free"
    phase: Phase = "release"
    names: tuple[str, ...]
    ports: tuple[int, ...] = ()
    exclusive_gpus: tuple[str, ...] = ()
    shared_gpus: tuple[str, ...] = ()
    timeout: float
    interruptible: ClassVar[bool] = True

    @property
    def target(self) -> str:
        return ", ".join(self.names)

    def do(self, run: Run) -> None:
        if wait_for(lambda: not self._held(run), self.timeout):
            return
        held = [
            *self._held_gpus(run),
            *(f"port {n}: {port_holder(n).label}" for n in self.ports if not port_is_free(n)),
        ]
        message = f"{self.target} did not become free within {format_duration(self.timeout)}."
        raise Failure("claim_not_freed", message, cause="; ".join(held), next="anvil-serving gpu status")

    def _held(self, run: Run) -> bool:
        return not all(map(port_is_free, self.ports)) or bool(self._held_gpus(run))

    def _held_gpus(self, run: Run) -> list[str]:
        def holds(gpu: Gpu) -> bool:
            lingering = any(process.pid in run.departed for process in gpu.processes)
            return gpu.busy if gpu.uuid in self.exclusive_gpus else lingering and gpu.uuid in self.shared_gpus

        gpus = inventory().gpus if self.exclusive_gpus or self.shared_gpus else ()
        return [f"GPU {gpu.index}: {', '.join(gpu.users)}" for gpu in gpus if holds(gpu)]


class Verify(Step):
    action: Literal["verify"] = "verify"
    phase: Phase = "admit"
    mode: str
    timeout: float = 0
    """The longest that its requests can take together."""
    interruptible: ClassVar[bool] = True

    @property
    def target(self) -> str:
        return self.mode

    @property
    def detail(self) -> str:
        return "a real request to each serve, and through each alias"

    @property
    def limit(self) -> float:
        return self.timeout + ORDINARY_LIMIT

    def do(self, run: Run) -> None:
        run.checks = verify(run.host, run.target, patience)
        failed = [f"{check.name}: {check.detail}" for check in run.checks if not check.ok]
        checks = [check.model_dump() for check in run.checks]
        run.record("verification", {"mode": self.mode, "ok": not failed, "checks": checks})
        if failed:
            raise Failure("verification_failed", f"{self.mode} did not verify.", cause="\n".join(failed))


class Commit(Step):
    """The one ledger write after which the only way is forward."""

    action: Literal["commit"] = "commit"
    phase: Phase = "commit"
    mode: str

    @property
    def target(self) -> str:
        return self.mode

    def do(self, run: Run) -> None:
        run.commit()


class Retain(Step):
    """Protect the images that the stack needs from pruning, and forget the secrets that it no longer needs."""

    action: Literal["retain"] = "retain"
    phase: Phase = "retire"
    optional: bool = True

    @property
    def target(self) -> str:
        return "the stack"

    @property
    def detail(self) -> str:
        return "keep what its modes need for the way back"

    def do(self, run: Run) -> None:
        host = run.host
        stack = [entry.deployment for entry in host.history.stack(host.history.state())]
        host.vault.forget_all_but({deployment.transition for deployment in stack})
        needed = [instance for deployment in stack for instance in deployment.instances]
        for runtime in {host.runtime(instance) for instance in (*run.source.instances, *run.target.instances)}:
            if tags := runtime.retain([each.serve for each in needed if host.runtime(each) is runtime]):
                run.note(f"tagged against pruning: {', '.join(tags)}")
