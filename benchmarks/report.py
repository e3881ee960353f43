"""Time `eval report` over 100 results of 10,000 requests, beside the floor of only parsing them with `json`.

Run it from the repository's root: python -m benchmarks.report
The results are generated (tests/rigs/results.py), with GPU telemetry and answers of varied length.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.rigs import results
from tests.rigs.command import EXECUTABLE

RESULTS, REQUESTS = 100, 10_000
SHAPES = {
    "10 arms of 10 results, 1 load": (10, (16,), 1),
    "100 arms, 5 loads, 2 repeats": (100, (1, 2, 4, 8, 16), 2),
}
FLOOR = "import json, sys\nfor name in sys.argv[1:]: json.load(open(name))"


def generate(folder, arms, loads, repeats):
    for number in range(RESULTS):
        arm = number % arms
        results.write(
            folder / f"{number:03}.json",
            f"arm-{arm}",
            ttft_ms=200 - arm,
            tpot_ms=10 + arm / 20,
            tokens=lambda chance: chance.randint(200, 512),
            speeds=[1 + (number + repeat) % 7 / 200 for repeat in range(repeats)],
            concurrency=loads,
            requests=REQUESTS // len(loads) // repeats,
            jitter=0.5,
            flags={"--setting": arm},
            watts=300,
            gauges={"running": [4] * 201, "waiting": [1] * 201},
        )


def measure(*command):
    """Seconds, and the peak resident memory in MB."""
    began = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command[0]} failed")
    return time.perf_counter() - began, usage.ru_maxrss * 1024 / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, help="a folder in which the generated results are kept for the next run")
    keep = parser.parse_args().keep
    print("| 100 results of 10,000 requests | time | over parsing alone | peak memory | HTML |")
    print("| --- | ---: | ---: | ---: | ---: |")
    with tempfile.TemporaryDirectory() as scratch:
        for title, shape in SHAPES.items():
            folder = (keep or Path(scratch)) / f"{shape[0]}-arms"
            if len(list(folder.glob("*.json"))) != RESULTS:
                generate(folder, *shape)
            files, output = sorted(folder.glob("*.json")), folder / "report.html"
            floor, _ = measure(sys.executable, "-c", FLOOR, *files)
            seconds, memory = measure(EXECUTABLE, "eval", "report", *files, "--output", output)
            size = output.stat().st_size / 1e6
            print(f"| {title} | {seconds:.1f} s | {seconds / floor:.1f} times | {memory:.0f} MB | {size:.1f} MB |")


if __name__ == "__main__":
    main()
