"""How long `doctor` takes, beside a Python that only imports its libraries. As root: python benchmarks/doctor.py

The host has a real Docker engine, the built-in router and two stand-in GPUs.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.rigs.command import Anvil
from tests.rigs.engine import Engine
from tests.rigs.network import isolate
from tests.rigs.nvml import HANG, Nvml, build_nvml
from tests.rigs.pacer import build_pacer

RUNS = 9
FLOOR = [sys.executable, "-c", "import docker, httpx, msgspec, psutil, pydantic.main, pynvml, typer"]


def seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def measure(folder):
    nvml = Nvml(build_nvml(folder), folder / "nvml-state")
    with closing(Engine(build_pacer(folder))) as engine, closing(Anvil(folder)) as anvil:
        engine.reset()
        anvil.env |= engine.env | nvml.env | {"PATH": f"{engine.folder / 'hooks'}:{anvil.env['PATH']}"}
        anvil("router", "up", "--port", 8080)

        def doctor(driver):
            nvml.set(init=driver)
            anvil("doctor", expect=6 if driver == HANG else None)

        cases = {
            "importing its libraries, and no more": lambda: subprocess.run(FLOOR, check=True),
            "`doctor`": lambda: doctor(0),
            "`doctor`, with a driver that hangs": lambda: doctor(HANG),
        }
        rounds = [[seconds(work) for work in cases.values()] for _ in range(RUNS)]
    return dict(zip(cases, map(statistics.median, zip(*rounds, strict=True)), strict=True))


if __name__ == "__main__":
    if not isolate():
        sys.exit("It starts a Docker engine in a network of its own, which needs root on Linux.")
    with tempfile.TemporaryDirectory() as scratch:
        medians = measure(Path(scratch))
    floor = next(iter(medians.values()))
    print(f"| median of {RUNS} | seconds | ratio |\n| --- | --- | --- |")
    for name, median in medians.items():
        print(f"| {name} | {median:.2f} | {median / floor:.1f} |")
