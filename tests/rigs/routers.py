"""Each kind of router, run for real, as its operator would run it."""

import csv
import json
import socket
import subprocess
import tempfile
import threading
from pathlib import Path

import httpx

from anvil_serving.waiting import wait_for
from tests.rigs.command import EXECUTABLE
from tests.rigs.pacer import free_port, listens
from tests.rigs.parts import need

ADMIN_KEY = "admin-key-8f3a61c07d"
USER_KEY = "user-key-52be90a4c1"
CLIENT_KEY = "client-key-7d10e6f2b9"


class RunningRouter:
    """`ports` are where a router that we do not change expects the serves."""

    def __init__(self, anvil):
        self.anvil = anvil
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.ports = [free_port(), free_port()]
        # Short, for the sake of a Unix socket's path.
        self._scratch = tempfile.TemporaryDirectory(prefix="router")
        self.folder = Path(self._scratch.name)
        self.process = None
        anvil.env |= {"ANVIL_ROUTER_TOKEN": ADMIN_KEY, "CLIENT_KEY": CLIENT_KEY}

    @property
    def settings(self):
        """A recipe's `router`."""
        return {"kind": self.kind, "url": self.url, "api_key": {"from_env": "CLIENT_KEY"}, **self.keys}

    def start(self):
        with (self.folder / "log").open("ab") as log:
            environment = {**self.anvil.env, "ANVIL_ROUTER_API_KEYS": CLIENT_KEY}
            self.process = subprocess.Popen(self.command(), stdout=log, stderr=log, env=environment)
        wait_for(lambda: listens(self.port) or self.process.poll() is not None, 90, every=0.02)
        assert listens(self.port), (self.folder / "log").read_text()

    def stop(self):
        self.process.kill()
        self.process.wait()

    def restart(self):
        self.stop()
        self.start()

    def close(self):
        if self.process:
            self.stop()
        self._scratch.cleanup()

    def chat(self, model, tokens=1, **more):
        body = {
            "model": model,
            "messages": [{"role": "user", "content": "Count to ten."}],
            "max_tokens": tokens,
            **more,
        }
        headers = {"Authorization": f"Bearer {CLIENT_KEY}"}
        return httpx.post(f"{self.url}/v1/chat/completions", json=body, headers=headers, timeout=120, verify=False)

    def stream(self, model, tokens):
        return Stream(self, model, tokens)


class Stream(threading.Thread):
    """One streamed request, in the background."""

    def __init__(self, router, model, tokens):
        super().__init__(daemon=True)
        self._ask = lambda: router.chat(model, tokens, stream=True)
        self._text = ""
        self.start()

    def run(self):
        try:
            self._text = self._ask().text
        except httpx.HTTPError as error:
            self._text = repr(error)

    @property
    def whole(self):
        self.join()
        return finished(self._text)


def finished(stream_text):
    chunks = [json.loads(line[5:]) for line in stream_text.splitlines() if line.startswith("data: {")]
    return any(choice.get("finish_reason") in ("stop", "length") for c in chunks for choice in c.get("choices", ()))


class Builtin(RunningRouter):
    kind = "builtin"
    keys = {"token": {"from_env": "ANVIL_ROUTER_TOKEN"}}

    def command(self):
        return [EXECUTABLE, "router", "serve", "--port", str(self.port)]


class Smg(RunningRouter):
    kind = "smg"
    keys = Builtin.keys

    def program(self):
        return [need("smg"), "launch"]

    def command(self):
        return [
            *self.program(),
            *("--host", "127.0.0.1", "--port", str(self.port), "--policy", "round_robin", "--api-key", CLIENT_KEY),
            *("--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())),
            *("--control-plane-api-keys", f"a:operator:admin:{ADMIN_KEY}", f"u:viewer:user:{USER_KEY}"),
        ]

    def _workers(self, method="GET", body=None):
        headers = {"Authorization": f"Bearer {ADMIN_KEY}"}
        return httpx.request(method, f"{self.url}/workers", json=body, headers=headers, verify=False).json()

    def add_by_hand(self, port, model, host="127.0.0.1"):
        """With a setting of the operator's own, which `members` shows."""
        self._workers("POST", {"url": f"http://{host}:{port}", "model_id": model, "priority": 7})
        assert wait_for(lambda: port in self.members(), 30)

    def members(self):
        """By port, the priority or weight of each worker that gets requests."""
        workers = self._workers()["workers"]
        return {int(worker["url"].rpartition(":")[2]): worker["priority"] for worker in workers if worker["is_healthy"]}


class Sglang(Smg):
    kind = "sglang"

    def program(self):
        return [need("sglang-router"), "-m", "sglang_router.launch_router"]


class Haproxy(RunningRouter):
    kind = "haproxy"

    def __init__(self, anvil):
        super().__init__(anvil)
        self.keys = {"socket": str(self.folder / "admin.sock"), "backend": "llm"}
        self.admin_port = free_port()
        self._configured = ""

    def command(self):
        (self.folder / "haproxy.cfg").write_text(f"""
global
  maxconn 256
  nbthread 1
  stats socket {self.folder}/admin.sock level admin
  stats socket {self.folder}/operator.sock level operator
  stats socket ipv4@127.0.0.1:{self.admin_port} level admin
defaults
  mode http
  timeout connect 5s
  timeout client 2m
  timeout server 2m
frontend clients
  bind 127.0.0.1:{self.port}
  http-request deny deny_status 401 unless {{ req.hdr(authorization) -m str "Bearer {CLIENT_KEY}" }}
  default_backend llm
backend by-source
  balance source
backend llm
  balance roundrobin
{self._configured}
""")
        return [need("haproxy"), "-db", "-f", self.folder / "haproxy.cfg"]

    def add_by_hand(self, port, model):
        self._configured += f"  server theirs{port} 127.0.0.1:{port} check inter 100 weight 7\n"
        self.restart()

    def servers(self):
        with socket.create_connection(("127.0.0.1", self.admin_port)) as admin:
            admin.sendall(b"show stat\n")
            return [row for row in csv.DictReader(admin.makefile()) if row["type"] == "2"]

    def members(self):
        live = (row for row in self.servers() if row["status"].startswith("UP"))
        return {int(row["addr"].rpartition(":")[2]): int(row["weight"]) for row in live}


class Nginx(RunningRouter):
    kind = "static"
    keys = {}

    def command(self):
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        (self.folder / "nginx.conf").write_text(f"""
daemon off; master_process off; pid {self.folder}/pid; error_log stderr;
events {{}}
http {{
  access_log off;
  {" ".join(f"{kind}_temp_path {self.folder}/{kind};" for kind in kinds)}
  upstream llm {{ {" ".join(f"server 127.0.0.1:{port} max_fails=0;" for port in self.ports)} }}
  server {{
    listen 127.0.0.1:{self.port};
    if ($http_authorization != "Bearer {CLIENT_KEY}") {{ return 401; }}
    location / {{ proxy_pass http://llm; proxy_http_version 1.1; proxy_buffering off; }}
  }}
}}
""")
        return [need("nginx"), "-e", "stderr", "-c", self.folder / "nginx.conf"]


KINDS = {router.kind: router for router in (Builtin, Smg, Sglang, Haproxy, Nginx)}
