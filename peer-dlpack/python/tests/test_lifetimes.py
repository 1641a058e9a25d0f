"""What is dropped goes back soon, through a few threads, and holds nothing else up."""

import ctypes
import os
import signal
import threading
import weakref
from ctypes import c_size_t

import numpy as np
import pytest
from producers import Producer, values
from support import KIB, MIB, ON_GPU, Stream, driver, eventually, isolated, noise, thread_names

import peer_dlpack as pd


def alone(function, *arguments, **environment):
    isolated(function, *arguments, CUDA_DEVICE_MAX_CONNECTIONS="32", **environment)


def free_bytes():
    free, total = c_size_t(), c_size_t()
    with driver().on(0):
        driver().call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
    return free.value


def large(count):
    """Uninitialised GPU memory."""
    return pd.view(Producer(driver().allocate(0, count), (count,), (2, 0)))


def drop_results(exports):
    source = large((256 if ON_GPU else 20) * MIB)
    pd.to(source, 0, copy=True)
    pd.trim()
    before = free_bytes()
    results = [pd.to(source, 0, copy=True) for _ in range(16)]
    if exports:
        results = [result.__dlpack__() for result in results]
    del results
    assert eventually(lambda: before - free_bytes() <= 64 * MIB, 0.3 if ON_GPU else 5)


@pytest.mark.parametrize("exports", [False, True])
def test_dropped_results_go_back_with_no_further_call(exports):
    alone(drop_results, exports)


def outrun_the_gpu(exports):
    source, busy, before = large(256 * MIB), Stream(), free_bytes()
    busy.stall(1.5)
    for _ in range(64 if ON_GPU else 5):
        if exports:
            result = pd.to(source, 0, copy=True).__dlpack__()
        else:
            result = pd.to(source, 0, copy=True, stream=busy)
        assert before - free_bytes() <= 1024 * MIB, result


@pytest.mark.parametrize("exports", [False, True])
def test_dropped_results_do_not_pile_up_beside_a_busy_stream(exports):
    alone(outrun_the_gpu, exports)


def drop_sources_while_busy(batched):
    stream, sources = Stream(), [Producer.on_gpu(0, noise(64)) for _ in range(200)]
    pd.warm_up(0)
    release = stream.stall()
    if batched:
        pd.to_many(sources, 0, stream=stream, copy=True)
    else:
        for source in sources:
            pd.to(source, 0, stream=stream, copy=True)
    assert not any(source.deleted for source in sources)
    release()
    stream.synchronize()
    pd.view(noise(1))
    assert all(source.deleted for source in sources)


@pytest.mark.parametrize("batched", [False, True])
def test_hundreds_of_moves_queue_and_their_sources_go_by_the_next_call(batched):
    alone(drop_sources_while_busy, batched)


def end_threads(exports):
    source = pd.to(noise(4 * MIB if ON_GPU else KIB), 0)

    def move():
        result = pd.to(source, 0, stream=2, copy=True)
        if exports:
            result.__dlpack__(stream=2)

    for _ in range(500 if ON_GPU else 50):
        threads = [threading.Thread(target=move) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    pd.synchronize()
    assert np.array_equal(values(source), noise(source.nbytes))


@pytest.mark.parametrize("exports", [False, True])
def test_threads_that_used_their_own_default_stream_end_cleanly(exports):
    isolated(end_threads, exports)


def drop_a_list_behind_a_stall():
    pd.warm_up(0)
    source, stream = pd.to(noise(KIB), 0), Stream()
    release, before = stream.stall(), len(thread_names())
    results = [pd.to(source, 0, stream=stream, copy=True) for _ in range(100)]
    results += [result.__dlpack__(stream=-1) for result in results[::2]]
    del results
    assert len(thread_names()) <= before + 3
    release()


def test_dropped_results_share_their_threads():
    alone(drop_a_list_behind_a_stall)


def call_in_a_deferred_deleter(name):
    class Calling(Producer):
        def count_deletion(self, managed):
            getattr(pd, name)()
            super().count_deletion(managed)

    pd.warm_up(0)
    source, stream = Calling.on_gpu(0, noise(KIB)), Stream()
    release = stream.stall()
    result = pd.to(source, 0, stream=stream, copy=True)
    assert source.deleted == 0
    release()
    assert eventually(lambda: source.deleted == 1), "the deleter waits for itself"
    assert np.array_equal(values(result), noise(KIB))


@pytest.mark.parametrize("name", ["synchronize", "trim"])
def test_a_deleter_may_call_what_waits_for_deleters(name):
    alone(call_in_a_deferred_deleter, name)


def call_in_the_finalizers_of_pinned_arrays(name):
    call = (lambda: pd.to(noise(8), 0)) if name == "to" else getattr(pd, name)
    arrays, finished = [noise(KIB) for _ in range(400)], []
    for array in arrays:
        weakref.finalize(array, lambda: finished.append(call()))
    pins = [pd.pin(array) for array in arrays]
    del array, arrays, pins
    pd.synchronize()
    assert eventually(lambda: len(finished) == 400), len(finished)


@pytest.mark.parametrize("name", ["to", "synchronize", "trim"])
def test_finalizers_of_many_pinned_arrays_may_call_the_package(name):
    alone(call_in_the_finalizers_of_pinned_arrays, name)


def pin_what_a_finalizer_moves():
    dropped, wanted, moved = noise(16 * MIB), noise(16 * MIB, 1), []
    weakref.finalize(dropped, lambda: moved.append(pd.to(wanted[:16], 0)))
    pd.pin(dropped)
    del dropped
    assert not moved
    pd.pin(wanted)
    assert np.array_equal(values(moved[0]), wanted[:16])


@pytest.mark.simulator
def test_a_pin_that_needs_room_may_run_a_finalizer_that_moves_its_memory():
    alone(pin_what_a_finalizer_moves, CUDA_SIM="pinned=24M")


def drop_an_ordered_view_during_a_capture():
    pd.warm_up(0)
    stream, other, captured = Stream(), Stream(), Stream()
    release = stream.stall()
    result = pd.to(pd.to(noise(KIB), 0), 0, stream=stream, copy=True)
    result = pd.to(result, 0, stream=other)
    release()
    other.synchronize()
    with captured.capture():
        del result
        driver().let_work_run()


def test_a_result_that_was_only_viewed_may_go_during_any_capture():
    alone(drop_an_ordered_view_during_a_capture)


def fork_beside_moves():
    data, stop = noise(MIB), threading.Event()
    pd.to(data, 0)

    def keep_moving():
        while not stop.is_set():
            pd.to(pd.to(data, 0), 0, route="staged")
            pd.set_pinned_limit(128 * MIB)

    thread = threading.Thread(target=keep_moving)
    thread.start()
    try:
        for _ in range(100):
            if (child := os.fork()) == 0:
                signal.alarm(5)
                with pytest.raises(RuntimeError, match="fork"):
                    pd.to(data, 0)
                os._exit(pd.pinned_limit() != 128 * MIB or pd.pinned_bytes())
            assert os.waitpid(child, 0)[1] == 0
    finally:
        stop.set()
        thread.join()


def test_a_child_forked_in_the_middle_of_a_move_does_not_hang():
    isolated(fork_beside_moves)
