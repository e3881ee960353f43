"""A network of its own for each pytest process, where that is allowed.

The tests, the commands that they run, the Docker engine and the registry then share one loopback that nothing else
uses. Ports cannot collide with another run's, Docker's bridge stays off the machine's network, and no test can reach
the internet or a server that it did not start.
"""

import ctypes
import fcntl
import socket
import struct
import sys

import pytest

_CLONE_NEWNET = 0x40000000
_SIOCSIFFLAGS = 0x8914
_IFF_UP = 1

ISOLATED = pytest.StashKey[bool]()


def isolate():
    """Move this thread, and all that it starts from now on, into a new network. False without the privilege."""
    if sys.platform != "linux" or ctypes.CDLL(None).unshare(_CLONE_NEWNET) != 0:
        return False
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    return True


def pytest_configure(config):
    config.stash[ISOLATED] = isolate()
