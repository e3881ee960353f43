"""Makes a serve's paths absolute, and reads the files that are stored with it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from anvil_serving.recipe.benchmark import WorkloadSettings
from anvil_serving.recipe.document import read_bytes
from anvil_serving.recipe.layers import beside
from anvil_serving.recipe.models import Model, Mount, Patch, Serve
from anvil_serving.recipe.nodes import KeyPath, Node, Problem, shown
from anvil_serving.recipe.scalars import Secret
from anvil_serving.recipe.unified import DiffError, normalised, part_for
from anvil_serving.values import sha256

MAX_BIND = 1 << 20
MAX_PATCH = 16 << 20

_Value = TypeVar("_Value")
_PATH_KEYS: dict[type, tuple[str, ...]] = {
    Secret: ("from_file",),
    Model: ("path", "cache"),
    WorkloadSettings: ("dataset",),
}


def located(value: _Value, node: Node) -> _Value:
    """`value`, which was read from `node`, with its secrets' files, models' folders and datasets as absolute paths."""
    if isinstance(value, dict):
        return {key: located(item, node.nearest((key,))) for key, item in value.items()}  # type: ignore[return-value]
    if not isinstance(value, BaseModel):
        return value
    paths = _PATH_KEYS.get(type(value), ())
    update = {
        key: str(beside(child, getattr(value, key))) if key in paths else located(getattr(value, key), child)
        for key, child in node.entries.items()
        if key in value.model_fields_set and (key in paths or child.entries)
    }
    return value.model_copy(update=update)


@dataclass
class Carrier:
    """Collects the bytes of one recipe's patches and small read-only binds."""

    root: Node
    problems: list[Problem]
    secret_files: frozenset[str]
    """Never stored, even where one is also mounted."""
    blobs: dict[str, bytes] = field(default_factory=dict)

    def carry(self, name: str, serve: Serve) -> tuple[Serve, dict[str, str]]:
        """The serve with absolute paths, and the digests of its files by path."""
        at = ("serves", name)
        files: dict[str, str] = {}
        update: dict[str, Any] = {
            "volumes": tuple(self._mount(mount, (*at, "volumes", n), files) for n, mount in enumerate(serve.volumes)),
            "patches": tuple(self._patch(patch, (*at, "patches", n), files) for n, patch in enumerate(serve.patches)),
        }
        if serve.runtime == "process":
            if serve.working_dir:
                update["working_dir"] = self._absolute((*at, "working_dir"), serve.working_dir)
            if serve.command and "/" in serve.command[0] and not serve.working_dir:
                update["command"] = (self._absolute((*at, "command", 0), serve.command[0]), *serve.command[1:])
        return serve.model_copy(update=update), files

    def _absolute(self, at: KeyPath, text: str) -> str:
        return text if text.startswith("${{") else str(beside(self.root.nearest(at), text))

    def _keep(self, path: str, content: bytes, files: dict[str, str]) -> None:
        files[path] = sha256(content)
        self.blobs[files[path]] = content

    def _mount(self, mount: Mount, at: KeyPath, files: dict[str, str]) -> Mount:
        if mount.type != "bind" or not mount.source:
            return mount
        source = self._absolute((*at, "source"), mount.source)
        if mount.read_only and source not in self.secret_files and (content := _small_file(Path(source))) is not None:
            self._keep(source, content, files)
        return mount.model_copy(update={"source": source})

    def _patch(self, patch: Patch, at: KeyPath, files: dict[str, str]) -> Patch:
        key = "diff" if patch.diff else "file"
        if not (written := patch.diff or patch.file):
            return patch
        path = self._absolute((*at, key), written)
        try:
            content = read_bytes(Path(path), MAX_PATCH)
            if patch.diff:
                content = normalised(content)
                part_for(content, patch.path)
            self._keep(path, content, files)
        except DiffError as error:
            self.problems.append(self.root.problem((*at, key), f"in {shown(Path(path))}, {error}"))
        except ValueError as error:
            message = f"cannot read {shown(Path(path))}: {error}; the path starts at this file's folder"
            self.problems.append(self.root.problem((*at, key), message))
        return patch.model_copy(update={key: path})


def _small_file(path: Path) -> bytes | None:
    """None for a folder, a large file, or one that is missing or only Docker can read: those are mounted in place."""
    try:
        return read_bytes(path, MAX_BIND)
    except ValueError:
        return None
