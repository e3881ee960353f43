"""Reading a user's YAML file: a recipe, a campaign or a Compose file. Every error has its `file:line:column`."""

import os
import stat
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from anvil_serving.recipe.explaining import explain
from anvil_serving.recipe.nodes import InvalidDocument, Node, Position, Problem
from anvil_serving.recipe.parsing import parse

MAX_BYTES = 1 << 20

_Model = TypeVar("_Model", bound=BaseModel)


def absolute(path: str | Path, folder: Path | None = None) -> Path:
    """`~` expanded and `..` folded, with links left as they are."""
    return Path(os.path.abspath(Path(folder or "", os.path.expanduser(path))))  # noqa: PTH100, PTH111


def read_bytes(path: Path, limit: int, *, pipe: bool = False) -> bytes:
    """Raises ValueError with the reason. A pipe is read only where the user named it on the command line."""
    try:
        kind = path.stat().st_mode
        if not (stat.S_ISREG(kind) or (pipe and stat.S_ISFIFO(kind))):
            raise ValueError("it is a folder" if stat.S_ISDIR(kind) else "it is not a regular file")
        with path.open("rb") as file:
            content = file.read(limit + 1)
    except OSError as error:
        raise ValueError((error.strerror or str(error)).lower()) from error
    if len(content) > limit:
        raise ValueError(f"it is larger than the limit of {limit >> 20} MiB")
    return content


def read_document(path: Path, problems: list[Problem] | None = None) -> Node:
    """Raises InvalidDocument. With `problems`, those that do not stop the reading are added to it instead."""
    path = absolute(path)
    try:
        text = read_bytes(path, MAX_BYTES, pipe=True).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        at = Position(path, error.object.count(b"\n", 0, error.start) + 1)
        raise InvalidDocument(path, [Problem(at, (), "this is not UTF-8 text: save the file as UTF-8")]) from error
    except ValueError as error:
        raise InvalidDocument(path, [Problem(Position(path), (), f"cannot read the file: {error}")]) from error
    found: list[Problem] = []
    root = parse(text, path, found if problems is None else problems)
    if found:
        raise InvalidDocument(path, found)
    return root


def validate(root: Node, model: type[_Model], problems: list[Problem] | None = None) -> _Model:
    """A document as `model`, with top-level `x-*` keys left out. Raises InvalidDocument, with `problems` included."""
    data = root.data()
    if isinstance(data, dict):
        data = {key: value for key, value in data.items() if not key.startswith("x-")}
    try:
        value = model.model_validate(data)
    except ValidationError as error:
        raise InvalidDocument(root.at.file, [*(problems or ()), *explain(error, model, root)]) from error
    if problems:
        raise InvalidDocument(root.at.file, problems)
    return value


def load_document(path: Path, model: type[_Model]) -> _Model:
    problems: list[Problem] = []
    return validate(read_document(path, problems), model, problems)
