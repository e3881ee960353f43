"""A home's share of Docker: the names and labels of its containers, and the files that it keeps for them."""

import json
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from anvil_serving.errors import Failure
from anvil_serving.home import Home, write_atomically
from anvil_serving.runtimes.disk import on_disk
from anvil_serving.runtimes.docker.container import Container
from anvil_serving.runtimes.docker.daemon import Daemon, Json
from anvil_serving.runtimes.docker.images import Images
from anvil_serving.runtimes.protocol import Instance

FORMAT = 1
HOME_LABEL = "anvil-serving.home"
SECRETS_LABEL = "anvil-serving.secret-names"


@dataclass(frozen=True)
class Site:
    home: Home
    blob: Callable[[str], bytes]
    daemon: Daemon = field(default_factory=Daemon)

    @property
    def images(self) -> Images:
        return Images(self.daemon, self.home)

    @property
    def prefix(self) -> str:
        return f"anvil-{self.home.id}-"

    @property
    def used(self) -> bool:
        """A home that has never run a container does not need Docker to say so."""
        return (self.home.path / "docker").is_dir()

    def folder(self, *names: str) -> Path:
        return self.home.folder("docker", *names)

    def find(self, instance: Instance) -> Container | None:
        """An adopted instance is the container that was adopted until it has been created again from its recipe."""
        adopted = Container.find(self.daemon, instance.adopted) if instance.adopted else None
        return adopted or self.named(instance.id)

    def named(self, instance_id: str) -> Container | None:
        return Container.find(self.daemon, self.prefix + instance_id)

    def note_created(self, instance_id: str, container_id: str) -> None:
        """The last act of creating. A container that has no such note is half made, or somebody else's work."""
        self.write(f"instances/{instance_id}/record.json", {"container": container_id})

    def is_as_created(self, instance: Instance, container: Container) -> bool:
        record = self.read(f"instances/{instance.id}/record.json")
        return container.id in (instance.adopted, record and record["container"])

    def forget(self, name: str) -> None:
        with on_disk(f"remove {name} from the home"), suppress(FileNotFoundError):
            shutil.rmtree(self.home.path / "docker" / name)

    def write(self, name: str, fields: Json) -> None:
        *folders, file = name.split("/")
        with on_disk(f"write {name} in the home"):
            write_atomically(self.folder(*folders) / file, json.dumps({"version": FORMAT, **fields}).encode())

    def read(self, name: str) -> Json | None:
        path = self.home.path / "docker" / name
        with on_disk(f"read {path}"), suppress(FileNotFoundError, ValueError):
            fields: Json = json.loads(path.read_bytes())
            if fields["version"] > FORMAT:
                message = f"{path} has format {fields['version']}, and this anvil-serving reads up to {FORMAT}."
                raise Failure("newer_format", message, next="Upgrade anvil-serving.")
            return fields
        return None
