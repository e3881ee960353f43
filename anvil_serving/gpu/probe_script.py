"""Tests GPUs with torch. This text is run with `python -c`, on the host or in a serve's image, and is never imported:
it may use only torch and the standard library of Python 3.9.

Its argument is a JSON object: `kind` (`cuda` or `cpu`), `labels` (one for each device), `timeout` and `mark`. It prints
`mark` and a JSON object for each phase that begins, for each finding, and at its end.

A faulty GPU hangs or kills the process that uses it. So each phase runs in processes of its own, under a deadline, and
the first process never touches a device.
"""

from __future__ import annotations

import itertools
import json
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from typing import Any

os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # The labels are in NVML's order.
os.environ.setdefault("NCCL_DEBUG", "WARN")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")

import torch
import torch.distributed as dist

SETTINGS = json.loads(sys.argv[1])
LABELS: list[str] = SETTINGS["labels"]
TIMEOUT: float = SETTINGS["timeout"]
CUDA = SETTINGS["kind"] == "cuda"
MIB = 1 << 20

Tell = Callable[[str], None]
Finding = dict[str, Any]


def finding(ok: bool, detail: str, **more: Any) -> Finding:
    return {"ok": ok, "detail": detail, **more}


def emit(**event: Any) -> None:
    os.write(1, f"\n{SETTINGS['mark']}{json.dumps(event)}\n".encode())


def device(rank: int) -> Any:
    if not CUDA:
        return torch.device("cpu")
    torch.cuda.set_device(rank)
    return torch.device("cuda", rank)


