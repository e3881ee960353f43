"""How long `recipe validate` takes on 1,000 recipes, beside the time that ruamel.yaml needs only to load them."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BASE = (Path(__file__).parents[1] / "recipes/sglang/tp1.yaml").read_text()
ROUTED = (Path(__file__).parents[1] / "recipes/_routed.yaml").read_text()
WHOLE = BASE.replace("extends: ../_routed.yaml\n", ROUTED)
VARIANT = "extends: base.yaml\nname: NAME\nserves:\n  primary:\n    flags: {--max-running-requests: NUMBER}\n"
LOAD_ONLY = """
import pathlib, sys, ruamel.yaml
for path in pathlib.Path(sys.argv[1]).iterdir():
    ruamel.yaml.YAML(typ="safe").load(path)
"""


def fill(folder, template, count):
    (folder / "base.yaml").write_text(WHOLE)
    for number in range(1, count):
        text = template.replace("sglang-tp1", "NAME").replace("requests: 8", "requests: NUMBER")
        text = text.replace("name: NAME", f"name: r{number}").replace("NUMBER", str(number))
        (folder / f"r{number}.yaml").write_text(text)


def seconds(command):
    started = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    validate = [Path(sys.executable).with_name("anvil-serving"), "recipe", "validate", "--strict"]
    print(f"| {options.count:,} files | `recipe validate` | ruamel.yaml, loading only | ratio |")
    print("| --- | --- | --- | --- |")
    for title, template in ((f"whole recipes of {WHOLE.count(chr(10))} lines", WHOLE), ("five-line variants", VARIANT)):
        with tempfile.TemporaryDirectory() as folder:
            fill(Path(folder), template, options.count)
            commands = ([*validate, folder], [sys.executable, "-c", LOAD_ONLY, folder])
            runs = [[seconds(command) for command in commands] for _ in range(options.runs)]
        ours, floor = map(statistics.median, zip(*runs, strict=True))
        print(f"| {title} | {ours:.1f} s | {floor:.1f} s | {ours / floor:.2f} |", flush=True)


if __name__ == "__main__":
    main()
