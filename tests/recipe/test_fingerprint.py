import pytest

from anvil_serving.recipe.diff import differences
from anvil_serving.recipe.load import load_recipe
from anvil_serving.recipe.resolved import Mode
from anvil_serving.values import sha256
from tests.recipe.writing import MODEL, OTHER_DIGEST, PATCH, REVISION, recipe, serve_of, write

DIFF = "--- a/x.py\n+++ b/x.py\n@@ -1 +1 @@\n-a\n+b\n"
BASE = f"""
    {MODEL}
    gpus: [0]
    command: run ${{{{ model.path }}}}
    flags: {{--a: 1, --b: 0.90}}
    environment: {{A: 1, KEY: {{from_env: KEY}}}}
    volumes: ['./chat.jinja:/chat.jinja:ro', '/cache:/cache']
    patches: [{{{PATCH}, diff: x.diff}}]
    ulimits: {{memlock: -1}}
    ports: ['9000:9000']
"""


def base(folder, template="hello", diff=DIFF):
    write(folder, "chat.jinja", template)
    write(folder, "x.diff", diff.encode())
    return recipe(folder, BASE)


def compared(folder, changes):
    old = load_recipe(base(folder)).mode
    new = load_recipe(write(folder, "v.yaml", f"extends: recipe.yaml\nname: other\nserves: {{main: {changes}}}")).mode
    same = old.serves["main"].fingerprint == new.serves["main"].fingerprint
    return same, [(found.path.removeprefix("serves.main."), found.old, found.new) for found in differences(old, new)]


def test_a_fingerprint_is_the_same_in_every_release(tmp_path):
    """Ledgers hold fingerprints. If this moves, an upgrade restarts every serve on every host."""
    assert (
        serve_of(base(tmp_path)).fingerprint
        == "sha256:19624758aae76f205f60c92f2516a0b7efb5284f23426c452e100271bb148219"
    )


@pytest.mark.parametrize(
    "changes",
    [
        "{ready: {timeout: 1h}, expect: {concurrency: 8}, probe: completions}",
        "{gpu_access: shared, overlap: true, served_as: other, api_key: {from_env: KEY}}",
        "{restart: no, bind: 127.0.0.1, stop_grace_period: 10s, init: false, flags: {--off: false}}",
        "{command: [run, '${{model.path}}', --a, '1'], flags: {--a: null}}",
        "{environment: {A: '1'}, ulimits: {memlock: {soft: -1, hard: -1}}}",
    ],
)
def test_what_does_not_change_how_a_serve_runs_keeps_it_running(tmp_path, changes):
    assert compared(tmp_path, changes) == (True, [])


@pytest.mark.parametrize(
    ("changes", "difference"),
    [
        ("{flags: {--b: 0.9}}", ("flags.--b", "0.90", "0.9")),
        ("{flags: {--c: true}}", ("flags.--c", None, "(set)")),
        ("{gpus: [1]}", ("gpus", "[0]", "[1]")),
        ("{port: 80}", ("port", None, "80")),
        ("{entrypoint: []}", ("entrypoint", None, "[]")),
        ("{environment: {A: null}}", ("environment.A", "1", None)),
        ("{environment: {KEY: {from_env: K2}}}", ("environment.KEY", "{from_env KEY}", "{from_env K2}")),
        (f"{{model: {{revision: {'d' * 40}}}}}", ("model", f"org/model@{REVISION}", f"org/model@{'d' * 40}")),
        ("{patches: []}", ("patches./app/x.py", f"sha256:aaaaaaaaaaaa patched to {OTHER_DIGEST[:19]}", None)),
    ],
)
def test_what_changes_how_a_serve_runs_moves_the_fingerprint_and_is_listed(tmp_path, changes, difference):
    assert compared(tmp_path, changes) == (False, [difference])


def test_the_order_of_flags_counts(tmp_path):
    old, new = (load_recipe(recipe(tmp_path, f"flags: {{{flags}}}")).mode for flags in ("-a: 1, -b: 2", "-b: 2, -a: 1"))
    assert [(found.old, found.new) for found in differences(old, new)] == [("-a -b", "-b -a")]


def test_carried_files_count_by_their_content_and_not_their_place(tmp_path):
    here = serve_of(base(tmp_path / "here")).fingerprint
    assert serve_of(base(tmp_path / "there", diff="\ufeff" + DIFF.replace("\n", "\r\n"))).fingerprint == here
    assert serve_of(base(tmp_path / "here", template="edited")).fingerprint != here


def test_only_small_read_only_files_are_carried_and_never_a_secret(tmp_path):
    for name, size in {"small": 1 << 20, "large": (1 << 20) + 1, "writable": 1, "key": 2}.items():
        write(tmp_path, name, b"x" * size)
    lines = """
        volumes: ['./small:/s:ro', './large:/l:ro', './writable:/w', '.:/folder:ro', './key:/k:ro']
        api_key: {from_file: key}
    """
    loaded = load_recipe(recipe(tmp_path, lines))
    digest = sha256(b"x" * (1 << 20))
    assert (loaded.mode.serves["main"].files, list(loaded.blobs)) == ({f"{tmp_path}/small": digest}, [digest])


def test_a_new_serve_is_listed_by_its_main_keys(tmp_path):
    found = differences(Mode(name="idle"), load_recipe(base(tmp_path)).mode)
    keys = {difference.path.removeprefix("serves.main.") for difference in found}
    assert keys == {"image", "model", "command", "gpus", "patches./app/x.py"}
