"""`install` and the program that calls it, as far as a PyTorch with no GPU can show."""

import ctypes
import os
import re
import subprocess
import sys

import numpy as np
import pytest
from support import MIB, ON_GPU, isolated, run_python
from torch_support import counting, installed, torch

import peer_dlpack as pd

NOT_INITIALIZED = 3


def test_stats_count_tensors_and_bytes_by_route():
    before = pd.stats()
    assert list(before) == ["host", "upload", "download", "local", "direct", "staged"]
    there = pd.to_many([np.ones(10, np.uint8), np.ones((5, 4), np.int16)[:, ::2]], 0)
    pd.to(pd.to(there[0], 0, route="staged"), "cpu")
    pd.to(there[1], 0, copy=True)
    pd.to(there[1], 0)
    change = {kind: [it[key] - before[kind][key] for key in it] for kind, it in pd.stats().items()}
    moved = {"upload": [2, 30], "download": [1, 10], "local": [1, 20], "staged": [1, 10]}
    assert change == {"host": [0, 0], "direct": [0, 0]} | moved


def install_twice():
    for call in (pd.torch.uninstall, pd.torch.install, pd.torch.install, pd.torch.uninstall) * 2:
        assert call() is None
    pd.torch.install()
    assert torch.ones(MIB).to(torch.half).sum(dtype=torch.float) == MIB
    assert not torch.cuda.is_initialized() and not any(it["moves"] for it in pd.stats().values())
    library = ctypes.CDLL("libcuda.so.1" if ON_GPU else os.environ["CUDA_SYS_LAZY_LIB"])
    assert library.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == NOT_INITIALIZED


def test_installing_starts_no_driver_and_twice_is_harmless():
    isolated(install_twice)


def test_an_old_pytorch_is_told_the_version_needed():
    run_python(
        "import pytest, torch, peer_dlpack.torch as pdt\n"
        "del torch.library.get_kernel\n"
        "with pytest.raises(RuntimeError, match=r'PyTorch 2\\.9 or newer'): pdt.install()\n"
        "pdt.uninstall()\n"
        "assert pdt.to(torch.ones(2), 'cpu', torch.half).dtype == torch.half"
    )


def test_a_bad_route_is_refused_at_once(monkeypatch):
    monkeypatch.setenv("PEER_DLPACK_ROUTE", "fast")
    with pytest.raises(ValueError, match="PEER_DLPACK_ROUTE"):
        pd.torch.install()


@pytest.mark.simulator
def test_host_tensors_sent_through_the_hook(monkeypatch):
    def copy_(dst, src):
        keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
        return torch.ops.aten.copy_.default.redispatch(keys, dst, src)

    monkeypatch.setattr(torch._C, "_cuda_get_sync_debug_mode", lambda: 0, raising=False)
    src, dst = torch.randn(2, MIB), torch.zeros(2, MIB)
    with installed(), counting() as moved:
        assert copy_(dst, src) is dst and torch.equal(dst, src)
        assert torch.equal(copy_(torch.zeros(9), src[0, :9]), src[0, :9])
        subclass = torch.zeros(2, MIB).as_subclass(type("Subclass", (torch.Tensor,), {}))
        assert torch.equal(copy_(subclass, src), src)
        # The first is thrown through the filter alone, and the second after our kernel has run.
        for size in (4, MIB - 1):
            with pytest.raises(RuntimeError, match="must match the size"):
                copy_(dst[:, :size], src[:, : size - 1])
    assert moved == {"host": 2 * src.nbytes}
    with counting() as moved:
        assert torch.equal(copy_(dst.zero_(), src), src)
    assert not moved and (dst._use_count(), src._use_count()) == (1, 1)


@pytest.mark.simulator
def test_at_exit_only_the_exiting_thread_enters_python():
    output = run_python(
        "import atexit, threading\n"
        "def copy():\n"
        "    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)\n"
        "    torch.ops.aten.copy_.default.redispatch(keys, x.clone(), x)\n"
        "    print(pd.stats()['host']['moves'])\n"
        "atexit.register(lambda: (copy(), go.set(), thread.join()))\n"
        "import torch, peer_dlpack as pd\n"
        "torch._C._cuda_get_sync_debug_mode = int\n"
        "x, go = torch.ones(1 << 20), threading.Event()\n"
        "thread = threading.Thread(target=lambda: go.wait() and copy(), daemon=True)\n"
        "pd.torch.install(), thread.start(), copy()"
    )
    assert output.split() == ["1", "2", "2"]


PROGRAM = """
import atexit, importlib.util, multiprocessing, pickle, sys
assert importlib.util.find_spec("torch") and "torch" not in sys.modules
import neighbour
{imports}
def double(x):
    return 2 * x
if __name__ == "__main__":
    import numpy, peer_dlpack
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.map(double, [4]) == [8]
    peer_dlpack.to(numpy.ones(3_000_000, "u1"), "cpu", copy=True)
    print(torch._C._dispatch_has_kernel_for_dispatch_key("aten::copy_", "CUDA"), sys.argv[1:])
    assert peer_dlpack.torch.to(torch.ones(1), "cpu") == 1
    atexit.register(pickle.dumps, double)
    sys.exit(7)
"""


def launch(folder, *arguments):
    command = [sys.executable, "-m", "peer_dlpack.torch", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=100)


@pytest.mark.parametrize(
    ("folder", "start", "imports"),
    [
        (".", ["work/program.py"], "import torch"),
        ("work", ["-m", "program"], "import peer_dlpack.torch, torch"),
    ],
)
def test_a_program_runs_installed(tmp_path, folder, start, imports):
    (tmp_path / "work").mkdir()
    (tmp_path / "work/neighbour.py").touch()
    (tmp_path / "work/program.py").write_text(PROGRAM.format(imports=imports))
    done = launch(tmp_path / folder, *start, "-m", "--help", "--", "x")
    assert (done.returncode, done.stdout) == (7, "True ['-m', '--help', '--', 'x']\n"), done.stderr
    assert done.stderr == "peer_dlpack moves: host 1 (3 MB)\n"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [([], "usage"), (["-m"], "usage"), (["absent.py"], "no file"), (["-m", "absent"], "No module")],
)
def test_a_program_that_is_missing(tmp_path, arguments, words):
    done = launch(tmp_path, *arguments)
    assert done.returncode != 0 and re.search(words, done.stderr)
