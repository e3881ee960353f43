"""Where in an image the files of a diff lie. A diff names them from the root of a source tree."""

import posixpath
from collections.abc import Iterator, Sequence

from anvil_serving.authoring.workbench import Workbench
from anvil_serving.errors import InvalidInput
from anvil_serving.progress import Progress
from anvil_serving.recipe.unified import FileDiff

Names = list[str]


def place(parts: Sequence[FileDiff], bench: Workbench, root: str | None, progress: Progress) -> list[str]:
    """The path of each part. Leading folders are dropped from the names, as by `patch -p`, as few as will do."""
    if escaping := next((part.name for part in parts if ".." in part.name.split("/")), None):
        raise InvalidInput("invalid_path", f"The diff names {escaping}, which has `..` in it.")
    readings = list(_readings(parts))
    # Unless the root is given, only git's a/ and b/ are dropped here: a bare file name could be anybody's.
    for names in readings if root else [names for names in readings if _dropped(parts, names) <= 1]:
        for folder in [root] if root else dict.fromkeys(["/", bench.image.config.get("WorkingDir") or "/"]):
            if _fits(parts, names, bench, folder, given=bool(root)):
                return [posixpath.join(folder, name) for name in names]
    if root is None and not all(part.adds for part in parts):
        return _searched(parts, readings, bench, progress)
    raise _not_found(parts, root)


def _readings(parts: Sequence[FileDiff]) -> Iterator[Names]:
    """`diff -u x.orig x` has the file's name second, and `diff -u x x.new` has it first."""
    sides = ([part.name for part in parts], [part.name if part.adds else part.old_name for part in parts])
    split = [[posixpath.normpath(name).strip("/").split("/") for name in side] for side in sides]
    marked = all(words[0] in ("a", "b") and len(words) > 1 for side in split for words in side)
    for drop in range(marked, max(len(words) for side in split for words in side)):
        for side in split[: 1 if marked else 2]:
            if all(len(words) > drop and words[:drop] == side[0][:drop] for words in side):
                yield ["/".join(words[drop:]) for words in side]


def _dropped(parts: Sequence[FileDiff], names: Names) -> int:
    return parts[0].name.strip("/").count("/") - names[0].count("/")


def _fits(parts: Sequence[FileDiff], names: Names, bench: Workbench, root: str, *, given: bool) -> bool:
    if changed := [name for part, name in zip(parts, names, strict=True) if not part.adds]:
        return all(bench.files.exists(posixpath.join(root, name)) for name in changed)
    return given or all(
        "/" in name and bench.files.exists(posixpath.join(root, posixpath.dirname(name))) for name in names
    )


def _searched(parts: Sequence[FileDiff], readings: list[Names], bench: Workbench, progress: Progress) -> list[str]:
    progress.phase("search", "reading the whole image for the diff's files; --root saves this")
    sought = {posixpath.basename(name) for names in readings for name in names}
    paths, read = [], 0
    for path, size in bench.files.walk():
        progress.transfer("image", read := read + size, None)
        paths += [path] if posixpath.basename(path) in sought else []
    for names in readings:
        endings = ["/" + name for part, name in zip(parts, names, strict=True) if not part.adds]
        roots = set.intersection(*({path.removesuffix(end) for path in paths if path.endswith(end)} for end in endings))
        if len(roots) > 1:
            advice = "Add --root " + " or --root ".join(sorted(root or "/" for root in roots)[:8])
            raise InvalidInput("ambiguous_root", "The image has the diff's files in several places.", next=advice)
        if roots:
            return [f"{root}/{name}" for root in roots for name in names]
    raise _not_found(parts, None)


def _not_found(parts: Sequence[FileDiff], root: str | None) -> InvalidInput:
    return InvalidInput(
        "files_not_found",
        f"The diff's files are not {f'under {root}' if root else 'together'} in the image.",
        cause=f"It names {', '.join(dict.fromkeys(part.name for part in parts))}.",
        next="Give the folder that its paths start at with --root, or name the files to patch.",
    )
