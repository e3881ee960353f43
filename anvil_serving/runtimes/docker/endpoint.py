"""Where the Docker daemon is, by the rules of Docker's own command line. Nothing here imports the SDK."""

import hashlib
import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from anvil_serving.errors import InfrastructureFailure

_DEFAULT = "unix:///var/run/docker.sock"


@dataclass(frozen=True)
class Endpoint:
    host: str
    certificates: Path | None = None
    """The folder with ca.pem, cert.pem and key.pem, where the daemon speaks TLS."""
    verify: bool = True

    @property
    def socket(self) -> str | None:
        return self.host.removeprefix("unix://") if self.host.startswith("unix://") else None


def config_folder() -> Path:
    return Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker")


def find_endpoint() -> Endpoint:
    host = os.environ.get("DOCKER_HOST")
    context = os.environ.get("DOCKER_CONTEXT") or _current_context()
    if not host and context != "default":
        return _of_context(context)
    verify = bool(os.environ.get("DOCKER_TLS_VERIFY"))
    if host and (verify or os.environ.get("DOCKER_TLS")):
        return Endpoint(host, Path(os.environ.get("DOCKER_CERT_PATH") or config_folder()), verify)
    return Endpoint(host or _DEFAULT)


def _current_context() -> str:
    with suppress(OSError, ValueError):
        return json.loads((config_folder() / "config.json").read_bytes()).get("currentContext") or "default"
    return "default"


def _of_context(name: str) -> Endpoint:
    """The SDK takes the default daemon for a context that it cannot find, and that may be another host's."""
    contexts, key = config_folder() / "contexts", hashlib.sha256(os.fsencode(name)).hexdigest()
    try:
        docker = json.loads((contexts / "meta" / key / "meta.json").read_bytes())["Endpoints"]["docker"]
        certificates = contexts / "tls" / key / "docker"
        return Endpoint(docker["Host"], certificates if certificates.is_dir() else None, not docker["SkipTLSVerify"])
    except (OSError, ValueError, KeyError) as error:
        raise InfrastructureFailure(
            "docker_unreachable", f"Docker's context {name} cannot be read in {contexts}.", next="docker context ls"
        ) from error
