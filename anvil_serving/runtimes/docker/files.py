"""The files of a container, read and written from outside: it need not run, and needs no program of its own."""

import base64
import copy
import io
import json
import posixpath
import tarfile
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from anvil_serving.errors import Failure
from anvil_serving.runtimes.docker.container import Container
from anvil_serving.runtimes.docker.daemon import SLOW, Json, request

if TYPE_CHECKING:
    from docker import APIClient


@dataclass(frozen=True)
class File:
    path: str
    """With no link left in it."""
    content: bytes | None = None
    """None if there is no such file."""
    header: tarfile.TarInfo | None = None


class Files:
    def __init__(self, container: Container, mounted: Iterable[str] = ()) -> None:
        """`mounted` are folders that are not mounted in this container, and will be in the serve's."""
        self._container = container
        self._mounted = tuple(mounted)
        self._resolved = {"/": "/"}

    def read(self, path: str) -> File:
        real = self.resolve(path)

        def get(api: "APIClient") -> File:
            with (
                request(api, "GET", self._archive, path=real) as response,
                tarfile.open(fileobj=_decoded(response.raw), mode="r|") as archive,
            ):
                header = archive.next()
                if header is None or not header.isfile() or (content := archive.extractfile(header)) is None:
                    raise Failure("not_a_file", f"{path} is not a file in the image.")
                return File(real, content.read(), header)

        return self._container.daemon.find(f"read {path} in {self._container.name}", get, SLOW) or File(real)

    def write(self, files: Iterable[File]) -> None:
        container, archive = self._container, pack(files)
        container.daemon.call(f"patch {container.name}", lambda api: api.put_archive(container.id, "/", archive), SLOW)

    def resolve(self, path: str) -> str:
        """Follow every link on the way. Writing to a link would replace it, and a linked folder may lead to a mount."""
        if path not in self._resolved:
            parent, name = posixpath.split(path)
            direct = posixpath.join(self.resolve(parent), name)
            self._resolved[path] = (self._stat(direct) or {}).get("linkTarget") or direct
        return self._resolved[path]

    def exists(self, path: str) -> bool:
        return self._stat(path) is not None

    def walk(self) -> Iterator[tuple[str, int]]:
        """Each file's path and size. The daemon sends the whole file system for this."""

        def export(api: "APIClient") -> Iterator[tuple[str, int]]:
            with (
                request(api, "GET", f"/containers/{self._container.id}/export") as response,
                tarfile.open(fileobj=_decoded(response.raw), mode="r|", bufsize=1 << 16) as archive,
            ):
                yield from ((posixpath.join("/", entry.name), entry.size) for entry in archive if not entry.isdir())

        return self._container.daemon.stream(f"list the files of {self._container.name}", export, SLOW)

    def mount_over(self, path: str) -> str | None:
        """The mount that holds a resolved path. A volume of the image's own does not count: it is this container's."""
        host = self._container.host
        targets = [*self._mounted, *(mount["Target"] for mount in host.get("Mounts") or ())]
        targets += [*(bind.split(":")[1] for bind in host.get("Binds") or ()), *(host.get("Tmpfs") or ())]
        return next((target for target in targets if under(path, self.resolve(posixpath.normpath(target)))), None)

    @property
    def _archive(self) -> str:
        return f"/containers/{self._container.id}/archive"

    def _stat(self, path: str) -> Json | None:
        def head(api: "APIClient") -> Json:
            with request(api, "HEAD", self._archive, path=path) as response:
                return dict(json.loads(base64.b64decode(response.headers["X-Docker-Container-Path-Stat"])))

        return self._container.daemon.find(f"look at {path} in {self._container.name}", head, SLOW)


def under(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def pack(files: Iterable[File]) -> bytes:
    """A tar file to unpack at the root. Mode and owner are kept; the time is now, so that caches are made again."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for file in files:
            content = file.content or b""
            header = copy.copy(file.header) if file.header else tarfile.TarInfo()
            if file.header is None and content.startswith(b"#!"):
                header.mode = 0o755
            header.name, header.size = file.path.lstrip("/"), len(content)
            header.mtime = max(int(time.time()), int(header.mtime) + 1)
            header.pax_headers = {key: value for key, value in header.pax_headers.items() if "xattr" in key}
            archive.addfile(header, io.BytesIO(content))
    return buffer.getvalue()


def _decoded(raw: io.IOBase) -> io.BufferedReader:
    """Newer daemons compress an archive for a client that accepts it."""
    raw.decode_content = True  # type: ignore[attr-defined]
    return raw  # type: ignore[return-value]
