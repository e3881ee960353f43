"""A recipe once it is loaded: all that is needed to run it, with no further reading of the user's files."""

from collections.abc import Mapping
from dataclasses import dataclass

from pydantic import ConfigDict

from anvil_serving.recipe.benchmark import BenchmarkSettings
from anvil_serving.recipe.models import Serve
from anvil_serving.recipe.preflight import PreflightSettings
from anvil_serving.recipe.routing import Route, Router
from anvil_serving.values import Value


class ResolvedServe(Serve):
    """Paths are absolute, `served_as` is filled in, and of the placeholders only those known at launch remain:
    `host`, `port`, `model.path` and `models.NAME.path`.
    """

    # Built once, here. Left for later, it would be built again inside each value that holds one.
    model_config = ConfigDict(defer_build=False)

    name: str
    fingerprint: str
    files: dict[str, str] = {}
    """The digest of each file that is carried with the serve (patch sources, small read-only binds), by its path."""


class Mode(Value):
    """The whole wanted state of the host. The ledger stores this."""

    name: str
    description: str | None = None
    source: str | None = None
    serves: dict[str, ResolvedServe] = {}
    routes: dict[str, Route] = {}
    router: Router | None = None
    preflight: PreflightSettings = PreflightSettings()
    benchmark: BenchmarkSettings = BenchmarkSettings()


@dataclass(frozen=True)
class Loaded:
    mode: Mode
    blobs: Mapping[str, bytes]
    """The bytes of every serve's `files`, by digest."""
    warnings: tuple[str, ...] = ()
