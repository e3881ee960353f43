"""The fast lane for what nearly every read of a completion is: one HTTP chunk that holds one event.

Most of the router's time goes here, with cold caches, so it touches as few objects as it can.
"""

import asyncio
from collections import deque

from anvil_serving.gateway.replica import Replica

_LONGEST = 2048
# A chunk's size line, by the length of all that follows it.
_SIZE_LINES = [b"%x\r\n" % max(length - 2, 0) for length in range(_LONGEST)]
_LENGTHS = {line[:-2]: length for length, line in enumerate(_SIZE_LINES)}


class Lane:
    __slots__ = ("_client", "_latest", "_new", "_old", "_replica", "sent")

    def __init__(
        self, client: asyncio.Transport, replica: Replica, spelling: tuple[bytes, bytes], latest: deque[bytes]
    ) -> None:
        self._client = client
        self._replica = replica
        self._old, self._new = spelling
        self._latest = latest
        self.sent = 0

    def relay(self, chunk: bytes) -> bool:
        """False for anything else, which is then parsed in full."""
        size, _, event = chunk.partition(b"\r\n")
        if _LENGTHS.get(size) != len(event) or event[-4:] != b"\n\n\r\n":
            return False
        event = event.replace(self._old, self._new)
        length = len(event)
        if length >= _LONGEST or self._client.is_closing():
            return False
        self._client.write(_SIZE_LINES[length] + event)
        self._latest.append(event)
        self._replica.heard = True
        self.sent += length - 2
        return True
