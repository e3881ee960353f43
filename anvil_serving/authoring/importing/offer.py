"""What a source has to offer, before any of it is chosen, and what must be supplied for the chosen part."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from anvil_serving.authoring.importing.service import READ_HERE, SAME_IN_A_RECIPE, Running, Service, Spec, read_service
from anvil_serving.authoring.importing.variables import Unset
from anvil_serving.errors import InvalidInput
from anvil_serving.recipe.nodes import shown

_MAY_BE_EMPTY = re.compile(r"(?i)ARGS|FLAGS|OPTS|OPTIONS|PARAMS|EXTRA")


@dataclass
class Offer:
    name: str
    spec: Spec
    unset: list[tuple[str, Unset]] = field(default_factory=list)
    """Each variable that had no value, with the key that used it."""
    missing_files: list[Path] = field(default_factory=list)
    not_carried: list[str] = field(default_factory=list)
    running: Running | None = None


@dataclass(frozen=True)
class Source:
    name: str
    folder: Path | None
    """Where its relative paths start."""
    offers: list[Offer]
    not_carried: list[str] = field(default_factory=list)
    is_compose: bool = True


def services_of(source: Source) -> list[Service]:
    require_supplies(source)
    services = []
    for offer in source.offers:
        service = read_service(offer.name, offer.spec, source.name)
        service.not_carried += offer.not_carried
        service.running = offer.running
        if blank := dict.fromkeys(unset.name for key, unset in offer.unset if _is_carried(key)):
            service.notes.append(f"not set, and so read as empty: {', '.join(blank)}")
        services.append(service)
    return services


def _is_carried(key: str) -> bool:
    return key in (*READ_HERE, *SAME_IN_A_RECIPE)


def _is_needed(key: str, unset: Unset) -> bool:
    """Compose reads any unset variable as empty. A recipe with no model or no port would only fail later."""
    harmless = key in ("environment", "labels") or not _is_carried(key) or _MAY_BE_EMPTY.search(unset.name)
    return unset.demanded or not harmless


def require_supplies(source: Source) -> None:
    chosen = source.offers
    wanted = {unset.name: f"the {key} of {o.name}" for o in chosen for key, unset in o.unset if _is_needed(key, unset)}
    files = list(dict.fromkeys(shown(path) for offer in chosen for path in offer.missing_files))
    if not wanted and not files:
        return
    lines = [f"\n  {name}, for {place}" for name, place in wanted.items()] + [f"\n  the env_file {f}" for f in files]
    where = "in this shell, in .env beside the file, or with --env-file" if source.is_compose else "in this shell"
    advice = [f"Set the variables {where}; an empty value counts."] * bool(wanted)
    advice += ["Create the files; an empty one will do."] * bool(files)
    advice += ["Or choose fewer services with --service NAME."] * (len(chosen) > 1)
    raise InvalidInput(
        "import_incomplete",
        f"To import {source.name}, supply:{''.join(lines)}",
        next=" ".join(advice),
        document={"variables": list(wanted), "files": files},
    )
