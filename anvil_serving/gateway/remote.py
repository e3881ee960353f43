"""Calls to a running router."""

import http.client
from contextlib import closing
from dataclasses import dataclass, field
from typing import TypeVar
from urllib.parse import urlsplit

import msgspec

from anvil_serving.deadline import Overdue, within
from anvil_serving.errors import Failure, InfrastructureFailure
from anvil_serving.gateway.wire import Change, Changed, Report, Standing, Target

_Answer = TypeVar("_Answer")

_QUICK = 4.0
_SLOW = 20.0
_MAX_ANSWER = 32 << 20


class _Error(msgspec.Struct):
    code: str
    message: str


class _Refusal(msgspec.Struct):
    error: _Error


class _Health(msgspec.Struct):
    service: str


@dataclass(frozen=True)
class Remote:
    url: str
    key: str | None = field(default=None, repr=False)

    def greet(self, timeout: float = _QUICK) -> None:
        self._call("/health", None, _Health, timeout)

    def list_models(self) -> None:
        self._call("/v1/models", None, dict, _QUICK)

    def report(self, timeout: float = _QUICK) -> Report:
        return self._call("/admin/routes", None, Report, timeout)

    def rehearse(self, change: Change) -> None:
        self._call("/admin/routes/check", change, Changed, _QUICK)

    def change(self, change: Change) -> Changed:
        return self._call("/admin/routes", change, Changed, _SLOW)

    def drain(self, target: Target) -> Standing:
        return self._call("/admin/drain", target, Standing, _SLOW + target.wait)

    def readmit(self, target: Target) -> Standing:
        return self._call("/admin/readmit", target, Standing, _SLOW)

    def _call(self, path: str, body: msgspec.Struct | None, kind: type[_Answer], timeout: float) -> _Answer:
        try:
            status, content = within(timeout, lambda: self._exchange(path, body, timeout))
        except (Overdue, OSError, ValueError, http.client.HTTPException) as fault:
            cause = getattr(fault, "strerror", None) or str(fault) or f"no answer within {timeout:g}s"
            message = f"The router at {self.url} does not answer."
            raise InfrastructureFailure("router_down", message, cause=cause, next="anvil-serving router up") from fault
        try:
            if status == 200:
                return msgspec.json.decode(content, type=kind)
            error = msgspec.json.decode(content, type=_Refusal).error
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise Failure(
                "router_unknown",
                f"What answers at {self.url} is not the built-in router.",
                cause=f"{path} gave HTTP {status} and a body of another kind",
                next="Check the recipe's router.url and router.kind.",
            ) from None
        if status == 401:
            raise Failure("router_unauthorized", f"The router at {self.url} answered 401.", cause=error.message)
        failure = InfrastructureFailure if status >= 500 else Failure
        raise failure(error.code, f"The router at {self.url} refused.", cause=error.message)

    def _exchange(self, path: str, body: msgspec.Struct | None, timeout: float) -> tuple[int, bytes]:
        """Not httpx: importing it would take half of a preview's time."""
        parts = urlsplit(self.url)
        kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        method, content = ("GET", None) if body is None else ("POST", msgspec.json.encode(body))
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        with closing(kind(parts.netloc, timeout=timeout + 1)) as connection:
            connection.request(method, parts.path + path, content, headers)
            response = connection.getresponse()
            return response.status, response.read(_MAX_ANSWER)
