"""Work that a producer has queued comes first, on memory and streams that it cannot name."""

import ctypes
import sys

import numpy as np
import pytest
from producers import Producer, Versioned, values
from support import KIB, MIB, Stream, driver, fake_cupy, isolated, need, noise

import peer_dlpack as pd

COUNT = 64 * KIB
READS = {
    "to": lambda x: values(pd.to(x, 0)),
    "to_many": lambda x: values(pd.to_many([x, x], 0)[1]),
    "to on a stream": lambda x: values(pd.to(x, 0, stream=Stream())),
    "on the host": lambda x: np.from_dlpack(pd.to(x, "cpu", copy=True)),
    "a view": lambda x: np.from_dlpack(pd.view(x)).copy(),
    "a view as an array": lambda x: np.array(pd.view(x)),
    "a view, moved": lambda x: values(pd.to(pd.view(x), 0)),
}


@pytest.fixture(autouse=True)
def _warm():
    pd.warm_up(0)


def downloading(stream, pinned):
    """Queues a late download of `noise(COUNT)`."""
    source = Producer.on_gpu(stream.gpu, noise(COUNT))
    stream.delay()
    stream.copy(pinned.ctypes.data, source.address, COUNT)
    return pinned


@pytest.mark.parametrize("read", READS)
def test_a_pinned_source_is_read_after_its_download(read):
    pinned = downloading(Stream(default=True), driver().pinned(COUNT))
    assert np.array_equal(READS[read](pinned), noise(COUNT))


@pytest.mark.parametrize("read", READS)
def test_so_it_is_if_pinned_past_its_start(read):
    whole = np.zeros(3 * COUNT, np.uint8)
    middle = np.asarray(pd.pin(whole[COUNT:-COUNT]))
    downloading(Stream(default=True), middle)
    assert np.array_equal(READS[read](whole)[COUNT:-COUNT], noise(COUNT))


@pytest.mark.parametrize("part", [slice(0, COUNT), slice(COUNT, None)])
@pytest.mark.parametrize("to", ["cpu", 0])
def test_so_it_is_in_reverse_if_another_library_pinned_an_end(to, part):
    whole = np.zeros(2 * COUNT, np.uint8)
    address = ctypes.c_void_p(whole[part].ctypes.data)
    with driver().on(0):
        driver().call("cuMemHostRegister_v2", address, ctypes.c_size_t(COUNT), 3)
        downloading(Stream(default=True), whole[part])
        moved = values(pd.to(whole[::-1], to, copy=True))
        driver().call("cuMemHostUnregister", address)
    assert np.array_equal(moved[::-1][part], noise(COUNT))


@pytest.mark.parametrize("share", [np.asarray, np.from_dlpack])
def test_so_it_is_if_it_is_ours_and_was_shared(share):
    ours = pd.empty(COUNT, "uint8", "cpu", pinned=True)
    downloading(Stream(default=True), share(ours))
    assert np.array_equal(values(pd.to(ours, 0)), noise(COUNT))


@pytest.mark.parametrize("handle", [1, 2])
def test_so_it_is_between_host_tensors_on_a_default_stream(handle):
    ours, stream = pd.empty(COUNT, "uint8", "cpu", pinned=True), Stream(default=True)
    source, stream.handle = Producer.on_gpu(0, noise(COUNT)), handle
    stream.delay()
    stream.copy(ours.data_ptr(), source.address, COUNT)
    assert np.array_equal(pd.to(ours, "cpu", copy=True, stream=handle), noise(COUNT))


def test_so_it_is_through_an_earlier_view():
    pinned = driver().pinned(COUNT)
    view = pd.view(pinned)
    downloading(Stream(default=True), pinned)
    assert np.array_equal(values(pd.to(view, 0)), noise(COUNT))


@pytest.mark.simulator
def test_so_it_is_after_another_gpus_current_cupy_stream(monkeypatch):
    side = Stream(1)
    monkeypatch.setitem(sys.modules, "cupy", fake_cupy(lambda gpu: side if gpu == 1 else 0))
    pinned = downloading(side, driver().pinned(COUNT))
    assert np.array_equal(values(pd.to(pinned, 0)), noise(COUNT))


@pytest.mark.parametrize("home", ["cpu", 0])
def test_a_pinned_destination_is_written_after_its_upload(home):
    stream, pinned = Stream(default=True), driver().pinned(COUNT)
    uploaded, new = Producer.on_gpu(0, noise(COUNT, 1)), pd.to(noise(COUNT, 2), home)
    pinned[:] = noise(COUNT)
    stream.delay()
    stream.copy(uploaded.address, pinned.ctypes.data, COUNT)
    pd.copyto(pinned, new)
    assert np.array_equal(uploaded.read(), noise(COUNT))
    assert np.array_equal(pinned, noise(COUNT, 2))


def test_pageable_memory_waits_for_no_stream():
    release = Stream(default=True).stall()
    assert np.array_equal(values(pd.to(noise(2 * MIB), 0)), noise(2 * MIB))
    release()


