"""The user's own files and editor, for `recipe patch`."""

import os
import posixpath
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from anvil_serving.authoring.patch import Patched, Patcher, Subject
from anvil_serving.errors import AnvilError, InvalidInput, Refused
from anvil_serving.recipe.carrying import MAX_PATCH
from anvil_serving.recipe.document import read_bytes


def read_source(file: Path) -> bytes:
    """`-` is standard input."""
    try:
        content = sys.stdin.buffer.read(MAX_PATCH + 1) if str(file) == "-" else read_bytes(file, MAX_PATCH, pipe=True)
        if len(content) > MAX_PATCH:
            raise ValueError(f"it is larger than the limit of {MAX_PATCH >> 20} MiB")
    except ValueError as error:
        raise InvalidInput("invalid_file", f"Cannot read {file}: {error}.") from error
    return content


def extract(subject: Subject, output: Path) -> Path:
    if subject.current is None:
        raise InvalidInput("no_such_file", f"The image has no {subject.path}.")
    output = output / posixpath.basename(subject.path) if output.is_dir() else output
    try:
        with output.open("xb") as file:
            file.write(subject.current)
    except OSError as error:
        raise InvalidInput("invalid_output", f"Cannot write {output}: {error.strerror}.") from error
    return output


def find_editor() -> str:
    if editor := os.environ.get("VISUAL") or os.environ.get("EDITOR") or (sys.stdin.isatty() and "vi"):
        return editor
    advice = "Set EDITOR, or use --extract and then --file, or --diff."
    raise InvalidInput("no_editor", "There is no editor to open the file in.", next=advice)


def edit(patcher: Patcher, subjects: Sequence[Subject], editor: str) -> Patched:
    """If the edits cannot be used, they are kept, and the error says where."""
    folder = Path(tempfile.mkdtemp(prefix="anvil-serving-"))
    copies = {folder / subject.path.lstrip("/"): subject for subject in subjects}
    for copy, subject in copies.items():
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(subject.current or b"")
    try:
        # As git runs it, so that `code --wait` works. Our stdout may be promised to one JSON object.
        stdout = None if sys.stdout.isatty() else sys.stderr
        if code := subprocess.run(f"{editor} {shlex.join(map(str, copies))}", shell=True, stdout=stdout).returncode:
            raise Refused("editor_failed", f"The editor ({editor}) exited with code {code}; nothing was changed.")
        changes = [patcher.by_content(subject, read_source(copy)) for copy, subject in copies.items()]
        if all(not change.content and change.subject.current is None for change in changes):
            raise InvalidInput("no_change", f"The image has no {subjects[0].path}, and nothing was written in it.")
        patched = patcher.write(changes)
    except AnvilError as error:
        edited = [copy for copy, was in copies.items() if copy.is_file() and copy.read_bytes() != (was.current or b"")]
        if edited:
            error.next = "\n".join(f"Your edit is kept: {copies[copy].path} --file {copy}" for copy in edited)
        else:
            shutil.rmtree(folder)
        raise
    shutil.rmtree(folder)
    return patched
