"""`recipe patch`: a change to files of the pinned image becomes entries of the recipe, with both hashes."""

import codecs
import difflib
import posixpath
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path

from anvil_serving.authoring.drafts import Drafts
from anvil_serving.authoring.patch_check import PatchReport, choose_serve
from anvil_serving.authoring.patch_places import place
from anvil_serving.authoring.patch_review import outside, require_normal, review
from anvil_serving.authoring.pin_patches import contains
from anvil_serving.authoring.workbench import Workbench, workbench
from anvil_serving.errors import Failure, InvalidInput
from anvil_serving.progress import Progress
from anvil_serving.recipe import unified
from anvil_serving.recipe.document import absolute
from anvil_serving.recipe.load import load_recipe
from anvil_serving.recipe.models import Patch, Replacement
from anvil_serving.recipe.patching import ABSENT, apply
from anvil_serving.runtimes.docker.daemon import Daemon
from anvil_serving.runtimes.docker.patches import source_of
from anvil_serving.values import Value, sha256


class Patched(Value):
    patches: tuple[PatchReport, ...]
    written: tuple[str, ...]


@dataclass(frozen=True)
class Subject:
    """A file of the image."""

    path: str
    pristine: bytes | None
    current: bytes | None
    """With the recipe's present patch, if there is one and it still applies."""
    entry: Patch | None


@dataclass(frozen=True)
class Change:
    subject: Subject
    content: bytes
    form: dict[str, object] | None = None
    """The entry's `diff` or `replace`, where the user's own gives `content` from the pristine file."""


