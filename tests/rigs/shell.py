"""The rigs by hand, as root: `python -m tests.rigs.shell [--llama] [COMMAND...]`.

Runs the command, or a shell, in a network of its own with a Docker engine, a registry, two stand-in GPUs and a
scratch home. All of it is removed afterwards.
"""

import os
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from tests.rigs.command import Anvil
from tests.rigs.engine import Engine
from tests.rigs.llama import Llama
from tests.rigs.network import isolate
from tests.rigs.nvml import Nvml, build_nvml
from tests.rigs.pacer import build_pacer


def run(folder, command):
    pacer = build_pacer(folder)
    with closing(Engine(pacer)) as engine, closing(Anvil(folder)) as anvil:
        engine.reset()
        env = anvil.env | engine.env | Nvml(build_nvml(folder), folder / "nvml-state").env
        env |= {"PACER": str(pacer), "PACER_IMAGE": engine.pacer_image, "REGISTRY": engine.registry}
        if command[:1] == ["--llama"]:
            llama, command = Llama(folder, lambda: engine), command[1:]
            env |= {"LLAMA_IMAGE": llama.image, "BROKEN_LLAMA_IMAGE": llama.broken_image, "GGUF": str(llama.gguf)}
        return subprocess.call(command or [os.environ.get("SHELL", "sh")], env=env)


if __name__ == "__main__":
    if not isolate():
        sys.exit("A network of its own needs root on Linux.")
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(run(Path(scratch), sys.argv[1:]))
