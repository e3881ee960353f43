"""What becomes of each patch when a pin moves to another image."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

from anvil_serving.authoring.drafts import Drafts
from anvil_serving.authoring.patch_review import review
from anvil_serving.authoring.workbench import workbench
from anvil_serving.errors import Failure
from anvil_serving.progress import Progress
from anvil_serving.recipe import unified
from anvil_serving.recipe.models import Patch
from anvil_serving.recipe.patching import ABSENT, apply
from anvil_serving.recipe.resolved import Loaded
from anvil_serving.runtimes.docker.daemon import Daemon
from anvil_serving.runtimes.docker.patches import source_of
from anvil_serving.values import Value, sha256

Verdict = Literal["applies", "upstream", "conflicts"]

_REVERSED = {b"+": b"-", b"-": b"+", b" ": b" "}


class Carried(Value):
    serve: str
    path: str
    verdict: Verdict
    detail: str


def carry_patches(
    daemon: Daemon, drafts: Drafts, loaded: Loaded, moved: Mapping[str, str], progress: Progress
) -> tuple[Carried, ...]:
    """Try the patches of each serve in `moved` on its new image, and give those that hold their new hashes."""
    reports: list[Carried] = []
    wanted = {serve.name: list(serve.patches) for serve in loaded.mode.serves.values() if serve.patches}
    for name in (name for name in wanted if name in moved):
        serve = loaded.mode.serves[name]
        progress.phase("patches", f"trying those of {name} on the new image")
        with workbench(daemon, serve, progress, moved[name]) as bench:
            for index, patch in enumerate(serve.patches):
                source = source_of(patch, serve, loaded.blobs.__getitem__)
                verdict, detail, wanted[name][index] = carry(patch, bench.files.read(patch.path).content, source)
                reports.append(Carried(serve=name, path=patch.path, verdict=verdict, detail=detail))
    tree, layers = drafts.tree(), drafts.layers
    # A base that keeps the old image must keep the old hashes.
    files = {
        name: max((tree.nearest(("serves", name, key)).at.file for key in ("image", "patches")), key=layers.index)
        for name in (wanted if moved else ())
    }
    for name in sorted(files, key=lambda name: not drafts.owns_patches(files[name], name)):
        drafts.set_patches(files[name], name, wanted[name])
    return tuple(reports)


def carry(patch: Patch, current: bytes | None, source: bytes | None) -> tuple[Verdict, str, Patch]:
    """The verdict on a file of the new image, why, and the entry for it."""
    found = ABSENT if current is None else sha256(current)
    if found == patch.pristine:
        return "applies", "the file has not changed", patch
    if current is not None and (found == patch.patched or contains(patch, current, source)):
        return "upstream", "the image has this change: the entry can go", patch.model_copy(update={"patched": found})
    if current is None:
        return "conflicts", "the image no longer has this file", patch
    if patch.file:
        return "conflicts", "the image's file has changed, and the patch would replace all of it", patch
    try:
        result = apply(patch, current, source)
    except Failure as conflict:
        return "conflicts", conflict.cause or conflict.message, patch
    reviewed = review(patch.path, current, result)
    if reviewed.error:
        return "conflicts", reviewed.error, patch
    detail = "; ".join(["the file has changed, and the entry has new hashes", *reviewed.warnings])
    return "applies", detail, patch.model_copy(update={"pristine": found, "patched": sha256(result)})


def contains(patch: Patch, content: bytes, source: bytes | None) -> bool:
    """Whether the change is already in `content`. One that only adds would apply a second time."""
    if patch.replace:
        old, new = patch.replace.old.encode(), patch.replace.new.encode()
        rest = content.replace(new, b"\0") if old in new else content
        return old not in rest and content.count(new) >= patch.replace.count
    if not patch.diff or source is None:
        return content == source
    parts = unified.part_for(source, patch.path)
    if parts[0].adds:
        return content == apply(patch, None, source)
    undone = _applied([_reversed(part) for part in reversed(parts)], content)
    return undone is not None and (len(undone) < len(content) or _applied(parts, content) is None)


def _reversed(part: unified.FileDiff) -> unified.FileDiff:
    hunks = (replace(hunk, lines=tuple((_REVERSED[mark], text) for mark, text in hunk.lines)) for hunk in part.hunks)
    return replace(part, hunks=tuple(hunks))


def _applied(parts: list[unified.FileDiff], content: bytes) -> bytes | None:
    try:
        for part in parts:
            content = unified.apply(part, content)
    except unified.DiffError:
        return None
    return content
