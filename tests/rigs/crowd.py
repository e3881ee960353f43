"""Many streaming clients that never retry, and judge each stream to the last byte. Light enough to time a proxy."""

import asyncio
import json
import threading
import time
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from urllib.parse import urlsplit

import uvloop

from anvil_serving.waiting import wait_for


@dataclass
class Stream:
    began: float
    first_token: float | None = None
    ended: float | None = None
    serve: str | None = None
    outcome: str = ""
    """`complete`, `error event`, `truncated`, `connection lost` or `HTTP nnn`."""


class _Caller(asyncio.Protocol):
    def __init__(self, crowd):
        self.crowd = crowd
        self.stream = None
        self.closed = asyncio.get_running_loop().create_future()

    def connection_made(self, transport):
        self.transport = transport

    def ask(self):
        if self.crowd.stopping or self.crowd.asked == self.crowd.requests:
            self.transport.close()
            return
        self.crowd.asked += 1
        self.parts = []
        self.stream = Stream(time.perf_counter())
        self.transport.write(self.crowd.request)

    def data_received(self, data):
        if self.stream.first_token is None and b" tok" in data:
            self.stream.first_token = time.perf_counter()
        self.parts.append(data)
        if not self.parts[0].startswith(b"HTTP/1.1 200"):
            self.end(f"HTTP {self.parts[0][9:12].decode()}")
            self.transport.close()
        elif data.endswith(b"0\r\n\r\n") or (len(data) < 5 and b"".join(self.parts).endswith(b"0\r\n\r\n")):
            self.end(None)
            self.ask()

    def connection_lost(self, error):
        if self.stream:
            self.end("connection lost")
        self.closed.set_result(None)

    def end(self, outcome):
        stream, self.stream = self.stream, None
        head, _, body = b"".join(self.parts).partition(b"\r\n\r\n")
        stream.ended = time.perf_counter()
        stream.serve = head.partition(b"X-Anvil-Serve: ")[2].partition(b"\r")[0].decode() or None
        whole = body.count(b'" tok"') == self.crowd.tokens and b'"length"' in body and b"[DONE]" in body
        stream.outcome = outcome or ("error event" if b'"error"' in body else "complete" if whole else "truncated")
        self.crowd.streams.append(stream)


@dataclass
class Crowd:
    """`clients` connections to a pacer or what stands in front of one, each asking again as soon as it is answered."""

    url: str
    model: str
    clients: int
    tokens: int
    requests: int | None = None
    prompt: str = "Hello."
    ramp: float = 0
    """The seconds over which the clients' first requests are spread."""
    streams: list = field(default_factory=list)
    asked: int = 0
    stopping: bool = False

    def run(self):
        uvloop.run(self._run())
        return self

    @contextmanager
    def running(self):
        """In the background, from when every client has had an answer until the block's end."""
        thread = threading.Thread(target=self.run, daemon=True)
        thread.start()
        try:
            self.wait_for_more()
            yield self
            self.wait_for_more()
        finally:
            self.stopping = True
            thread.join(60)
        assert not thread.is_alive(), "some streams never ended"

    def wait_for_more(self):
        wanted = len(self.streams) + self.clients
        assert wait_for(lambda: len(self.streams) >= wanted, 60), self.outcomes

    @property
    def outcomes(self):
        return Counter(stream.outcome for stream in self.streams)

    async def _run(self):
        messages = [{"role": "user", "content": self.prompt}]
        body = json.dumps({"model": self.model, "messages": messages, "max_tokens": self.tokens, "stream": True})
        self.request = (
            "POST /v1/chat/completions HTTP/1.1\r\nHost: crowd\r\nContent-Type: application/json\r\n"
            f"Accept: */*\r\nUser-Agent: crowd\r\nContent-Length: {len(body)}\r\n\r\n{body}"
        ).encode()
        callers = [await self._connect() for _ in range(self.clients)]
        await asyncio.gather(*map(self._keep_calling, callers, range(self.clients)))

    async def _connect(self):
        address = urlsplit(self.url)
        loop = asyncio.get_running_loop()
        return (await loop.create_connection(lambda: _Caller(self), address.hostname, address.port))[1]

    async def _keep_calling(self, caller, number):
        await asyncio.sleep(self.ramp * number / self.clients)
        while True:
            caller.ask()
            await caller.closed
            if self.stopping or self.asked == self.requests:
                return
            caller = await self._connect()
