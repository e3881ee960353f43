"""A resolved recipe as `recipe show` prints it."""

from io import StringIO
from typing import Any

from ruamel.yaml import YAML

from anvil_serving.recipe.launch import argv
from anvil_serving.recipe.resolved import Mode


def resolved_document(mode: Mode, *, with_defaults: bool) -> dict[str, Any]:
    document = mode.model_dump(mode="json", exclude_defaults=not with_defaults)
    for name, serve in mode.serves.items():
        document["serves"][name]["argv"] = list(argv(serve))
    return {"version": 1, **document}


def resolved_text(mode: Mode) -> str:
    document = resolved_document(mode, with_defaults=False)
    for serve in document["serves"].values():
        del serve["name"]
        serve["fingerprint"] = serve.pop("fingerprint")
    writer, text = YAML(), StringIO()
    writer.width = 1 << 20
    writer.indent(mapping=2, sequence=4, offset=2)
    writer.dump(document, text)
    return text.getvalue().rstrip("\n")
