"""Run by scripts/check-install, with the Python of a base install that lies outside the checkout."""

import json
import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import anvil_serving

RECIPE = """
version: 1
name: installed
serves:
  files:
    runtime: process
    command: [%s, -m, http.server, --bind, "${{ host }}", "${{ port }}"]
    probe: {path: /}
"""


def committed(folder):
    names = subprocess.check_output(["git", "ls-tree", "-r", "--name-only", "HEAD"], cwd=folder, text=True)
    return [name for name in names.splitlines() if (folder / name).exists()]


def anvil(*arguments):
    command = [Path(sys.executable).with_name("anvil-serving"), *arguments, "--json"]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)


def apply(*arguments):
    plan = anvil(*arguments, "--preview")
    return anvil(*arguments, "--approve", plan["plan_id"], "--allow-interruption")


def check(checkout, scratch):
    package = Path(anvil_serving.__file__).parent
    assert not package.is_relative_to(checkout), package
    missing = [name for name in committed(checkout / "anvil_serving") if not (package / name).exists()]
    assert not missing, f"not installed: {missing}"
    assert find_spec("torch") is None, "the base install has torch"

    os.environ |= {"ANVIL_SERVING_HOME": str(scratch / "home"), "DOCKER_HOST": f"unix://{scratch}/no-docker.sock"}
    recipe = scratch / "installed.yaml"
    recipe.write_text(RECIPE % json.dumps(sys.executable))
    assert apply("mode", "enter", recipe)["outcome"] == "verified"
    try:
        assert anvil("mode", "status", "--deep")["mode"] == "installed"
    finally:
        apply("mode", "leave")
    assert anvil("mode", "status")["state"] == "idle"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        check(Path(sys.argv[1]), Path(folder))
    print("It previews, enters and leaves a recipe, and has no torch.")
