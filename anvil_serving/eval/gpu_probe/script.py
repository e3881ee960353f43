"""Running `gpu/probe_script.py` as a short-lived serve, and reading what it prints."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from importlib.resources import files

from anvil_serving.eval.gpu_probe.target import NAME, Stack
from anvil_serving.gpu.inventory import Gpu
from anvil_serving.mode.host import Host
from anvil_serving.mode.ownership import spare_ports
from anvil_serving.runtimes.process import inherited_variables
from anvil_serving.runtimes.protocol import Instance
from anvil_serving.values import Value
from anvil_serving.waiting import wait_for

_MARK = "anvil-probe: "
_EVENT = re.compile(rf"^{_MARK}(\{{.*\}})$", re.MULTILINE)
# The script keeps its own deadlines. This allows for importing torch from a cold disk.
_SLACK = 120


class Event(Value):
    """A phase that begins, a finding, or the end."""

    phase: str | None = None
    done: bool = False
    name: str | None = None
    device: str | None = None
    ok: bool = False
    warning: bool = False
    detail: str = ""
    gb_per_s: float | None = None


def instance_of(stack: Stack, gpus: Sequence[Gpu], timeout: float) -> Instance:
    """With no GPUs it runs on two CPU ranks."""
    labels = [f"GPU {gpu.index}" for gpu in gpus] or ["rank 0", "rank 1"]
    settings = {"kind": "cuda" if gpus else "cpu", "labels": labels, "timeout": timeout, "mark": _MARK}
    arguments = ("-c", files("anvil_serving.gpu").joinpath("probe_script.py").read_text(), json.dumps(settings))
    in_image = stack.serve.runtime == "docker"
    launch = (
        {"entrypoint": (stack.python,), "command": arguments} if in_image else {"command": (stack.python, *arguments)}
    )
    return Instance(
        id=f"{NAME}-{os.getpid()}",
        serve=stack.serve.model_copy(update=launch),
        port=spare_ports(1, ())[0],
        gpus=tuple(gpu.uuid for gpu in gpus),
        inherited=inherited_variables(),
    )


def run(host: Host, instance: Instance, timeout: float) -> str:
    """Gives its output. It is removed whatever happens, and its log is saved."""
    runtime = host.runtime(instance)
    runtime.fetch(instance.serve, host.progress)
    try:
        runtime.create(instance, {})
        runtime.start(instance, {})
        for event in _follow(host, instance, timeout + _SLACK):
            if event.phase:
                host.progress.phase("probe", event.phase)
        return runtime.log(instance)
    finally:
        runtime.remove(instance)


def events_in(log: str) -> list[Event]:
    return [Event.model_validate_json(text) for text in _EVENT.findall(log)]


def other_output(log: str) -> list[str]:
    return [line for line in _EVENT.sub("", log).splitlines() if line.strip()]


def _follow(host: Host, instance: Instance, patience: float) -> Iterator[Event]:
    runtime, seen = host.runtime(instance), 0

    def news() -> list[Event]:
        ended = runtime.status(instance).state != "running"
        return events_in(runtime.log(instance))[seen:] or ([Event(done=True)] if ended else [])

    while fresh := wait_for(news, patience, every=0.2):
        yield from fresh
        if fresh[-1].done:
            return
        seen += len(fresh)
