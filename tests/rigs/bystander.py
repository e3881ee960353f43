"""The machine that runs the tests may be serving. No test sees its home, its Docker engine, its GPUs or its tokens."""

import os

import pytest

_THEIRS = ("ANVIL_ROUTER_TOKEN", "DOCKER_CERT_PATH", "DOCKER_CONTEXT", "DOCKER_TLS_VERIFY", "HF_TOKEN")
_PROXIES = ("ALL_PROXY", "HTTP_PROXY", "HTTPS_PROXY", "all_proxy", "http_proxy", "https_proxy")

REAL_GPUS = {"LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", "")}
"""The `env` with which a test that is marked `gpu` gives a command the machine's driver back."""


@pytest.fixture(scope="session", autouse=True)
def _spare_the_machine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("machine")
    (folder / "libnvidia-ml.so.1").touch()  # The loader stops at the first file of that name, even one that is empty.
    with pytest.MonkeyPatch.context() as patch:
        for name in (*_THEIRS, *_PROXIES):
            patch.delenv(name, raising=False)
        patch.setenv("ANVIL_SERVING_HOME", str(folder / "home"))
        patch.setenv("DOCKER_HOST", f"unix://{folder}/no-docker.sock")
        patch.setenv("LD_LIBRARY_PATH", str(folder), prepend=os.pathsep)
        yield
