"""Recipes written to a folder, from the few lines that a test is about."""

from textwrap import dedent, indent

from anvil_serving.recipe.load import examine, load_recipe

DIGEST = "sha256:" + "a" * 64
OTHER_DIGEST = "sha256:" + "b" * 64
IMAGE = f"registry.example/engine:v1@{DIGEST}"
REVISION = "c" * 40
MODEL = f"model: {{id: org/model, revision: {REVISION}}}"
PATCH = f"path: /app/x.py, pristine: {DIGEST}, patched: {OTHER_DIGEST}"


def write(folder, name, text):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else dedent(text).encode())
    return path


def recipe(folder, serve="", top="", name="recipe.yaml"):
    """A recipe whose serve `main` has these lines, from line 5 on, and an image unless they say what to run."""
    serve = dedent(serve).strip("\n")
    if "image:" not in serve and "runtime:" not in serve:
        serve = f"{serve}\nimage: {IMAGE}".strip("\n")
    return write(folder, name, f"version: 1\nname: test\nserves:\n  main:\n{indent(serve, '    ')}\n{dedent(top)}")


def serve_of(path):
    return load_recipe(path).mode.serves["main"]


def errors(path):
    return [problem for problem in examine(path).problems if not problem.warning]


def only_error(path):
    found = errors(path)
    assert len(found) == 1, [str(problem) for problem in found]
    return found[0]