class Patcher:
    def __init__(self, recipe: Path, serve: str | None, allowed: Sequence[str], progress: Progress) -> None:
        self._loaded = load_recipe(recipe, require_pins=False)
        self._serve = choose_serve(self._loaded.mode, serve)
        self._drafts = Drafts(recipe)
        self._allowed, self._progress = allowed, progress
        self._folder = self._drafts.path.resolve().parent if recipe.is_symlink() else self._drafts.path.parent

    def take(self, paths: Sequence[str]) -> list[Subject]:
        paths = [require_normal(path) for path in dict.fromkeys(paths)]
        with self._bench() as bench:
            return [self._subject(bench, path) for path in paths]

    def by_content(self, subject: Subject, content: bytes) -> Change:
        """A Windows editor's BOM and line ends are not part of the change."""
        pristine = subject.pristine or b""
        if b"\0" not in content + pristine and b"\r\n" not in pristine:
            content = content.replace(b"\r\n", b"\n")
        if not pristine.startswith(codecs.BOM_UTF8):
            content = content.removeprefix(codecs.BOM_UTF8)
        return Change(subject, content)

    def by_replacement(self, subject: Subject, old: str, new: str) -> Change:
        if re.search("[\ud800-\udfff]", old + new):
            raise InvalidInput("usage", "--replace takes UTF-8 text.", next="Use --extract, then --file.")
        if subject.current is None:
            raise InvalidInput("no_such_file", f"The image has no {subject.path}.")
        if not old or not (count := subject.current.count(old.encode())):
            raise InvalidInput("patch_conflict", f"{subject.path} does not have the text {old!r}.")
        replacement = Replacement(old=old, new=new, count=count)
        content = subject.current.replace(old.encode(), new.encode())
        return Change(subject, content, {"replace": replacement} if subject.current == subject.pristine else None)

    def by_diff(self, diff: bytes, file: Path | None, paths: Sequence[str], root: str | None) -> list[Change]:
        """A diff that lies by the recipe is referred to where it is. Any other is copied into patches/."""
        diff, paths = unified.normalised(diff), [require_normal(path) for path in paths]
        try:
            parts = unified.parse(diff)
            with self._bench() as bench:
                paths = paths or place(parts, bench, root and posixpath.normpath(root), self._progress)
                subjects = [self._subject(bench, require_normal(path)) for path in dict.fromkeys(paths)]
            for subject in subjects:
                unified.part_for(diff, subject.path)
        except unified.DiffError as error:
            raise InvalidInput("invalid_diff", "The diff cannot be used.", cause=str(error)) from error
        near = file is not None and file.is_file() and absolute(file).is_relative_to(self._folder)
        kept = absolute(file) if file and near else self._name(file.stem if file else "change", diff, ".diff")
        changes = [self._diffed(subject, diff, str(kept)) for subject in subjects]
        if not near and any(change.form for change in changes):
            self._drafts.new_files[kept] = diff
        return changes

    def write(self, changes: Sequence[Change]) -> Patched:
        entries = {patch.path: patch for patch in self._serve.patches}
        reports = []
        for change in changes:
            subject = change.subject
            if change.content == (subject.pristine or b"") and (subject.entry or subject.pristine is not None):
                advice = "To drop the patch, remove its entry from the recipe." if subject.entry else None
                if subject.entry or len(changes) == 1:
                    raise InvalidInput("no_change", f"{subject.path} is as the image has it.", next=advice)
                continue
            reviewed = review(subject.path, subject.pristine, change.content)
            if reviewed.error:
                raise InvalidInput("does_not_compile", f"{subject.path} was not patched.", cause=reviewed.error)
            entry = entries[subject.path] = self._entry(change)
            verdict = "added" if not subject.entry else "unchanged" if entry == subject.entry else "updated"
            hashes = entry.model_dump(include={"path", "pristine", "patched"})
            reports.append(PatchReport(serve=self._serve.name, verdict=verdict, warnings=reviewed.warnings, **hashes))
        self._drafts.set_patches(self._drafts.path, self._serve.name, list(entries.values()))
        return Patched(patches=tuple(reports), written=tuple(self._drafts.save(valid=True)))

    def _bench(self) -> AbstractContextManager[Workbench]:
        return workbench(Daemon(), self._serve, self._progress)

    def _subject(self, bench: Workbench, path: str) -> Subject:
        real = bench.files.resolve(path)
        if why := outside(self._allowed, path, real):
            raise InvalidInput("path_not_allowed", f"{why}.")
        if mount := bench.files.mount_over(real):
            raise InvalidInput("patch_under_mount", f"{real} lies under the mount {mount}: edit the mounted file.")
        entry = next((patch for patch in self._serve.patches if bench.files.resolve(patch.path) == real), None)
        current = pristine = bench.files.read(path).content
        if entry and not (pristine is not None and sha256(pristine) == entry.patched):
            with suppress(Failure):  # After a conflict, the patch is written again from the image's file.
                current = apply(entry, pristine, source_of(entry, self._serve, self._loaded.blobs.__getitem__))
        return Subject(entry.path if entry else path, pristine, current, entry)

    def _diffed(self, subject: Subject, diff: bytes, kept: str) -> Change:
        """On top of the file's present patch, unless it is that patch's own diff, edited."""
        patch = Patch(path=subject.path, pristine=ABSENT, patched=ABSENT, diff=kept)
        again = subject.entry is not None and subject.entry.diff == kept
        base = subject.pristine if again else subject.current
        if base is not None and contains(patch, base, diff):
            return Change(subject, base)
        try:
            return Change(subject, apply(patch, base, diff), {"diff": kept} if base == subject.pristine else None)
        except Failure as conflict:
            advice = None if base == subject.pristine else "Remove the file's present entry, to start from the image's."
            raise InvalidInput(conflict.code, conflict.message, cause=conflict.cause, next=advice) from conflict

    def _entry(self, change: Change) -> Patch:
        subject = change.subject
        pristine = ABSENT if subject.pristine is None else sha256(subject.pristine)
        bare = Patch(path=subject.path, pristine=pristine, patched=sha256(change.content))
        if subject.entry and change.content == subject.current:
            return subject.entry.model_copy(update={"pristine": bare.pristine, "patched": bare.patched})
        if change.form:
            return bare.model_copy(update=change.form)
        diff = _diff(bare, subject.pristine, change.content)
        stem, suffix = posixpath.splitext(posixpath.basename(subject.path))
        kept = self._name(stem, diff or change.content, ".diff" if diff else suffix)
        self._drafts.new_files[kept] = diff or change.content
        return bare.model_copy(update={"diff" if diff else "file": str(kept)})

    def _name(self, stem: str, content: bytes, suffix: str) -> Path:
        """By its content, so that a file which another recipe uses is never overwritten."""
        return self._folder / "patches" / f"{stem}-{sha256(content)[7:15]}{suffix}"


def _diff(patch: Patch, before: bytes | None, after: bytes) -> bytes | None:
    """None where a diff cannot say it: a new file, a binary one, a change of line ends."""
    if before is None or b"\0" in before + after:
        return None
    old, new = (re.findall(rb"[^\n]*\n|[^\n]+", content) for content in (before, after))
    name = patch.path.encode()
    lines = difflib.diff_bytes(difflib.unified_diff, old, new, b"a" + name, b"b" + name)
    diff = b"".join(line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines)
    with suppress(Failure):
        if apply(patch.model_copy(update={"diff": patch.path}), before, unified.normalised(diff)) == after:
            return diff
    return None
