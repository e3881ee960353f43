"""From a request to a verdict: refuse GPUs that are in use, run the script, and say what to do about each fault."""

import sys
from collections.abc import Iterator, Sequence

from pydantic import SerializeAsAny

from anvil_serving.engines.failures import diagnose
from anvil_serving.errors import AnvilError, Failure, Refused
from anvil_serving.eval.finding import Finding, caution, fault
from anvil_serving.eval.gpu_probe import script
from anvil_serving.eval.gpu_probe.script import Event
from anvil_serving.eval.gpu_probe.target import Request, Stack, gpus_of, stack_of
from anvil_serving.gpu.inventory import Gpu, inventory
from anvil_serving.home import Home
from anvil_serving.mode import lock
from anvil_serving.mode.gpu_owners import gpu_owners
from anvil_serving.mode.host import Host
from anvil_serving.progress import Progress
from anvil_serving.values import Value

_HARDWARE = "Look for an Xid error in `sudo dmesg`, and for ECC errors in `nvidia-smi -q`. Do not serve on this GPU."
_FIXES = {
    "torch": "Use a CUDA build of torch that this driver supports: `anvil-serving doctor` gives its CUDA version.",
    "matmul": f"If torch has no kernel for this GPU, use a newer build. Otherwise: {_HARDWARE}",
    "bandwidth": _HARDWARE,
    "peer-access": "Turn off PCIe ACS and the IOMMU, or set `NCCL_P2P_DISABLE: 1` and turn off custom all-reduce.",
    "all-reduce": "Try `NCCL_P2P_DISABLE: 1`, then `NCCL_CUMEM_ENABLE: 0`. `NCCL_DEBUG: INFO` logs NCCL's choices.",
}


class Measurement(Finding):
    gb_per_s: float | None = None


class Report(Value):
    image: str | None
    """None on the host."""
    gpus: tuple[str, ...]
    variables: dict[str, str]
    """Those of NCCL."""
    checks: tuple[SerializeAsAny[Finding], ...]
    log: str


def probe_gpus(request: Request, home: Home, progress: Progress) -> Report:
    stack = stack_of(request)
    host = Host(home, progress, stack.blobs)
    with lock.shared(home, "gpu probe"):
        try:
            report = _probe(host, request, stack)
        except AnvilError as error:
            host.ledger.append("gpu_probe", {"ok": False, "code": error.code, "message": str(error)})
            raise
        failed = [check.name for check in report.checks if not check.ok]
        message = ", ".join(failed) or f"{len(report.checks)} checks"
        host.ledger.append("gpu_probe", {"ok": not failed, "message": message, **report.model_dump(mode="json")})
    return report


def _probe(host: Host, request: Request, stack: Stack) -> Report:
    gpus = [] if request.cpu else _idle_gpus(host, request, stack)
    instance = script.instance_of(stack, gpus, request.timeout)
    host.progress.phase("start", f"torch in {stack.serve.image or stack.python}")
    try:
        log = script.run(host, instance, request.timeout)
    except Failure as error:
        if error.code != "cannot_run":
            raise
        raise _no_torch(stack, error.cause) from error
    events, said = script.events_in(log), script.other_output(log)
    if not events:
        raise _no_torch(stack, said[-1] if said else "it printed nothing")
    variables = {name: str(value) for name, value in stack.serve.environment.items() if "NCCL_" in name}
    checks = [*_unseen(gpus), *(_judged(event, variables, log) for event in events if event.name)]
    if not events[-1].done:
        checks.append(fault("probe", f"it ended early: {said[-1] if said else 'no reason was given'}", "Read the log."))
    saved = host.home.path / "logs" / f"{instance.id}.log"
    return Report(
        image=stack.serve.image, gpus=instance.gpus, variables=variables, checks=tuple(checks), log=str(saved)
    )


def _idle_gpus(host: Host, request: Request, stack: Stack) -> list[Gpu]:
    """A serve that has died does not hold its GPUs: that is when they most need a test."""
    found = inventory()
    gpus = gpus_of(request, stack, found)
    deployment = host.history.state().deployment
    ours = [each for each in deployment.instances if each.gpus and host.runtime(each).status(each).state == "running"]
    owners = gpu_owners(host, [(deployment.mode.name, each) for each in ours], found)
    if in_use := [f"GPU {gpu.index}: {', '.join(names)}" for gpu in gpus if (names := owners[gpu.uuid])]:
        raise Refused(
            "gpu_in_use",
            "The probe would disturb what is running, so it tests only idle GPUs.",
            cause="; ".join(in_use),
            next="Name idle ones with --gpus, or stop what holds them.",
        )
    return gpus


def _no_torch(stack: Stack, cause: str | None) -> Refused:
    if stack.serve.image:
        where, fix = (
            f"in {stack.serve.image}",
            "Name its Python with --python, or leave out --recipe to test on the host.",
        )
    else:
        where = "on this host"
        fix = f"Run `{sys.executable} -m pip install torch`, or name a Python that has it with --python."
    return Refused("torch_missing", f"{stack.python} cannot run torch {where}.", cause=cause, next=fix)


def _unseen(gpus: Sequence[Gpu]) -> Iterator[Finding]:
    for gpu in gpus:
        if not gpu.state_known:
            yield caution(f"idle GPU {gpu.index}", "NVML cannot say whether anything else was on it", None)


def _judged(event: Event, variables: dict[str, str], log: str) -> Measurement:
    name = " ".join(filter(None, [event.name, event.device]))
    if event.ok:
        return Measurement(name=name, ok=True, warning=event.warning, detail=event.detail, gb_per_s=event.gb_per_s)
    if event.name == "peer-access" and variables.get("NCCL_P2P_DISABLE") == "1":
        fix = "NCCL_P2P_DISABLE keeps NCCL off this path. Turn off the engine's custom all-reduce too."
        return Measurement(name=name, ok=True, warning=True, detail=event.detail, fix=fix)
    cause = diagnose(log) if event.name == "all-reduce" else None
    fix = f"{cause.summary}. {cause.advice}" if cause and cause.kind == "shared_memory" else _FIXES[str(event.name)]
    return Measurement(name=name, ok=False, detail=event.detail, fix=fix)
