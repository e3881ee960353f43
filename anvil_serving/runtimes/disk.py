"""The files that runtimes keep in the home."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from anvil_serving.errors import Failure, InfrastructureFailure


@contextmanager
def on_disk(doing: str) -> Iterator[None]:
    """A disk that is full or read-only is a failure of the infrastructure, never of the candidate."""
    try:
        yield
    except OSError as error:
        where = f": {error.filename}" if error.filename else ""
        cause = f"{error.strerror or error}{where}"
        raise InfrastructureFailure("disk_failed", f"Could not {doing}.", cause=cause) from error


def read_record(path: Path, newest: int) -> dict[str, Any]:
    fields: dict[str, Any] = json.loads(path.read_bytes())
    if fields["version"] > newest:
        message = f"{path} has format {fields['version']}, and this anvil-serving reads up to {newest}."
        raise Failure("newer_format", message, next="Upgrade anvil-serving.")
    return fields
