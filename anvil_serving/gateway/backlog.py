"""Work that gives way to new requests and to the tokens of streams under way.

An answer's head and its end cost several times what a token does, and they come in crowds. Done one to each turn of
the event loop, a crowd of them delays nothing else by more than one.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable

_LONGEST_WAIT = 0.01


class Backlog:
    def __init__(self) -> None:
        self._soon = asyncio.get_running_loop().call_soon
        self._jobs: deque[tuple[float, Callable[[], None]]] = deque()

    def add(self, job: Callable[[], None]) -> None:
        if not self._jobs:
            self._soon(self._take_turn)
        self._jobs.append((time.monotonic() + _LONGEST_WAIT, job))

    def _take_turn(self) -> None:
        jobs = self._jobs
        try:
            jobs.popleft()[1]()
            while jobs and jobs[0][0] < time.monotonic():
                jobs.popleft()[1]()
        finally:
            if jobs:
                self._soon(self._take_turn)
