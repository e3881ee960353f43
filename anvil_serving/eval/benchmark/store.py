"""Where a result goes. It is written whole or not at all, and never in the place of anything."""

import os
import re
import tempfile
from pathlib import Path

from anvil_serving.errors import InfrastructureFailure, InvalidInput
from anvil_serving.eval.benchmark.result import Result
from anvil_serving.home import Home, write_atomically


def require_new(path: Path) -> None:
    """Before the run, so that an hour's measurement is not lost to a typing mistake."""
    if os.path.lexists(path):
        raise InvalidInput(
            "output_exists", f"{path} exists, and a result never replaces anything.", next="Give --output a new name."
        )
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, prefix=f".{path.name}."):
            pass
    except OSError as error:
        raise InvalidInput("output_unwritable", f"Cannot write {path}: {error.strerror}.") from error


def write_new(path: Path, content: bytes) -> None:
    """Raises FileExistsError if anything is at `path`, even if it came there a moment ago."""
    draft = path.with_name(f".{os.urandom(8).hex()}.draft")
    write_atomically(draft, content, mode=0o644)
    try:
        try:
            path.hardlink_to(draft)
        except FileExistsError:
            raise
        except OSError:
            # Windows drives under WSL2, and FAT, have no hard links: claim the name first.
            path.touch(exist_ok=False)
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def default_path(result: Result, home: Home) -> Path:
    words = (result.subject.mode or result.subject.model, result.workload.name, result.workload.cache)
    name = "-".join(re.sub(r"[^\w.]+", "-", word, flags=re.ASCII)[-40:].strip("-") for word in words)
    return home.folder("results") / f"{re.sub(r'[-:]', '', result.started)[:15]}Z-{name}-{result.id[:6]}.json"


def save(content: bytes, wanted: Path | None, otherwise: Path) -> Path:
    """If the wanted name was taken or lost during the run, the result is kept in the home."""
    failure = None
    for path in filter(None, (wanted, otherwise)):
        try:
            write_new(path, content)
        except OSError as error:
            failure = error
        else:
            return path.absolute()
    raise InfrastructureFailure("result_unwritable", f"Cannot write the result: {failure}.") from failure
