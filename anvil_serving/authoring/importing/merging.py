"""Compose's rules for laying one description of a service over another, in `extends` and in a further file."""

from contextlib import suppress
from typing import Any

from anvil_serving.authoring.importing.service import Spec, items, mapping, pairs

_REPLACED = ("command", "entrypoint")


def merged(base: Spec, over: Spec) -> Spec:
    both = {key: _combined(key, base[key], value) for key, value in over.items() if base.get(key) is not None}
    return base | over | both


def _combined(key: str, base: Any, over: Any) -> Any:
    if key in _REPLACED or over is None:
        return over if key in _REPLACED else base
    if key in ("environment", "labels"):
        with suppress(ValueError):  # It is reported if the service is chosen.
            return pairs(base, key) | pairs(over, key)
    if key == "networks":
        base, over = (mapping(side) or dict.fromkeys(map(str, items(side))) for side in (base, over))
    if isinstance(base, dict) and isinstance(over, dict):
        return merged(base, over)
    if isinstance(base, list) and isinstance(over, list):
        # Of two volumes with one target, the later is kept when they are read.
        return base + [item for item in over if item not in base]
    return over
