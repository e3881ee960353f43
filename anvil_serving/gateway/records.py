"""The access log and the Prometheus metrics. Neither holds a body, a header, a query or a name that a client chose."""

import logging
import time
from collections.abc import Iterator
from logging.handlers import RotatingFileHandler
from pathlib import Path
from typing import Literal

import msgspec
from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from anvil_serving.gateway.inbound import Client
from anvil_serving.gateway.messages import Request
from anvil_serving.gateway.table import Table
from anvil_serving.values import timestamp

Outcome = Literal["ok", "rejected", "failed", "cut", "client_left"]

_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
_LOG_BYTES = 32 << 20


class _Entry(msgspec.Struct, gc=False):
    time: str
    client: str
    path: str | None
    alias: str | None
    serve: str | None
    status: int
    outcome: Outcome
    first_byte_ms: float | None
    total_ms: float
    bytes: int


class _Gauges(Collector):
    def __init__(self, table: Table) -> None:
        self._table = table

    def collect(self) -> Iterator[GaugeMetricFamily]:
        labels = ["alias", "serve"]
        up = GaugeMetricFamily("anvil_router_serve_up", "The serve passed its last checks.", labels=labels)
        drained = GaugeMetricFamily("anvil_router_serve_drained", "The serve is drained.", labels=labels)
        in_flight = GaugeMetricFamily("anvil_router_in_flight", "Requests under way on the serve.", labels=labels)
        waiting = GaugeMetricFamily("anvil_router_waiting", "Requests queued or held.", labels=["alias"])
        for name, alias in self._table.aliases.items():
            waiting.add_metric([name], len(alias.waiting))
            for replica in dict.fromkeys(filter(None, (*alias.replicas, alias.fallback))):
                up.add_metric([name, replica.spec.name], replica.state == "ready")
                drained.add_metric([name, replica.spec.name], replica.drained)
                in_flight.add_metric([name, replica.spec.name], len(replica.work))
        yield from (up, drained, in_flight, waiting)


class Records:
    """Requests are noted as they end and written a few times a second, off the path of the next request."""

    def __init__(self, table: Table, log: Path, known_paths: frozenset[bytes]) -> None:
        self._known_paths = known_paths
        self._log = RotatingFileHandler(log, maxBytes=_LOG_BYTES, backupCount=3, encoding="utf-8")
        self._log.terminator = ""
        self._noted: list[tuple[float, float, float, str, bytes, str, str, int, Outcome, int]] = []
        self._registry = registry = CollectorRegistry()
        registry.register(_Gauges(table))
        ProcessCollector(registry=registry)
        self._requests = Counter(
            "anvil_router_requests", "Requests ended.", ["alias", "serve", "status", "outcome"], registry=registry
        )
        self._retries = Counter(
            "anvil_router_retries", "Requests moved off the serve.", ["alias", "serve"], registry=registry
        )
        self._first_byte, self._duration = (
            Histogram(f"anvil_router_{name}_seconds", text, ["alias"], buckets=_BUCKETS, registry=registry)
            for name, text in (("first_byte", "Arrival to first byte."), ("request", "Arrival to last byte."))
        )

    def note(
        self,
        client: Client,
        request: Request,
        status: int,
        outcome: Outcome,
        alias: str = "",
        serve: str = "",
        first_byte: float = 0,
        sent: int = 0,
    ) -> None:
        now = time.monotonic()
        self._noted.append(
            (request.arrived, first_byte, now, client.address, request.path, alias, serve, status, outcome, sent)
        )

    def retried(self, alias: str, serve: str) -> None:
        self._retries.labels(alias, serve).inc()

    def metrics(self) -> bytes:
        self.flush()
        return generate_latest(self._registry)

    def flush(self) -> None:
        noted, self._noted = self._noted, []
        entries = []
        epoch = time.time() - time.monotonic()
        for arrived, first_byte, ended, client, path, alias, serve, status, outcome, sent in noted:
            self._requests.labels(alias, serve, status, outcome).inc()
            if first_byte:
                self._first_byte.labels(alias).observe(first_byte - arrived)
                self._duration.labels(alias).observe(ended - arrived)
            entry = _Entry(
                time=timestamp(epoch + arrived),
                client=client,
                path=path.decode() if path in self._known_paths else None,
                alias=alias or None,
                serve=serve or None,
                status=status,
                outcome=outcome,
                first_byte_ms=round((first_byte - arrived) * 1000, 1) if first_byte else None,
                total_ms=round((ended - arrived) * 1000, 1),
                bytes=sent,
            )
            entries.append(entry)
        if entries:
            self._log.emit(logging.makeLogRecord({"msg": msgspec.json.Encoder().encode_lines(entries).decode()}))
