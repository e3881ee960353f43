"""The files of a serve's image, read through a container that is created and never started."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from anvil_serving.errors import InvalidInput
from anvil_serving.home import Home
from anvil_serving.progress import Progress
from anvil_serving.recipe.resolved import ResolvedServe
from anvil_serving.runtimes.docker.creation import NO_PROGRAM, new_container
from anvil_serving.runtimes.docker.daemon import Daemon
from anvil_serving.runtimes.docker.files import Files
from anvil_serving.runtimes.docker.images import Image, Images
from anvil_serving.runtimes.docker.reference import Reference, is_image_id


@dataclass(frozen=True)
class Workbench:
    image: Image
    files: Files


@contextmanager
def workbench(daemon: Daemon, serve: ResolvedServe, progress: Progress, pin: str | None = None) -> Iterator[Workbench]:
    """Pulls the image if it has to. `pin` takes the place of the serve's own."""
    pin = pin or str(serve.image)
    if not is_image_id(pin) and Reference.parse(pin).digest is None:
        message = f"The image of {serve.name}, {pin}, is not pinned, and a patch is written for one exact image."
        raise InvalidInput("not_pinned", message, next="anvil-serving recipe pin RECIPE")
    image = Images(daemon, Home.locate()).obtain(pin, progress)
    config = {"Image": image.id, "Entrypoint": [NO_PROGRAM], "HostConfig": {"NetworkMode": "none"}}
    container = new_container(daemon, f"anvil-serving-workbench-{secrets.token_hex(4)}", config)
    mounted = [*(mount.target for mount in serve.volumes), *(entry.partition(":")[0] for entry in serve.tmpfs)]
    try:
        yield Workbench(image, Files(container, (target for target in mounted if target.startswith("/"))))
    finally:
        container.remove(volumes=True)
