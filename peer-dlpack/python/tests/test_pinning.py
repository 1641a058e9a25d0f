"""`empty`, `pin` and the number of threads."""

import ctypes
import gc
import mmap
import os
import types
import weakref

import numpy as np
import pytest
from support import MIB, Stream, driver, need, noise, run_python

import peer_dlpack as pd


def is_pinned(array, offset=0):
    kind, address = ctypes.c_uint(), ctypes.c_uint64(array.ctypes.data + offset)
    return driver().library.cuPointerGetAttribute(ctypes.byref(kind), 2, address) == 0


def assert_moves_both_ways(array):
    data = noise(array.nbytes, 7)
    assert np.array_equal(np.asarray(pd.to(pd.to(array, 0), "cpu")), array)
    pd.copyto(array, pd.to(data, 0))
    assert np.array_equal(array, data)


@pytest.mark.parametrize("where", [("cpu", False), ("cpu", True), ("cuda:0", False)])
@pytest.mark.parametrize("shape", [(), (0, 3), (5, 7), (17 * MIB + 1,)])
def test_empty_gives_memory_to_move_into(where, shape):
    tensor = pd.empty(shape, "uint8", where[0], pinned=where[1])
    assert (tensor.shape, tensor.dtype, tensor.device) == (shape, "uint8", where[0])
    data = noise(tensor.nbytes).reshape(shape)
    pd.copyto(tensor, pd.to(data, 0))
    on_host = np.asarray(pd.to(tensor, "cpu"))
    assert np.array_equal(on_host, data)
    assert not data.size or (is_pinned(on_host) == where[1] and tensor.data_ptr() % 256 == 0)


def test_empty_reads_each_librarys_spelling():
    for dtype in ("float16", np.float16, np.dtype("f2"), need("torch").half):
        assert pd.empty(np.int64(3), dtype, "cpu").dtype == "float16"
    for name in ("bool", "bfloat16", "complex64", "float8_e4m3fn", "float4_e2m1fn_x2"):
        assert pd.empty([2, 2], name, "cpu").dtype == name
    assert pd.empty(np.array([2, 3]), np.bool_, "cpu").strides == (3, 1)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ((-1, "uint8", "cpu"), ValueError, "out of range"),
        (([1.5], "uint8", "cpu"), TypeError, "integers"),
        ((1, "float", "cpu"), ValueError, "no dtype"),
        (([1 << 40] * 2, "uint8", "cpu"), ValueError, "overflows"),
        ((1 << 60, "uint8", "cpu"), MemoryError, "host memory"),
        ((1 << 42, "uint8", 0), MemoryError, "OUT_OF_MEMORY"),
    ],
)
def test_empty_refuses(arguments, error, words):
    with pytest.raises(error, match=words):
        pd.empty(*arguments)


def test_only_host_memory_is_pinned():
    with pytest.raises(ValueError, match="only host memory"):
        pd.empty(1, "uint8", 0, pinned=True)
    with pytest.raises(ValueError, match="only host memory"):
        pd.pin(pd.empty(1, "uint8", 0))


def test_memory_is_pinned_and_kept_while_the_result_or_an_export_lives():
    array = noise(MIB + 5)
    alive, pinned = weakref.ref(array), pd.pin(array)
    export = np.from_dlpack(pinned)
    assert export.ctypes.data == array.ctypes.data
    del pinned
    pd.synchronize()
    assert is_pinned(array) and is_pinned(array, MIB + 4)
    del export
    pd.synchronize()
    assert not is_pinned(array)
    pinned = pd.pin(array)
    del array, pinned
    gc.collect()
    pd.synchronize()
    assert alive() is None


def test_a_move_of_the_original_keeps_it_pinned_and_does_not_block():
    array, gpu, stream = noise(4 * MIB), pd.empty(4 * MIB, "uint8", 0), Stream()
    pinned, release = pd.pin(array), stream.stall()
    pd.copyto(gpu, array, stream=stream)
    del pinned
    release()
    pd.pin(noise(8))
    pd.trim()
    assert np.array_equal(np.asarray(pd.to(gpu, "cpu")), array) and not is_pinned(array)


