"""The base of every value that is stored or shown, and the values that all layers share."""

import hashlib
import json
from datetime import UTC, datetime

from pydantic import BaseModel, ConfigDict


class Value(BaseModel):
    """Frozen and typed. Validators are built on first use, which keeps commands quick to start."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class Check(Value):
    """One thing that was tested. A failed check blocks; a `warning` is `ok` and worth reading."""

    name: str
    ok: bool
    detail: str
    warning: bool = False


def passed(name: str, detail: str) -> Check:
    return Check(name=name, ok=True, detail=detail)


def warned(name: str, detail: str) -> Check:
    return Check(name=name, ok=True, detail=detail, warning=True)


def failed(name: str, detail: str) -> Check:
    return Check(name=name, ok=False, detail=detail)


def sha256(content: bytes) -> str:
    return "sha256:" + hashlib.sha256(content).hexdigest()


def canonical(document: object) -> str:
    """The one JSON text of a document, for hashing."""
    return json.dumps(document, sort_keys=True, separators=(",", ":"), allow_nan=False)


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
