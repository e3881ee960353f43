"""A disk that is full or read-only is a failure of the infrastructure, never of the candidate."""

from collections.abc import Iterator
from contextlib import contextmanager

from anvil_serving.errors import InfrastructureFailure


@contextmanager
def on_disk(doing: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        where = f": {error.filename}" if error.filename else ""
        cause = f"{error.strerror or error}{where}"
        raise InfrastructureFailure("disk_failed", f"Could not {doing}.", cause=cause) from error
