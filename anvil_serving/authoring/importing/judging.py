"""The recipe loader has the last word on an import, so that no rule of recipes is written twice."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from anvil_serving.authoring.importing.service import SAME_IN_A_RECIPE
from anvil_serving.authoring.importing.writing import Document, recipe_text
from anvil_serving.errors import InvalidInput
from anvil_serving.recipe.load import examine
from anvil_serving.recipe.nodes import KeyPath, Problem, dotted


@dataclass(frozen=True)
class Judged:
    removed: tuple[str, ...]
    warnings: tuple[str, ...]
    pinned: bool


def judge(name: str, serves: dict[str, Document], source: str) -> Judged:
    """A container setting that the loader will not take is removed from `serves`, and listed."""
    removed: list[str] = []
    with tempfile.TemporaryDirectory() as folder:
        trial = Path(folder, "recipe.yaml")
        while True:
            trial.write_text(recipe_text(name, serves, ()), "utf-8")
            problems = examine(trial, require_pins=False).problems
            errors = [problem for problem in problems if not problem.warning]
            if not errors:
                warnings = tuple(problem.detail for problem in problems)
                return Judged(tuple(removed), warnings, pinned=examine(trial).loaded is not None)
            if fatal := [problem for problem in errors if not _is_a_setting(problem, serves)]:
                lines = "".join(f"\n  {problem.detail}" for problem in fatal)
                raise InvalidInput("import_failed", f"What {source} describes is not a valid recipe:{lines}")
            entries = {_entry(serves, problem.path[1:]): problem for problem in errors}
            # From the end of each list, so that the places of the others hold.
            for path in sorted(entries, key=lambda path: [str(step).zfill(9) for step in path], reverse=True):
                _remove(serves, path)
                removed.append(f"{path[0]}: {dotted(entries[path].path[2:])}: {entries[path].message}")


def _is_a_setting(problem: Problem, serves: dict[str, Document]) -> bool:
    serve, key = (*problem.path[1:3], None, None)[:2]
    return key in (*SAME_IN_A_RECIPE, "volumes") and key in serves.get(str(serve), ())


def _entry(holder: Any, path: KeyPath) -> KeyPath:
    """As much of `path` as was written, and no further than an item of a list."""
    if path and isinstance(holder, dict) and path[0] in holder:
        return (path[0], *_entry(holder[path[0]], path[1:]))
    return path[:1] if path and isinstance(holder, list) and path[0] in range(len(holder)) else ()


def _remove(holder: Any, path: KeyPath) -> None:
    if len(path) > 1:
        _remove(holder[path[0]], path[1:])
    if len(path) == 1 or holder[path[0]] == []:
        del holder[path[0]]
