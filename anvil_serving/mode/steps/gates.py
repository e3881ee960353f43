"""Steps that judge a serve once it answers."""

from typing import ClassVar, Literal

from anvil_serving.errors import Failure
from anvil_serving.mode.evaluations import record_evaluation
from anvil_serving.mode.steps.base import Phase, Run, ServeStep
from anvil_serving.recipe.models import Expect
from anvil_serving.runtimes.protocol import Instance


class Examine(ServeStep):
    """Learn the engine's effective admission, which the router needs, and hold an entry to its `expect`."""

    action: Literal["expect"] = "expect"
    phase: Phase = "start"
    gate: bool
    interruptible: ClassVar[bool] = True

    @classmethod
    def where_needed(cls, instance: Instance, *, gate: bool) -> list["Examine"]:
        gate = gate and instance.serve.expect != Expect()
        measures = instance.serve.engine != "openai" or instance.serve.expect.concurrency
        return [cls(instance=instance, gate=gate, optional=not gate)] if gate or measures else []

    @property
    def detail(self) -> str:
        wanted = self.instance.serve.expect.model_dump(exclude_defaults=True) if self.gate else {}
        named = (key if key == "log" else f"{key} {value}" for key, value in wanted.items())
        return ", ".join(named) or "read its effective admission"

    def do(self, run: Run) -> None:
        from anvil_serving.probes.expect import examine

        serve = self.instance.serve
        expect = serve.expect if self.gate else Expect(concurrency=serve.expect.concurrency)
        log = run.host.runtime(self.instance).log(self.instance)
        found = examine(run.endpoint(self.instance), expect, log, run.host.progress, serve.probe)
        run.learn(self.instance, admission=found.admission)
        for check in found.checks:
            run.note(f"{check.name}: {check.detail}")
        if self.gate and (unmet := [f"{check.name}: {check.detail}" for check in found.checks if not check.ok]):
            raise Failure("expectation_not_met", f"{serve.name} does not meet its `expect`.", cause="\n".join(unmet))


class Qualify(ServeStep):
    action: Literal["preflight"] = "preflight"
    phase: Phase = "start"
    interruptible: ClassVar[bool] = True

    @property
    def limit(self) -> None:
        """Each of its requests has a deadline."""

    def do(self, run: Run) -> None:
        from anvil_serving.probes.qualify import qualify

        host, mode, name = run.host, run.target.mode, self.instance.name
        log = host.runtime(self.instance).log(self.instance)
        endpoint = run.endpoint(self.instance)
        found = qualify(
            endpoint,
            mode.preflight,
            host.home,
            host.progress,
            mode=mode.name,
            serve=self.instance.serve,
            log=log,
            transition=run.transition,
        )
        record_evaluation(host.ledger, "preflight", found.record, mode, [self.instance], run.transition)
        if not found.ok:
            raise Failure("preflight_failed", f"{name} failed its preflight.", cause=f"{found.summary}\n{found.path}")
