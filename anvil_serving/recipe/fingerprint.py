"""The hash of all that decides how a serve runs. Ledgers hold these, so a given serve's hash must never change."""

from collections.abc import Mapping
from typing import Any

from anvil_serving.recipe.launch import argv, used_models
from anvil_serving.recipe.models import Serve
from anvil_serving.values import canonical, sha256

# These say how a serve is judged or scheduled, or count only through the arguments that they lead to.
_NOT_HOW_IT_RUNS = {"engine", "served_as", "api_key", "gpu_access", "overlap", "probe", "ready", "expect"}
_COUNTED_OTHERWISE = {"command", "flags", "model", "models", "patches"}


def fingerprint(serve: Serve, files: Mapping[str, str]) -> str:
    return sha256(canonical(essence(serve, files)).encode())


def essence(serve: Serve, files: Mapping[str, str]) -> dict[str, Any]:
    """Keys at their default are left out, so that a new key with a default moves no hash."""
    keys = Serve.model_fields.keys() - _NOT_HOW_IT_RUNS - _COUNTED_OTHERWISE
    settings = serve.model_dump(mode="json", include=keys, exclude_defaults=True)
    for mount in settings.get("volumes", ()):
        if mount.get("read_only") and mount.get("source") in files:
            mount["source"] = files[mount["source"]]
    derived = {
        "argv": argv(serve),
        "weights": {name: model.model_dump(exclude_defaults=True) for name, model in used_models(serve).items()},
        "patches": {
            patch.path: [patch.pristine, patch.patched, files.get(patch.diff or patch.file or "")]
            + ([patch.replace.old, patch.replace.new, patch.replace.count] if patch.replace else [])
            for patch in serve.patches
        },
    }
    return settings | {key: value for key, value in derived.items() if value}