@pytest.mark.parametrize(
    "parts",
    [
        [(10, 100), (100, 5000), (5001, 5002)],
        [(0, 3 * MIB), (MIB, 2 * MIB), (0, 3 * MIB)],
        [(MIB, 2 * MIB), (7, 3 * MIB), (0, MIB + 1)],
    ],
)
def test_neighbours_and_overlaps_come_and_go_in_any_order(parts):
    array = noise(3 * MIB)
    for step in (1, -1):
        pins = [(pd.pin(array[start:end]), start, end) for start, end in parts][::step]
        while pins:
            pd.synchronize()
            for _, start, end in pins:
                assert all(is_pinned(array, it) for it in (start, (start + end) // 2, end - 1))
                assert_moves_both_ways(array[start:end])
            assert_moves_both_ways(array)
            pins.pop()
        _ = None
        pd.synchronize()
        assert not any(is_pinned(array, start) for start, _ in parts)


def test_another_librarys_pinned_memory_stays_its_own():
    array, theirs = noise(3 * MIB), driver().pinned(MIB)
    middle = ctypes.c_void_p(array.ctypes.data + MIB + 3)
    with driver().on(0):
        driver().call("cuMemHostRegister_v2", middle, ctypes.c_size_t(MIB), 3)
        pins = [pd.pin(array), pd.pin(theirs)]
        assert all(is_pinned(array, it) for it in (0, MIB + 2, 2 * MIB + 3, 3 * MIB - 1))
        assert_moves_both_ways(array)
        del pins
        pd.synchronize()
        assert is_pinned(theirs) and is_pinned(array, MIB + 3) and not is_pinned(array)
        driver().call("cuMemHostUnregister", middle)


@pytest.mark.parametrize("flags", [mmap.MAP_SHARED, mmap.MAP_PRIVATE])
@pytest.mark.parametrize("prot", [mmap.PROT_READ, mmap.PROT_READ | mmap.PROT_WRITE])
def test_file_mappings(flags, prot, tmp_path):
    data = noise(5 * MIB)
    data.tofile(tmp_path / "data")
    with (tmp_path / "data").open("r+b") as file:
        array = np.frombuffer(mmap.mmap(file.fileno(), 0, flags, prot), np.uint8)[3:]
    if (flags, prot) == (mmap.MAP_PRIVATE, mmap.PROT_READ):
        with pytest.raises(BufferError, match="private, read-only"):
            pd.pin(array)
        return
    pinned = pd.pin(array)
    assert is_pinned(array) and np.array_equal(np.asarray(pd.to(pd.to(pinned, 0), "cpu")), data[3:])
    if prot & mmap.PROT_WRITE:
        array[:] = 1
        assert_moves_both_ways(array)


def test_pytorch_cannot_free_memory_that_is_still_pinned():
    tensor = need("torch").ones(MIB)
    before, pinned = tensor.numpy().ctypes, pd.pin(tensor[5:])
    with pytest.raises(RuntimeError, match="is pinned"):
        tensor.share_memory_()
    del pinned
    assert tensor.share_memory_().is_shared() and tensor.sum() == MIB
    assert not is_pinned(types.SimpleNamespace(ctypes=before), 20)
    pd.pin(tensor := tensor.clone())
    for resize in (tensor.resize_, tensor.untyped_storage().resize_):
        with pytest.raises(RuntimeError, match="not resizable"):
            resize(8 * MIB)


@pytest.mark.simulator
def test_a_refusal_loses_nothing():
    array = noise(MIB)
    driver().library.cudaSimFail(b"cuMemHostRegister_v2", 0, 801)
    try:
        with pytest.raises(BufferError, match=r"cuMemHostRegister.*move it unpinned"):
            pd.pin(array)
        assert is_pinned(np.asarray(pd.empty(32 * MIB, "uint8", "cpu", pinned=True)))
    finally:
        driver().library.cudaSimClearFailures()
    assert_moves_both_ways(array)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_write_after_a_fork_reaches_the_gpu():
    array = noise(MIB)
    pins = [pd.pin(array), pd.empty(32 * MIB, "uint8", "cpu", pinned=True)]
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.read(reader, 1)
            del pins
            pd.pin(noise(8))
        except RuntimeError as error:
            os._exit("fork" not in str(error))
        finally:
            os._exit(2)
    for host in map(np.asarray, pins):
        host[:] = 9
        assert_moves_both_ways(host)
    os.write(writer, b"x")
    assert os.waitpid(child, 0)[1] == 0


def test_the_number_of_threads_is_set_by_call_or_variable():
    code = """
import numpy as np, peer_dlpack as pd, support
def helpers():
    pd.to(np.ones(1 << 25, np.uint8), "cpu", copy=True)
    return sum(it.startswith("peer-dlpack-") for it in support.thread_names())
assert (pd.get_num_threads(), helpers()) == (1, 0)
pd.set_num_threads(2)
assert pd.get_num_threads() == 2 and support.eventually(lambda: helpers() == 1)
"""
    run_python(code, PEER_DLPACK_NUM_THREADS=" 1")
    code = "import pytest, peer_dlpack as pd; pytest.raises(ValueError, pd.stats).match('THREADS')"
    run_python(code, PEER_DLPACK_NUM_THREADS="0")
    for bad in (0, -1):
        with pytest.raises(ValueError, match="at least 1"):
            pd.set_num_threads(bad)
