"""What is to be probed: which GPUs, and with which stack."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from anvil_serving.errors import InvalidInput, Refused
from anvil_serving.gpu.inventory import Gpu, Inventory
from anvil_serving.recipe.load import load_recipe
from anvil_serving.recipe.resolved import Mode, ResolvedServe

NAME = "gpu-probe"

# What a probe with no recipe takes from the operator's shell.
_PASSED_ON = ("NCCL_", "GLOO_", "TORCH_", "PYTORCH_", "PYTHON", "OMP_", "LD_PRELOAD")
_NEEDS_WEIGHTS = "${{ model"


@dataclass(frozen=True)
class Request:
    recipe: Path | None = None
    serve: str | None = None
    gpus: str | None = None
    cpu: bool = False
    python: str | None = None
    timeout: float = 90


@dataclass(frozen=True)
class Stack:
    """A serve with all that shapes torch's surroundings, and none of its weights, secrets or other claims."""

    serve: ResolvedServe
    python: str
    blobs: Mapping[str, bytes]


def stack_of(request: Request) -> Stack:
    if request.cpu and request.gpus is not None:
        raise InvalidInput("usage", "--cpu tests no GPU: leave out --gpus.")
    if request.recipe is None:
        if request.serve is not None:
            raise InvalidInput("usage", "--serve names a serve of --recipe, which is missing.")
        variables = {name: value for name, value in os.environ.items() if name.startswith(_PASSED_ON)}
        host = ResolvedServe(name=NAME, fingerprint=NAME, runtime="process", gpus="all")
        return Stack(_bare(host, variables), _on_host(request.python), {})
    loaded = load_recipe(request.recipe)
    serve = _chosen(loaded.mode, request.serve)
    plain = {name: value for name, value in serve.environment.items() if isinstance(value, str)}
    python = (request.python or "python3") if serve.runtime == "docker" else _on_host(request.python)
    return Stack(_bare(serve, plain), python, loaded.blobs)


def gpus_of(request: Request, stack: Stack, host: Inventory) -> list[Gpu]:
    """In NVML's order."""
    wanted = stack.serve.gpus if request.gpus is None else _typed(request.gpus)
    if not wanted:
        message = f"The serve in {request.recipe} claims no GPU."
        raise Refused("no_gpus", message, next="Name some with --gpus, or pass --cpu.")
    if host.problem or not (host.gpus or host.lost):
        raise Refused("no_gpus", "There is no GPU to test.", cause=host.problem, next="anvil-serving doctor")
    names: Sequence[int | str] = range(len(host.gpus) + len(host.lost)) if wanted == "all" else wanted
    lost = {str(index): why for index, why in host.lost.items()}
    for name in names:
        if str(name) in lost:
            raise Refused(
                "gpu_lost", f"GPU {name} cannot be opened.", cause=lost[str(name)], next="anvil-serving doctor"
            )
        if host.find(name) is None:
            raise Refused("no_such_gpu", f"This host has no GPU {name}.", next="anvil-serving gpu status")
    return [gpu for gpu in host.gpus if gpu in map(host.find, names)]


def _typed(text: str) -> Sequence[str]:
    if not (names := text.replace(",", " ").split()):
        raise InvalidInput("usage", "--gpus takes indexes or UUIDs, such as 0,1, or `all`.")
    return "all" if text.strip().lower() == "all" else names


def _on_host(python: str | None) -> str:
    """A link is not resolved: a virtual environment's Python is one."""
    return str(Path(python).absolute()) if python and os.sep in python else python or sys.executable


def _chosen(mode: Mode, name: str | None) -> ResolvedServe:
    candidates = [serve for serve in mode.serves.values() if serve.gpus] or list(mode.serves.values())
    if name is None and len(candidates) == 1:
        return candidates[0]
    if name in mode.serves:
        return mode.serves[name]
    problem = "has several serves" if name is None else f"has no serve {name}"
    raise InvalidInput("usage", f"{mode.name} {problem}.", next=f"Pass --serve with one of: {', '.join(mode.serves)}.")


def _bare(serve: ResolvedServe, variables: Mapping[str, str]) -> ResolvedServe:
    fresh = ResolvedServe(name=NAME, fingerprint=NAME)
    dropped = ("name", "model", "models", "served_as", "api_key", "flags", "port", "bind", "container_port", "ports")
    unwanted = ("networks", "labels", "restart", "read_only", "working_dir")
    return serve.model_copy(
        update={field: getattr(fresh, field) for field in (*dropped, *unwanted)}
        | {
            "environment": {name: value for name, value in variables.items() if _NEEDS_WEIGHTS not in value},
            "volumes": tuple(each for each in serve.volumes if _NEEDS_WEIGHTS not in f"{each.source}{each.target}"),
            "stop_grace_period": 0,
        }
    )
