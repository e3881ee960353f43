"""Calls to a running router."""

import time
from dataclasses import dataclass, field
from typing import TypeVar

import msgspec

from anvil_serving.errors import Failure, InfrastructureFailure
from anvil_serving.gateway.wire import Change, Changed, Report, Standing, Target

_Answer = TypeVar("_Answer")

_QUICK = 4.0
_SLOW = 20.0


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
        status, content = self._exchange(path, body, timeout)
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
        import httpx

        deadline = time.monotonic() + timeout
        try:
            with httpx.stream(
                "GET" if body is None else "POST",
                self.url + path,
                content=None if body is None else msgspec.json.encode(body),
                headers={"Authorization": f"Bearer {self.key}"} if self.key else None,
                timeout=timeout,
                trust_env=False,
                verify=self.url.lower().startswith("https:"),  # Loading the certificates is slow.
            ) as response:
                content = b""
                for part in response.iter_bytes():
                    content += part
                    if time.monotonic() > deadline:
                        raise httpx.ReadTimeout("timed out")
                return response.status_code, content
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise InfrastructureFailure(
                "router_down",
                f"The router at {self.url} does not answer.",
                cause=str(error) or type(error).__name__,
                next="anvil-serving router up",
            ) from error
