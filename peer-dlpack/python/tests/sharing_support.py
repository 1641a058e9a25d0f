"""Other processes to share with, and what is left open afterwards."""

import contextlib
import gc
import os
import resource
import socket
import subprocess
import sys
from ctypes import byref, c_size_t
from pathlib import Path

from support import ON_GPU, driver

import peer_dlpack as pd

DEVICES = ["cpu", "cuda:0"]


@contextlib.contextmanager
def peer(function, *arguments, is_killed=False, **environment):
    """Runs `function(sock, *arguments)` in a new process. Gives the other end, and the process."""
    module, (ours, theirs) = function.__module__, socket.socketpair()
    call = f"{module}.{function.__name__}(socket.socket(fileno=0), *{arguments})"
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-X", "faulthandler", "-c", f"import socket, {module}; {call}"],
            env={**os.environ, "PYTHONPATH": path, **environment},
            stdin=theirs,
            stderr=subprocess.PIPE,
            text=True,
        )
    with process:
        try:
            with ours:
                ours.settimeout(60)
                yield ours, process
            if is_killed:
                process.kill()
            process.wait(60)
        finally:
            process.kill()
            errors = "" if is_killed else process.stderr.read()
            sys.stderr.write(errors)
        assert is_killed or (process.returncode, errors) == (0, "")


def descriptor_targets():
    targets = []
    for entry in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            targets.append(os.readlink(entry))
    return targets


def descriptors():
    """How many are open, other than the one of the thread that watches peers, which lingers."""
    return sum("eventpoll" not in it for it in descriptor_targets())


def limit_descriptors(count):
    resource.setrlimit(resource.RLIMIT_NOFILE, (count, count))


def shared_mappings():
    return Path("/proc/self/maps").read_text().count("memfd:shared")


def gpu_memory():
    """A figure that grows with any leak on GPU 0. The simulator counts only this process's."""
    gc.collect()
    pd.trim()
    if not ON_GPU:
        return driver().live("device_bytes") + driver().live("allocations")
    free, total = c_size_t(), c_size_t()
    with driver().on(0):
        driver().call("cuMemGetInfo_v2", byref(free), byref(total))
    return total.value - free.value
