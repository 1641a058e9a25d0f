"""Machines whose peer access is absent, partial or a lie, and machines that lack other things."""

import logging.handlers

import numpy as np
import pytest
from producers import Producer, values
from support import MIB, Stream, driver, isolated, noise, run_python

import peer_dlpack as pd

pytestmark = pytest.mark.simulator


def move_both_ways(kinds, is_broken):
    log = logging.handlers.BufferingHandler(1000)
    log.setLevel(logging.WARNING)
    logging.getLogger("peer_dlpack").addHandler(log)
    data = noise(5 * MIB + 1)

    def move():
        for src, dst in ((0, 1), (1, 0)):
            into = Producer.on_gpu(dst, np.zeros_like(data))
            pd.copyto(into, Producer.on_gpu(src, data))
            assert np.array_equal(into.read(), data)
            assert np.array_equal(values(pd.to(pd.to(data, src), dst)), data)

    move()
    warnings = len(log.buffer)
    move()
    assert len(log.buffer) == warnings, "a reason is logged once"
    assert warnings > 0 or not is_broken
    for (src, dst), kind in zip(((0, 1), (1, 0)), kinds, strict=True):
        route = pd.route(src, dst)
        assert route.reason and route.kind == kind
        assert pd.route(src, dst, route="staged").kind == "staged"
    assert {(it.src, it.dst) for it in pd.verdicts()} == {
        ("cuda:0", "cuda:1"),
        ("cuda:1", "cuda:0"),
    }
    pd.clear_verdicts()
    assert pd.verdicts() == []
    if kinds[0] == "staged":
        with pytest.raises(RuntimeError, match="direct"):
            pd.to(pd.to(data, 0), 1, route="direct")


@pytest.mark.parametrize(
    ("peer", "kinds"),
    [
        ("full", ("direct", "direct")),
        ("none", ("staged", "staged")),
        ("one-way", ("staged", "direct")),
        ("corrupt", ("staged", "staged")),
        ("drop", ("staged", "staged")),
    ],
)
def test_the_first_move_is_exact(peer, kinds):
    isolated(move_both_ways, kinds, peer in ("corrupt", "drop"), CUDA_SIM=f"peer={peer}")


def use_only_gpu_1():
    assert pd.is_available()
    stream = Stream(1)
    assert np.array_equal(values(pd.to(noise(64), 1, stream=stream)), noise(64))
    pd.to(noise(64), "cpu", copy=True, stream=stream)
    pd.synchronize()
    pd.trim()
    assert [driver().live("active", gpu) for gpu in range(3)] == [0, 1, 0]
    assert driver().current_gpu() is None


def test_no_context_on_a_gpu_that_was_not_used():
    isolated(use_only_gpu_1, CUDA_SIM="devices=3")


def run_out_of_memory():
    source = Producer.on_host(np.zeros(100 * MIB, np.uint8))
    with pytest.raises(MemoryError, match="memory"):
        pd.to(source, 0)
    assert source.deleted == 1
    assert np.array_equal(values(pd.to(noise(64), 0)), noise(64))


def test_no_memory():
    isolated(run_out_of_memory, CUDA_SIM="memory=64M")


def fault():
    there = pd.to(noise(64), 0)
    driver().library.cudaSimFault(0, 700)
    logging.disable()
    with pytest.raises(RuntimeError, match=r"700|ILLEGAL"):
        values(there)


def test_a_sticky_fault():
    isolated(fault)


def do_without_a_gpu():
    assert not pd.is_available()
    assert np.array_equal(np.from_dlpack(pd.to(noise(64)[::2], "cpu", copy=True)), noise(64)[::2])
    pd.synchronize()
    with pytest.raises(RuntimeError, match=r"driver|GPU|DEVICE"):
        pd.to(noise(64), "cuda")


def test_no_driver_or_no_gpu(tmp_path):
    isolated(do_without_a_gpu, CUDA_SYS_LAZY_LIB=str(tmp_path / "missing.so"))
    isolated(do_without_a_gpu, CUDA_SIM="devices=0")


def test_a_bad_route_does_not_break_the_import():
    run_python("import peer_dlpack; assert peer_dlpack.is_available()", PEER_DLPACK_ROUTE="fast")


def test_a_link_that_lies_is_reported_by_a_move_at_exit():
    code = (
        "import logging, sys, numpy as np, peer_dlpack as pd\n"
        "logging.basicConfig(stream=sys.stdout)\n"
        "class Cache:\n"
        "    tensor, to = pd.to(np.ones(8), 0), staticmethod(pd.to)\n"
        "    def __del__(self): self.to(self.tensor, 1)\n"
        "cache = Cache()"
    )
    assert "WARNING:peer_dlpack:" in run_python(code, CUDA_SIM="peer=corrupt")
