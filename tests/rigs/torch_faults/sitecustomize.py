"""Faults for `gpu probe`, injected from outside it. Put this folder on PYTHONPATH, and name some in TORCH_FAULTS."""

import os
import signal
import sys
import threading
import types
from pathlib import Path


def one_rank_hangs(torch):
    real = torch.distributed.all_reduce
    torch.distributed.all_reduce = lambda values: (
        threading.Event().wait() if torch.distributed.get_rank() else real(values)
    )


def wrong_sum(torch):
    real = torch.distributed.all_reduce
    torch.distributed.all_reduce = lambda values: (real(values), values[-1].add_(len(values) > 1000))


def one_rank_dies(torch):
    real = torch.distributed.init_process_group

    def join(*arguments, rank, **options):
        if rank == 1:
            os.write(2, b"NCCL WARN Error: failed to extend /dev/shm/nccl-x to 9637892 bytes\n")
            os.kill(os.getpid(), signal.SIGKILL)
        real(*arguments, rank=rank, **options)

    torch.distributed.init_process_group = join


def one_wrong_entry(torch):
    def multiply(left, right):
        product = torch.matmul(left, right)
        product[7, 7] += product.dtype == torch.float32
        return product

    torch.Tensor.__matmul__ = multiply


def copies_nothing(torch):
    torch.Tensor.copy_ = lambda target, source: target


def report_surroundings(torch):
    shm = os.statvfs("/dev/shm")
    in_image = Path("/app/settings.py").exists()
    print(f"shm={shm.f_blocks * shm.f_frsize} in_image={in_image}")
    print(*(f"{name}={value}" for name, value in os.environ.items()), sep="\n", flush=True)


def stand_in_cuda(torch):
    """The CPU passes for GPUs with no peer access, so that the CUDA branches run. It proves nothing of CUDA."""
    count = len((os.environ.get("CUDA_VISIBLE_DEVICES") or os.environ["NVIDIA_VISIBLE_DEVICES"]).split(","))
    join, arange = torch.distributed.init_process_group, torch.arange
    torch.distributed.init_process_group = lambda backend, **options: join({"nccl": "gloo"}[backend], **options)
    torch.arange = lambda size, **options: arange(min(size, 4096), **options)
    torch.Tensor.__matmul__ = lambda left, right: torch.matmul(left.float(), right.float()).to(left.dtype)
    answers = {"device_count": count, "get_device_capability": (9, 0), "can_device_access_peer": False}

    class Cuda:
        def __getattr__(self, name):
            getattr(torch.cuda, name)
            return lambda *arguments: answers.get(name)

    proxy = types.ModuleType("torch")
    vars(proxy).update(vars(torch), cuda=Cuda(), version=types.SimpleNamespace(cuda="13.0"))
    proxy.device = lambda *arguments: torch.device("cpu")
    sys.modules["torch"] = proxy


if "import torch" in "".join(sys.orig_argv):
    import torch.distributed

    for fault in os.environ["TORCH_FAULTS"].split(","):
        globals()[fault](torch)
