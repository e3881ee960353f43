"""What can be told of a patch without running it: whether its path is allowed, and what it does to Python code."""

import ast
import posixpath
import sys
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from anvil_serving.errors import InvalidInput

Function = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass(frozen=True)
class Review:
    error: str | None = None
    warnings: tuple[str, ...] = ()


def require_normal(path: str) -> str:
    normal = posixpath.normpath("/" + path.lstrip("/"))
    if path != normal or path == "/" or not path.isprintable():
        message = f"{path!r} is not a file's absolute path, with no `..`, `.` or doubled slash."
        raise InvalidInput(
            "invalid_path", message, next=f"Did you mean {normal}?" if normal not in ("/", path) else None
        )
    return path


def outside(allowed: Sequence[str], path: str, real: str) -> str | None:
    """Why a path is not allowed. `real` is where its links lead. An entry is a folder, a file or a glob."""
    patterns = [pattern for entry in allowed for pattern in (entry, entry.rstrip("/") + "/*")]
    for name in (path, real) if patterns else ():
        if not any(fnmatchcase(name, pattern) for pattern in patterns):
            what = path if name == path else f"{path} leads to {real}, which"
            return f"{what} is outside the allowed paths ({', '.join(allowed)})"
    return None


def review(path: str, before: bytes | None, after: bytes) -> Review:
    if not path.endswith(".py"):
        return Review()
    old, new = _parsed(path, before or b""), _parsed(path, after)
    if isinstance(new, str) and isinstance(old, str):
        version = ".".join(map(str, sys.version_info[:2]))
        return Review(warnings=(f"not checked: Python {version}, here, cannot compile the image's own file either",))
    if isinstance(new, str):
        return Review(error=f"the patched file does not compile: {new}")
    if isinstance(old, str):
        return Review()
    exports = posixpath.basename(path) == "__init__.py"
    kept = dict(_public(new.body, imports=True))
    return Review(warnings=tuple(_losses(dict(_public(old.body, imports=exports)), kept)))


def _parsed(path: str, content: bytes) -> ast.Module | str:
    try:
        with warnings.catch_warnings(action="ignore"):
            compile(content, path, "exec", dont_inherit=True)  # `return` outside a function parses, and fails here.
            return ast.parse(content)
    except SyntaxError as error:
        return f"line {error.lineno}: {error.msg}" if error.lineno else error.msg
    except (ValueError, RecursionError, MemoryError) as error:
        return str(error) or type(error).__name__


def _public(body: Sequence[ast.AST], prefix: str = "", *, imports: bool = False) -> Iterator[tuple[str, ast.AST]]:
    for node in body:
        if isinstance(node, ast.If | ast.Try | ast.With | ast.ExceptHandler):
            yield from _public(list(ast.iter_child_nodes(node)), prefix, imports=imports)
        for name in _bound(node, imports):
            if not name.startswith("_") or (prefix and name.startswith("__") and name.endswith("__")):
                yield prefix + name, node
                if isinstance(node, ast.ClassDef):
                    yield from _public(node.body, f"{prefix}{name}.")


def _bound(node: ast.AST, imports: bool) -> list[str]:
    if isinstance(node, Function | ast.ClassDef):
        return [node.name]
    if isinstance(node, ast.Assign | ast.AnnAssign):
        names = (name for name in ast.walk(node) if isinstance(name, ast.Name))
        return [name.id for name in names if isinstance(name.ctx, ast.Store)]
    return [alias.asname or alias.name for alias in node.names] if imports and isinstance(node, ast.ImportFrom) else []


def _losses(old: dict[str, ast.AST], new: dict[str, ast.AST]) -> Iterator[str]:
    for name, node in old.items():
        owner = name.rpartition(".")[0]
        if name not in new:
            if not owner or isinstance(new.get(owner), ast.ClassDef):
                yield f"removes the public name {name}"
        elif isinstance(node, Function) and isinstance(later := new[name], Function) and _breaks_calls(node, later):
            yield f"changes the signature {_signature(name, node)} to {_signature(name, later)}"


def _signature(name: str, function: Function) -> str:
    return f"{'async ' if isinstance(function, ast.AsyncFunctionDef) else ''}{name}({ast.unparse(function.args)})"


def _breaks_calls(before: Function, after: Function) -> bool:
    old, new = before.args, after.args
    in_order = [[argument.arg for argument in (*side.posonlyargs, *side.args)] for side in (old, new)]
    by_name = [{argument.arg for argument in (*side.args, *side.kwonlyargs)} for side in (old, new)]
    return (
        type(before) is not type(after)
        or in_order[1][: len(in_order[0])] != in_order[0]
        or not by_name[0] <= by_name[1]
        or not _required(new) <= _required(old)
        or bool((old.vararg and not new.vararg) or (old.kwarg and not new.kwarg))
    )


def _required(arguments: ast.arguments) -> set[str]:
    positional = [*arguments.posonlyargs, *arguments.args]
    keyword = (name for name, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True) if not default)
    return {argument.arg for argument in (*positional[: len(positional) - len(arguments.defaults)], *keyword)}
