import base64
import json
import os
import subprocess

import pytest

from anvil_serving.waiting import wait_for
from tests.rigs.pacer import free_port, listens
from tests.rigs.parts import need

LOGIN = ("operator", "open-sesame")
BCRYPT = "$2b$04$t4sFfsClRPetKViRFm9lJe4G0D29n5Hcbr7b7rNE3RICZZzvnqTxe"


@pytest.fixture
def docker(anvil, engine, monkeypatch, tmp_path):
    """The engine, for the command and for calls in this process, with a Docker configuration of the test's own."""
    anvil.env |= engine.env | {"DOCKER_CONFIG": str(tmp_path / "docker")}
    for name in (*engine.env, "ANVIL_SERVING_HOME"):
        monkeypatch.setenv(name, anvil.env[name])
    monkeypatch.chdir(tmp_path)
    return engine


class PrivateRegistry:
    def __init__(self, folder):
        self.folder, self.address = folder, f"127.0.0.1:{free_port()}"

    def log_in(self, password=LOGIN[1]):
        auth = base64.b64encode(f"{LOGIN[0]}:{password}".encode()).decode()
        self._configure({"auths": {self.address: {"auth": auth}}})

    def log_in_with_helper(self, monkeypatch):
        helper = self.folder / "docker-credential-test"
        helper.write_text(f"#!/bin/sh\ncat >/dev/null\necho '{json.dumps({'Username': LOGIN[0], 'Secret': LOGIN[1]})}'")
        helper.chmod(0o755)
        monkeypatch.setenv("PATH", f"{self.folder}:{os.environ['PATH']}")
        self._configure({"credHelpers": {self.address: "test"}})

    def _configure(self, config):
        (self.folder / "docker").mkdir(exist_ok=True)
        (self.folder / "docker" / "config.json").write_text(json.dumps(config))


@pytest.fixture
def private(docker, tmp_path):
    """A second registry, with the images of the first, that wants a password."""
    registry = PrivateRegistry(tmp_path)
    (tmp_path / "htpasswd").write_text(f"{LOGIN[0]}:{BCRYPT}\n")
    config = json.loads((docker.folder / "registry.json").read_text()) | {
        "http": {"addr": registry.address},
        "auth": {"htpasswd": {"realm": "test", "path": str(tmp_path / "htpasswd")}},
    }
    (tmp_path / "registry.json").write_text(json.dumps(config))
    command = [need("docker-registry"), "serve", tmp_path / "registry.json"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            assert wait_for(lambda: listens(int(registry.address.split(":")[1])), 60)
            yield registry
        finally:
            server.kill()
