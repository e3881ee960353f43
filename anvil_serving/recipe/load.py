"""From a recipe file to the mode that it describes, with every problem found in one pass."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, JsonValue, ValidationError

from anvil_serving.recipe import rules, traps
from anvil_serving.recipe.carrying import Carrier, located
from anvil_serving.recipe.document import absolute
from anvil_serving.recipe.explaining import explain
from anvil_serving.recipe.fingerprint import fingerprint
from anvil_serving.recipe.layers import Files, flatten, is_json, stack
from anvil_serving.recipe.models import Recipe, Serve
from anvil_serving.recipe.nodes import InvalidDocument, KeyPath, Node, Position, Problem
from anvil_serving.recipe.placeholders import fill
from anvil_serving.recipe.resolved import Loaded, Mode, ResolvedServe
from anvil_serving.recipe.secrets import references

Overrides = Mapping[str, JsonValue] | Node

_Model = TypeVar("_Model", bound=BaseModel)
_STAND_INS: dict[str, Any] = {"version": 1, "name": "unnamed", "serves": {}}


@dataclass(frozen=True)
class Examined:
    """`loaded` is None if any problem is an error."""

    loaded: Loaded | None
    problems: tuple[Problem, ...]


def load_recipe(path: Path, *, overrides: Overrides | None = None, require_pins: bool = True) -> Loaded:
    """`overrides` is merged over the file as a last layer. As a Node, it keeps its own file's spelling and folder."""
    examined = examine(path, overrides=overrides, require_pins=require_pins)
    if examined.loaded is None:
        errors = (problem for problem in examined.problems if not problem.warning)
        raise InvalidDocument(absolute(path), errors, "invalid_recipe")
    return examined.loaded


def examine(
    path: Path, *, overrides: Overrides | None = None, require_pins: bool = True, files: Files | None = None
) -> Examined:
    path = absolute(path)
    problems: list[Problem] = []
    try:
        layers = list(stack(path, files or Files(), problems).values())
        if overrides is not None:
            layers.append(Node.of(overrides, Position(path)))
        root = fill(flatten(layers, problems), problems)
    except InvalidDocument as error:
        return Examined(None, tuple(dict.fromkeys((*problems, *error.problems))))
    if "arms" in root.entries and "serves" not in root.entries:
        return Examined(None, (root.problem((), "this is a campaign, not a recipe: use `eval campaign`"),))
    recipe = read_values(root, problems)
    problems += rules.broken(recipe, root, problems, require_pins=require_pins)
    problems += traps.warnings(recipe, root, problems)
    mode, blobs = _resolve(recipe, root, path, problems)
    found = tuple(dict.fromkeys(problems))
    if not all(problem.warning for problem in found):
        return Examined(None, found)
    return Examined(Loaded(mode, blobs, tuple(map(str, found))), found)


def read_values(root: Node, problems: list[Problem]) -> Recipe:
    """The recipe without the keys that are wrong, so that the rest can still be checked."""
    data = {key: _data(node, (key,)) for key, node in root.entries.items()}
    serves = {}
    if isinstance(data.get("serves"), dict):
        for name, serve in data["serves"].items():
            serves[name] = _salvaged(Serve, serve, root, ("serves", name), problems)
        data["serves"] = serves
    return _salvaged(Recipe, data, root, (), problems)


def _data(node: Node, path: KeyPath) -> Any:
    """Scalars as they were typed, except in JSON and in the blocks that have no text for an engine."""
    if path[0] not in ("serves", "vars", "name", "description") or (is_json(path) and isinstance(node.value, dict)):
        return node.data()
    if isinstance(node.value, dict):
        return {key: _data(child, (*path, key)) for key, child in node.value.items()}
    if isinstance(node.value, list):
        return [_data(child, (*path, index)) for index, child in enumerate(node.value)]
    switch = is_json(path) and len(path) == 4 and isinstance(node.data(), bool)
    return node.data(as_typed=not switch and path[2:4] != ("probe", "body"))


def _salvaged(model: type[_Model], data: Any, root: Node, at: KeyPath, problems: list[Problem]) -> _Model:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        # A value that holds an unknown placeholder has been reported for that.
        reported = {problem.path for problem in problems if not problem.warning}
        problems += [problem for problem in explain(error, model, root, at) if problem.path not in reported]
        wrong = {detail["loc"][0] for detail in error.errors() if detail["loc"]}
        sound = {key: value for key, value in data.items() if key not in wrong} if isinstance(data, dict) else {}
        return model.model_validate({**_STAND_INS, **sound} if model is Recipe else sound)


def _resolve(recipe: Recipe, root: Node, path: Path, problems: list[Problem]) -> tuple[Mode, dict[str, bytes]]:
    recipe = located(recipe, root)
    secret_files = frozenset(secret.from_file for secret in references(recipe) if secret.from_file)
    carrier = Carrier(root, problems, secret_files)
    serves = {}
    for name, written in recipe.serves.items():
        serve, files = carrier.carry(name, written)
        known = {"name": name, "served_as": rules.served_as(serve), "files": files}
        serves[name] = ResolvedServe.model_construct(**{**vars(serve), **known}, fingerprint=fingerprint(serve, files))
    rest = {key: value for key, value in vars(recipe).items() if key in Mode.model_fields and key != "serves"}
    return Mode.model_construct(**rest, source=str(path), serves=serves), carrier.blobs