def pattern(size: int, where: Any) -> Any:
    """Whole numbers, so that every sum of them is exact."""
    return (torch.arange(size // 4, dtype=torch.int32, device=where) % 251).float()


def seconds_each(work: Callable[[], Any], where: Any, times: int = 10) -> float:
    def clock() -> float:
        if CUDA:
            torch.cuda.synchronize(where)
        return time.perf_counter()

    work()
    began = clock()
    for _ in range(times):
        work()
    return (clock() - began) / times


def stack(rank: int, tell: Tell) -> Finding:
    name = f"torch {torch.__version__}"
    if not CUDA:
        return finding(True, f"{name} on the CPU, with gloo")
    if not torch.version.cuda:
        return finding(False, f"{name} is a build without CUDA")
    tell("starting CUDA")
    torch.cuda.init()
    seen = torch.cuda.device_count()
    return finding(seen == len(LABELS), f"{name} with CUDA {torch.version.cuda} sees {seen} of {len(LABELS)} GPUs")


def matmul(rank: int, tell: Tell) -> Finding:
    """Entries of -1, 0 and 1 keep the product exact in every precision, so one wrong entry is a fault."""
    where = device(rank)
    left, right = torch.randint(-1, 2, (2, 1024, 1024), generator=torch.Generator().manual_seed(0))
    truth = left.double() @ right.double()
    kinds = ["float32"]
    if CUDA:
        kinds += ["float16", "bfloat16"] if torch.cuda.get_device_capability(where) >= (8, 0) else ["float16"]
    for kind in kinds:
        tell(f"multiplying in {kind}")
        product = left.to(where, getattr(torch, kind)) @ right.to(where, getattr(torch, kind))
        if wrong := int((product.cpu().double() != truth).sum()):
            return finding(False, f"{wrong} of {truth.numel()} entries differ from the CPU's in {kind}")
    return finding(True, f"equal to the CPU's in {', '.join(kinds)}")


def bandwidth(rank: int, tell: Tell) -> Finding:
    where = device(rank)
    size = (512 if CUDA else 32) * MIB  # Several times the largest L2 cache.
    tell("copying")
    source = pattern(size, where)
    copy = torch.zeros_like(source)
    rate = 2 * size / seconds_each(lambda: copy.copy_(source), where) / 1e9
    if not torch.equal(copy, source):
        return finding(False, "a copy within its memory came back changed")
    return finding(True, f"{rate:.1f} GB/s, read plus written", gb_per_s=rate)


def peer_access(rank: int, tell: Tell) -> Finding:
    """A driver may offer peer access that an IOMMU or a PCIe switch then corrupts, so each copy is read back."""
    truth = pattern((64 if CUDA else 1) * MIB, "cpu")
    pairs = list(itertools.permutations(range(len(LABELS)), 2))
    indirect, corrupt = [], []
    for source, target in pairs:
        name = f"{LABELS[source]} to {LABELS[target]}"
        tell(f"copying from {name}")
        if CUDA and not torch.cuda.can_device_access_peer(source, target):
            indirect.append(name)
        copy = torch.zeros_like(truth, device=device(target))
        copy.copy_(truth.to(device(source)))
        if not torch.equal(copy.cpu(), truth):
            corrupt.append(name)
    if corrupt:
        return finding(False, f"copies came back changed: {', '.join(corrupt)}")
    if indirect:
        which = "all" if len(indirect) == len(pairs) else ", ".join(indirect)
        return finding(True, f"copies are correct, but go through host memory: {which}", warning=True)
    return finding(True, f"copies are correct{' and direct' if CUDA else ''} in all {len(pairs)} directions")


def all_reduce(rank: int, tell: Tell, meeting: str) -> Finding:
    where, ranks, backend = device(rank), len(LABELS), "nccl" if CUDA else "gloo"
    tell("joining the group")
    # Longer than our own deadline, which can say where each rank stood.
    patience = timedelta(seconds=2 * TIMEOUT + 10)
    dist.init_process_group(
        backend, store=dist.FileStore(meeting, ranks), rank=rank, world_size=ranks, timeout=patience
    )
    for size in (64, MIB, (128 if CUDA else 4) * MIB):  # NCCL picks its protocol by the size.
        tell(f"reducing {size} bytes")
        values = pattern(size, where) * (rank + 1)
        dist.all_reduce(values)
        if not torch.equal(values, pattern(size, where) * (ranks * (ranks + 1) // 2)):
            return finding(False, f"the sum of {size} bytes is wrong")
    rate = 2 * (ranks - 1) / ranks * size / seconds_each(lambda: dist.all_reduce(values), where) / 1e9
    tell("leaving the group")
    dist.barrier()
    return finding(True, f"correct over {ranks} ranks with {backend}; bus bandwidth {rate:.1f} GB/s", gb_per_s=rate)


def work(test: Callable[[int, Tell], Finding], rank: int, pipe: Connection) -> None:
    try:
        pipe.send(test(rank, pipe.send))
    except Exception as error:  # noqa: BLE001 - whatever torch raises is the finding
        pipe.send(finding(False, f"{type(error).__name__}: {' '.join(str(error).split())[:600]}"))


class Worker:
    def __init__(self, test: Callable[[int, Tell], Finding], rank: int) -> None:
        context = multiprocessing.get_context("fork")
        self.pipe, theirs = context.Pipe(duplex=False)
        self.process = context.Process(target=work, args=(test, rank, theirs))
        self.process.start()
        theirs.close()
        self.label, self.doing = LABELS[rank], "starting"
        self.found: Finding | None = None

    def listen(self) -> None:
        try:
            message = self.pipe.recv()
        except EOFError:
            self.process.join(1)
            message = finding(False, f"its process died with code {self.process.exitcode} while {self.doing}")
        if isinstance(message, str):
            self.doing = message
        else:
            self.found = message

    def outcome(self) -> Finding:
        return self.found or finding(False, f"no result within {TIMEOUT:g}s: still {self.doing}")


def phase(name: str, test: Callable[[int, Tell], Finding], ranks: int, *, together: bool = False) -> list[Worker]:
    """Run `test` on each rank at once. Ranks that work `together` would wait in vain once one has failed."""
    emit(phase=name)
    deadline = time.monotonic() + TIMEOUT
    workers = [Worker(test, rank) for rank in range(ranks)]
    while (waiting := {each.pipe: each for each in workers if not each.found}) and time.monotonic() < deadline:
        ready = wait(list(waiting), deadline - time.monotonic())
        for pipe in filter(ready.__contains__, waiting):
            waiting[pipe].listen()
        if together and any(each.found and not each.found["ok"] for each in workers):
            deadline = min(deadline, time.monotonic() + 1)
    for each in workers:
        each.process.kill()
    for each in workers:
        each.process.join(2)
    return workers


def joint(workers: list[Worker]) -> Finding:
    if failed := [f"{each.label}: {each.found['detail']}" for each in workers if each.found and not each.found["ok"]]:
        return finding(False, "; ".join(failed))
    if late := [f"{each.label} was {each.doing}" for each in workers if not each.found]:
        return finding(False, f"no result within {TIMEOUT:g}s: {'; '.join(late)}")
    return workers[0].outcome()


def main() -> None:
    usable = phase("torch", stack, 1)[0].outcome()
    emit(name="torch", **usable)
    if not usable["ok"]:
        return
    for test in (matmul, bandwidth):
        for worker in phase(test.__name__, test, len(LABELS)):
            emit(name=test.__name__, device=worker.label, **worker.outcome())
    if len(LABELS) > 1:
        emit(name="peer-access", **phase("peer-access", peer_access, 1)[0].outcome())
        with tempfile.TemporaryDirectory() as folder:
            workers = phase(
                "all-reduce", lambda rank, tell: all_reduce(rank, tell, f"{folder}/ranks"), len(LABELS), together=True
            )
        emit(name="all-reduce", **joint(workers))


if __name__ == "__main__":
    main()
    emit(done=True)
    os._exit(0)  # An ordinary exit would wait for a worker that is stuck in the driver.
