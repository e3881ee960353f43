"""Which of a file's services become serves."""

import re
from collections.abc import Sequence
from itertools import combinations
from typing import Literal

from anvil_serving.authoring.importing.invocation import UNKNOWN, server_of
from anvil_serving.authoring.importing.offer import Offer, Source
from anvil_serving.authoring.importing.service import items, mapping
from anvil_serving.errors import InvalidInput
from anvil_serving.recipe.nodes import suggestion

Verdict = Literal["a model server", "perhaps a model server", "not a model server"]

MAX_SERVICES = 256

# Some of these ask for a GPU, take `--model`, or have an engine in their name.
_COMPANIONS = re.compile(
    r"redis|valkey|postgres|pgvector|mysql|mariadb|mongo|qdrant|milvus|nginx|haproxy|traefik|caddy|envoy|cloudflared|"
    r"webui|litellm|librechat|prometheus|grafana|jaeger|exporter|dcgm|watchtower|llama-?stack|"
    r"(?:vllm|sglang|lmstack)[_-]router|model-gateway"
)
_OTHER_TOOLS = re.compile(r"sglang[_-]router|vllm[-_ ](?:router|bench)|bench_serving|(?:hf|huggingface-cli) download")
_HINTS = re.compile(r"--(?:served-)?model\b|\.gguf\b|\bnvidia\b|'gpus?'|/dev/(?:kfd|dri)")


def choose(source: Source, named: Sequence[str]) -> list[Offer]:
    offers = {offer.name: offer for offer in source.offers}
    if len(offers) > MAX_SERVICES:
        raise InvalidInput("invalid_file", f"{source.name} has more than the limit of {MAX_SERVICES} services.")
    for name in named:
        if name not in offers:
            message = f"{source.name} has no service {name}; {suggestion(name, offers)}"
            raise InvalidInput("no_such_service", message, document={"services": list(offers)})
    if named:
        return [offer for offer in source.offers if offer.name in named]
    if len(offers) == 1 and not (source.is_compose and _is_companion(source.offers[0])):
        return source.offers
    servers = [offer for offer in source.offers if verdict(offer) == "a model server"]
    unsure = [offer for offer in source.offers if verdict(offer) == "perhaps a model server"]
    if not servers and len(unsure) == 1 and all(_is_companion(o) for o in source.offers if o is not unsure[0]):
        return unsure
    if unsure or not servers:
        raise _ask(source, f"Cannot tell which services of {source.name} are model servers")
    for one, other in combinations(servers, 2):
        if reason := _rivalry(one, other):
            raise _ask(source, f"{one.name} and {other.name} are alternatives, since they have {reason}")
    return servers


def verdict(offer: Offer) -> Verdict:
    if _is_companion(offer):
        return "not a model server"
    server = server_of(str(offer.spec.get("image")), [_line(offer)])
    if server is not UNKNOWN:
        return "a model server" if server.lists_models else "perhaps a model server"
    asked = str([{key: offer.spec[key] for key in ("gpus", "deploy", "runtime", "devices") if key in offer.spec}])
    return "perhaps a model server" if _HINTS.search(f"{_line(offer)} {asked}") else "not a model server"


def _line(offer: Offer) -> str:
    return " ".join(str(word) for key in ("entrypoint", "command") for word in items(offer.spec.get(key)))


def _is_companion(offer: Offer) -> bool:
    line = _line(offer)
    if server_of("", [line]) is not UNKNOWN:
        return False
    return bool(_COMPANIONS.search(str(offer.spec.get("image")).lower()) or _OTHER_TOOLS.search(line))


def _rivalry(one: Offer, other: Offer) -> str | None:
    if shared := _host_ports(one) & _host_ports(other):
        return f"the same host port, {min(shared)}"
    if set(map(str, items(one.spec.get("profiles")))) != set(map(str, items(other.spec.get("profiles")))):
        return "different profiles"
    if one.spec.get("container_name") and one.spec["container_name"] == other.spec.get("container_name"):
        return "the same container_name"
    return None


def _host_ports(offer: Offer) -> set[str]:
    if offer.spec.get("network_mode") == "host":
        told = re.findall(r"--port[= ]+(\d+)", _line(offer))
        return set(told[-1:]) or {str(server_of(str(offer.spec.get("image")), [_line(offer)]).port)}
    ports = items(offer.spec.get("ports"))
    published = (mapping(port).get("published") or "".join(str(port).split(":")[-2:-1]) for port in ports)
    return {port for port in map(str, published) if port.isdigit()}


def _ask(source: Source, why: str) -> InvalidInput:
    verdicts = {offer.name: verdict(offer) for offer in source.offers}
    width = max(map(len, verdicts))
    lines = "".join(f"\n  {name:<{width}}  {said}" for name, said in verdicts.items())
    return InvalidInput(
        "service_needed",
        f"{why}:{lines}",
        next="Add --service NAME, once for each service that the recipe should have.",
        document={"services": list(verdicts)},
    )
