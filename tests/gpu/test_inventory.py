import os
import subprocess

import pytest

from anvil_serving.gpu.inventory import GpuProcess, inventory
from tests.rigs.nvml import DRIVER_NOT_LOADED, GIB, GPU_LOST, HANG, MISSING_CALL, VERSION_MISMATCH

MIB = 1 << 20


def test_gpus_are_listed_with_their_driver_memory_and_processes(nvml):
    nvml.set(cuda=12080)
    nvml.set(0, processes=[(4242, 60 * GIB, "/usr/bin/python3")])
    host = inventory()
    assert (host.driver, host.cuda, host.problem) == ("580.00", "12.8", None)
    assert [(gpu.index, gpu.uuid, gpu.memory_total, gpu.memory_used) for gpu in host.gpus] == [
        (0, nvml.uuids[0], 80 * GIB, 60 * GIB),
        (1, nvml.uuids[1], 80 * GIB, 0),
    ]
    assert host.gpus[0].processes == (GpuProcess(pid=4242, name="python3", memory=60 * GIB),)


def test_a_gpu_is_found_by_index_or_by_uuid_in_any_case(nvml):
    host = inventory()
    assert {host.find(key) for key in (1, "1", nvml.uuids[1], nvml.uuids[1].upper())} == {host.gpus[1]}
    assert [host.find(key) for key in (2, -1, "GPU-bbbb", "")] == [None] * 4


@pytest.mark.parametrize(
    ("state", "users"),
    [
        pytest.param({}, [], id="idle"),
        pytest.param({"memory_used": 600 * MIB, "memory_reserved": None}, [], id="an old driver's own reserve"),
        pytest.param({"memory_reserved": 2 * GIB}, [], id="a new driver's large reserve"),
        pytest.param({"graphics": [(7, 3 * GIB, "Xorg")]}, [], id="a desktop"),
        pytest.param({"graphics": [(7, 90 * MIB)], "processes": [(7, 90 * MIB)]}, [], id="a browser that computes"),
        pytest.param(
            {"graphics": [(7, 9 * GIB)], "processes": [(7, 9 * GIB, "sim")], "memory_used": 9 * GIB},
            ["sim (pid 7, 9.0 GiB)"],
            id="a job that renders",
        ),
        pytest.param({"memory_used": 60 * GIB}, ["busy, owner unknown"], id="pids hidden by a container"),
        pytest.param({"memory_used": 60 * GIB, "processes": None}, ["busy, owner unknown"], id="no process list"),
        pytest.param(
            {"memory_used": 60 * GIB, "graphics": [(7, None, "Xwayland")]}, ["busy, owner unknown"], id="WSL2's desktop"
        ),
        pytest.param(
            {"memory_used": 60 * GIB, "processes": [(9, None)]}, ["unknown process (pid 9)"], id="WSL2 has no sizes"
        ),
        pytest.param(
            {"memory_used": 60 * GIB, "processes": [(9, GIB, "small")]},
            ["small (pid 9, 1.0 GiB)", "busy, owner unknown"],
            id="one owner explains too little",
        ),
        pytest.param(
            {"processes": MISSING_CALL, "processes_v2": [(9, GIB, "old")]}, ["old (pid 9, 1.0 GiB)"], id="an old driver"
        ),
        pytest.param(
            {"processes": [(9, GIB, "/opt/serve --api-key s3/cret")]}, ["serve (pid 9, 1.0 GiB)"], id="a key in a title"
        ),
    ],
)
def test_a_gpu_is_busy_with_compute_processes_or_unexplained_memory(nvml, state, users):
    nvml.set(0, **state)
    gpu = inventory().gpus[0]
    assert (gpu.busy, gpu.users) == (bool(users), users)


def test_what_is_unsupported_is_unknown_and_never_zero(nvml):
    nvml.set(driver=None, cuda=None)
    nvml.set(0, memory_total=None, processes=None, graphics=None)
    host = inventory()
    gpu = host.gpus[0]
    assert (host.driver, host.cuda, gpu.memory_total, gpu.memory_used) == (None, None, None, None)
    assert (gpu.processes_known, host.gpus[1].processes_known) == (False, True)


def test_a_name_that_is_not_text_does_not_hide_the_gpu(nvml):
    nvml.set(0, name=os.fsdecode(b"\xf8\x95\xa0"))
    assert [gpu.name for gpu in inventory().gpus] == ["unknown model", "Stand-in GPU"]


def test_a_worker_holds_its_memory_until_it_ends(nvml):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as worker:
        nvml.hold(1, worker.pid, 40 * GIB)
        assert [gpu.memory_used for gpu in inventory().gpus] == [0, 40 * GIB]
    assert [gpu.memory_used for gpu in inventory().gpus] == [0, 0]


def test_a_gpu_that_fell_off_the_bus_is_named_and_the_others_keep_their_indexes(nvml):
    nvml.set(0, handle=GPU_LOST)
    host = inventory()
    assert (host.lost, host.find(0), host.find(1).uuid) == ({0: "GPU is lost"}, None, nvml.uuids[1])


@pytest.mark.parametrize(
    ("state", "problem"),
    [
        ({"init": VERSION_MISMATCH}, "version mismatch"),
        ({"init": DRIVER_NOT_LOADED}, "Driver Not Loaded"),
        ({"count": GPU_LOST}, "cannot count the GPUs"),
    ],
)
def test_a_broken_driver_is_a_problem_and_not_an_exception(nvml, state, problem):
    nvml.set(**state)
    host = inventory()
    assert host.gpus == ()
    assert problem in host.problem


def test_a_driver_that_never_answers_is_given_up_on(nvml):
    nvml.set(1, memory_total=HANG)
    assert inventory(timeout=0.1).problem == "NVML did not answer within 0.1s"
