import re

from tests.rigs.nvml import GIB, GPU_LOST


def rows(text):
    return [re.split(r" {2,}", line)[2:5] for line in text.splitlines() if line[0].isdigit()]


def test_a_host_with_no_nvml_has_no_gpus_and_says_why(anvil):
    status = anvil("gpu", "status", "--json").json
    assert status["gpus"] == []
    assert "libnvidia-ml.so.1" in status["problem"]


def test_each_gpu_shows_its_memory_and_who_is_on_it(anvil, nvml):
    nvml.set(count=5)
    nvml.set(0, processes=[(4242, 60 * GIB, "train\x1b[2J")])
    nvml.set(1, memory_used=40 * GIB)
    nvml.set(2, graphics=[(7, 2 * GIB, "Xorg")])
    nvml.set(3, memory_total=None, processes=None)
    nvml.set(4, handle=GPU_LOST)
    text = anvil("gpu", "status", env=nvml.env).out
    assert rows(text) == [
        ["60.0 GiB of 80.0 GiB", "not managed", r"train\x1b[2J (pid 4242, 60.0 GiB)"],
        ["40.0 GiB of 80.0 GiB", "not managed", "busy, owner unknown"],
        ["2.0 GiB of 80.0 GiB", "free", "none (desktop: Xorg)"],
        ["unknown", "unknown", "unknown"],
    ]
    assert "GPU 4 cannot be opened: GPU is lost." in text
    assert not anvil.home.exists()


def test_a_damaged_ledger_hides_the_owners_but_not_the_gpus(anvil, nvml):
    anvil.write("home/ledger.sqlite3", "not a database, and long enough to be read as one" * 9)
    result = anvil("gpu", "status", "--json", env=nvml.env)
    assert [(gpu["uuid"], gpu["owners"]) for gpu in result.json["gpus"]] == [(uuid, None) for uuid in nvml.uuids]
    assert "The owners are unknown" in result.err
