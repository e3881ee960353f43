"""The name of an image: `[registry/]repository[:tag][@digest]`."""

import re
from dataclasses import dataclass

from anvil_serving.errors import InvalidInput

DOCKER_HUB = "docker.io"

_DIGEST = r"sha256:[0-9a-f]{64}"
_PART = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_REGISTRY = r"(?:localhost|[\w-]+(?:\.[\w-]+)+|[\w-]+(?=:)|\[[0-9a-fA-F:]+\])(?::\d{1,5})?"
_REFERENCE = re.compile(
    rf"(?P<name>(?:(?P<registry>{_REGISTRY})/)?(?P<path>{_PART}(?:/{_PART})*))"
    rf"(?::(?P<tag>\w[\w.-]{{0,127}}))?(?:@(?P<digest>{_DIGEST}))?",
    re.ASCII,
)


@dataclass(frozen=True)
class Reference:
    name: str
    """As it was typed, without tag or digest."""
    registry: str
    path: str
    tag: str | None
    digest: str | None

    @classmethod
    def parse(cls, text: str) -> "Reference":
        if not (match := _REFERENCE.fullmatch(text)):
            advice = "Write [REGISTRY/]NAME[:TAG], with NAME in lower case."
            raise InvalidInput("invalid_image", f"{text!r} is not the name of an image.", next=advice)
        registry, path = match["registry"] or DOCKER_HUB, match["path"]
        if registry in (DOCKER_HUB, "index.docker.io", "registry-1.docker.io"):
            registry, path = DOCKER_HUB, path if "/" in path else f"library/{path}"
        return cls(match["name"], registry, path, match["tag"], match["digest"])

    @property
    def unpinned(self) -> str:
        return f"{self.name}:{self.tag}" if self.tag else self.name


def is_image_id(text: str) -> bool:
    return re.fullmatch(_DIGEST, text) is not None


def digest_of(pin: str) -> str:
    return pin.rpartition("@")[2]


def shorten(pin: str) -> str:
    return re.sub(r"(sha256:[0-9a-f]{12})[0-9a-f]{52}", r"\1", pin)
