"""The recipe format. These models give the schema, the validation of single values and the reference page.

Rules that span keys live apart from the models, so that a mode stored in a ledger always opens again.
"""

from typing import Literal

from pydantic import JsonValue

from anvil_serving.recipe.benchmark import BenchmarkSettings
from anvil_serving.recipe.preflight import PreflightSettings
from anvil_serving.recipe.routing import Route, Router
from anvil_serving.recipe.scalars import Duration, Secret
from anvil_serving.values import Value

IDLE = "idle"


class Model(Value):
    id: str | None = None
    revision: str | None = None
    path: str | None = None
    cache: str | None = None
    files: tuple[str, ...] = ()


class Replacement(Value):
    old: str
    new: str
    count: int = 1


class Patch(Value):
    path: str
    pristine: str
    patched: str
    diff: str | None = None
    replace: Replacement | None = None
    file: str | None = None


class Ready(Value):
    timeout: Duration = 1800
    stall: Duration = 600


class LogExpectation(Value):
    present: tuple[str, ...] = ()
    absent: tuple[str, ...] = ()


class Expect(Value):
    concurrency: int | None = None
    context: int | None = None
    log: LogExpectation = LogExpectation()


class CustomProbe(Value):
    path: str
    body: JsonValue = None
    status: int = 200


class Mount(Value):
    """Compose's long form. The short form is read into it."""

    type: Literal["bind", "volume", "tmpfs"]
    source: str | None = None
    target: str
    read_only: bool = False


class PublishedPort(Value):
    """Compose's long form. The short form is read into it."""

    target: int
    published: int | None = None
    host_ip: str | None = None
    protocol: Literal["tcp", "udp"] = "tcp"


class Ulimit(Value):
    soft: int
    hard: int


class Network(Value):
    aliases: tuple[str, ...] = ()


class Serve(Value):
    """One model server. Each of Compose's several forms for a key is read into the one form here."""

    runtime: Literal["docker", "process"] = "docker"
    engine: Literal["sglang", "vllm", "llamacpp", "openai"] = "openai"
    image: str | None = None
    model: Model | None = None
    models: dict[str, Model] = {}
    served_as: str | None = None
    api_key: Secret | None = None
    gpus: tuple[int | str, ...] | Literal["all"] = ()
    gpu_access: Literal["exclusive", "shared"] = "exclusive"
    overlap: bool = False
    port: int | None = None
    bind: str = "127.0.0.1"
    container_port: int | None = None
    command: tuple[str, ...] = ()
    flags: dict[str, JsonValue] = {}
    environment: dict[str, str | Secret] = {}
    patches: tuple[Patch, ...] = ()
    probe: Literal["chat", "completions", "embeddings"] | CustomProbe = "chat"
    ready: Ready = Ready()
    expect: Expect = Expect()

    entrypoint: tuple[str, ...] | None = None
    volumes: tuple[Mount, ...] = ()
    ipc: str | None = None
    shm_size: int | None = None
    ulimits: dict[str, Ulimit] = {}
    network_mode: str | None = None
    networks: dict[str, Network] = {}
    ports: tuple[PublishedPort, ...] = ()
    extra_hosts: dict[str, str] = {}
    user: str | None = None
    working_dir: str | None = None
    cap_add: tuple[str, ...] = ()
    security_opt: tuple[str, ...] = ()
    devices: tuple[str, ...] = ()
    read_only: bool = False
    tmpfs: tuple[str, ...] = ()
    init: bool = False
    restart: str = "no"
    stop_grace_period: Duration = 10
    mem_limit: int | None = None
    cpuset: str | None = None
    labels: dict[str, str] = {}


class Recipe(Value):
    version: Literal[1]
    name: str
    description: str | None = None
    vars: dict[str, str] = {}
    serves: dict[str, Serve]
    routes: dict[str, Route] = {}
    router: Router | None = None
    preflight: PreflightSettings = PreflightSettings()
    benchmark: BenchmarkSettings = BenchmarkSettings()
