"""What an evaluation is aimed at: the current mode, or any server by its URL."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from anvil_serving.errors import InvalidInput
from anvil_serving.home import Home
from anvil_serving.probes.address import endpoint_at
from anvil_serving.probes.endpoint import Endpoint
from anvil_serving.progress import Progress

if TYPE_CHECKING:
    from anvil_serving.mode.subject import Subject


@dataclass(frozen=True)
class Aim:
    """The flags that say where requests go."""

    route: str | None = None
    serve: str | None = None
    url: str | None = None
    model: str | None = None
    api_key_env: str | None = None

    @contextmanager
    def hold(self, home: Home, command: str, progress: Progress) -> Iterator["Subject | Endpoint"]:
        aims = {"--url": self.url, "--route": self.route, "--serve": self.serve}
        if len(given := [flag for flag, value in aims.items() if value is not None]) > 1:
            raise InvalidInput("usage", f"Give only one of {' and '.join(given)}.")
        if self.url is not None:
            yield endpoint_at(self.url, self.model, self.api_key_env)
        elif self.model is not None or self.api_key_env is not None:
            raise InvalidInput("usage", "--model and --api-key-env go with --url. A mode's recipe names its own.")
        else:
            from anvil_serving.mode.subject import hold_subject

            with hold_subject(home, self.route, self.serve, command, progress) as subject:
                yield subject