def test_a_bare_capsule_is_read_after_the_default_stream():
    source, stream = Producer.on_gpu(0, noise(COUNT)), Stream(default=True)
    stream.delay()
    stream.fill(source.address, 7, COUNT)
    assert (values(source.export(None, Versioned)) == 7).all()


@pytest.mark.parametrize("named", [False, True])
def test_a_green_contexts_streams(named):
    source = Producer.on_gpu(0, noise(COUNT))
    with driver().green_context():
        stream = Stream(default=not named)
        stream.delay()
        stream.fill(source.address, 7, COUNT)
        moved = pd.to(source, 0, copy=True, stream=stream)
        source.stream = stream
        stream.delay()
        stream.fill(source.address, 8, COUNT)
        view = pd.view(source)
        assert (values(source) == 8).all()
    assert (values(moved) == 7).all()
    assert (values(view) == 8).all()


@pytest.mark.gpu
@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("spelling", ["tensor", "numpy"])
def test_pytorchs_pinned_download_on_a_side_stream(read, spelling):
    from torch_support import delay, torch

    source = torch.from_numpy(noise(COUNT)).cuda()
    pinned = torch.zeros(COUNT, dtype=torch.uint8).pin_memory()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        delay()
        pinned.copy_(source, non_blocking=True)
        got = READS[read](pinned if spelling == "tensor" else pinned.numpy())
    assert np.array_equal(got, noise(COUNT))


@pytest.mark.gpu
def test_pytorchs_pinned_upload_ends_before_its_source_is_overwritten():
    from torch_support import delay, torch

    pinned, new = torch.ones(COUNT).pin_memory(), torch.zeros(COUNT)
    uploaded = torch.empty(COUNT, device="cuda")
    # A first call's set-up could outlast the delay.
    pd.copyto(torch.empty(COUNT).pin_memory(), new)
    delay(0.5)
    uploaded.copy_(pinned, non_blocking=True)
    assert not torch.cuda.current_stream().query()
    pd.copyto(pinned, new)
    assert uploaded.all() and not pinned.any()


@pytest.mark.gpu
def test_a_result_that_pytorch_writes_on_its_current_stream():
    from torch_support import delay, torch

    result = pd.to(np.zeros(COUNT, np.float32), 0)
    torch.ones(1, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        shared = torch.from_dlpack(result)
        delay()
        shared.fill_(1)
        assert values(result).all()


@pytest.mark.gpu
@pytest.mark.parametrize("named", [False, True])
def test_pytorchs_green_context(named):
    from torch_support import delay, torch

    cupy, x = need("cupy"), torch.zeros(4 * MIB, device="cuda")
    small = list(torch.ones(600, 8))
    green = torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=0)
    reads = [
        lambda: pd.torch.to(x, "cpu").numpy(),
        lambda: values(x),
        lambda: values(pd.view(x)),
        lambda: values(pd.to(x, 0, copy=True, stream=torch.cuda.current_stream())),
        lambda: pd.torch.to(x, 0, route="staged").cpu().numpy(),
    ]
    if not named:
        theirs = cupy.from_dlpack(x)
        reads.append(lambda: values(theirs))
    green.set_context()
    try:
        with torch.cuda.stream(green.Stream() if named else None):
            for value, read in enumerate(reads, 1):
                delay()
                x.fill_(value)
                assert (read() == value).all(), value
            assert torch.stack(pd.torch.to(small, "cuda")).all()
    finally:
        green.pop_context()


def test_a_consumer_under_a_green_context_follows_the_primarys_default_stream():
    tensor, default = pd.to(noise(COUNT), 0), Stream(default=True)
    tensor.__dlpack__(stream=1)
    default.delay()
    default.fill(tensor.data_ptr(), 7, COUNT)
    with driver().green_context():
        consumer, seen = Stream(), driver().pinned(COUNT)
        tensor.__dlpack__(stream=consumer.handle)
        consumer.copy(seen.ctypes.data, tensor.data_ptr(), COUNT)
        consumer.synchronize()
    assert (seen == 7).all()


def copy_on_the_host_first():
    pinned, copy = downloading(Stream(default=True), driver().pinned(COUNT)), noise(COUNT, 1)
    pd.copyto(copy, pinned)
    assert np.array_equal(copy, noise(COUNT))


def test_pinned_memory_is_followed_in_the_very_first_call():
    isolated(copy_on_the_host_first)


def test_waiting_for_a_pinned_view_waits_for_its_download():
    pinned = downloading(Stream(default=True), driver().pinned(COUNT))
    pd.to(pinned, "cpu").wait()
    assert np.array_equal(pinned, noise(COUNT))


def move_pinned_memory_after_another_gpus_fault():
    Stream(1)
    driver().library.cudaSimFault(1, 700)
    assert not values(pd.to(driver().pinned(COUNT), 0)).any()


@pytest.mark.simulator
def test_pinned_memory_outlives_another_gpus_fault():
    isolated(move_pinned_memory_after_another_gpus_fault)
