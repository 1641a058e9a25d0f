"""`share`, `send` and `recv`, between real processes."""

import ctypes
import logging
import multiprocessing
import os
import socket
import threading

import numpy as np
import pytest
from producers import Producer, values
from sharing_support import (
    DEVICES,
    descriptor_targets,
    descriptors,
    limit_descriptors,
    peer,
    shared_mappings,
)
from support import MIB, Stream, driver, eventually, isolated, noise
from test_allocator import allocator

import peer_dlpack as pd
from peer_dlpack import _native


def add_one(sock):
    while True:
        try:
            tensor = pd.recv(sock)
        except EOFError:
            return
        pd.copyto(tensor, np.asarray(values(tensor) + 1))
        pd.send(sock, [tensor, np.array(tensor.strides, np.int64)])


def test_a_write_by_the_receiver_shows_in_the_sender():
    matrix = noise(3 * MIB).view(np.int16).reshape(1024, -1)
    with peer(add_one) as (sock, _):
        for device in DEVICES:
            for array in (matrix, matrix.T, matrix[::-3, 5:9], matrix[:0], np.array(2.5)):
                shared = pd.share(pd.to(array, device))
                assert pd.share(shared) is shared
                pd.send(sock, shared)
                back, strides = pd.recv(sock)
                assert np.array_equal(values(shared), array + 1)
                assert (back.device, tuple(values(strides))) == (device, shared.strides)
                assert not array.size or back.data_ptr() == shared.data_ptr()

            private = pd.to(matrix, device, copy=True)
            pd.send(sock, private)
            assert np.array_equal(values(pd.recv(sock)[0]), matrix + 1)
            assert np.array_equal(values(private), matrix)


@pytest.mark.parametrize("pinned", [False, True])
def test_a_frameworks_view_of_shared_memory_is_not_copied(pinned):
    array = np.from_dlpack(pd.empty((8, 6), "int32", "cpu", shared=True, pinned=pinned))
    array[:] = 0
    with peer(add_one) as (sock, _):
        assert pd.share(array[2:]).data_ptr() == array[2:].ctypes.data
        pd.send(sock, array[::-2, 1])
        assert tuple(values(pd.recv(sock)[1])) == (-12,)
    assert array[1::2, 1].tolist() == [1] * 4
    assert array.sum() == 4
    assert np.array_equal(values(pd.to(array, 0)), array)


def move_across(sock):
    logging.disable()
    tensor = pd.recv(sock)
    assert tensor.device == "cuda:1"
    there = pd.share(pd.to(tensor, 0))
    pd.copyto(tensor, pd.to(values(there)[::-1], 0))
    pd.send(sock, there)


def exchange_across_gpus():
    logging.disable()
    shared = pd.share(pd.to(noise(MIB), 0))
    links = os.environ["CUDA_SIM"]
    with peer(move_across, CUDA_SIM=f"{links},visible=1+0") as (sock, _):
        pd.send(sock, shared)
        there = pd.recv(sock)
    assert there.device == "cuda:1"
    assert np.array_equal(values(pd.to(there, 0)), noise(MIB))
    assert np.array_equal(values(shared), noise(MIB)[::-1])


@pytest.mark.simulator
@pytest.mark.parametrize("links", ["peer=full", "peer=none", "peer=corrupt", "peer=drop"])
def test_two_processes_that_number_their_gpus_differently(links):
    isolated(exchange_across_gpus, CUDA_SIM=links)


@pytest.mark.two_gpus
def test_two_gpus_numbered_differently():
    shared = pd.share(pd.to(noise(MIB), 0))
    with peer(move_across, CUDA_VISIBLE_DEVICES="1,0") as (sock, _):
        pd.send(sock, shared)
        assert np.array_equal(values(pd.to(pd.recv(sock), 0)), noise(MIB))
    assert np.array_equal(values(shared), noise(MIB)[::-1])


def see_no_gpu(sock):
    with pytest.raises(ValueError, match=r"GPU-[0-9a-f-]{36}, which this process cannot see"):
        pd.recv(sock)
    add_one(sock)


def test_a_receiver_without_the_gpu_names_it_and_goes_on():
    with peer(see_no_gpu, CUDA_SIM="devices=0", CUDA_VISIBLE_DEVICES="") as (sock, _):
        pd.send(sock, [pd.share(pd.to(noise(9), 0)) for _ in range(70)])
        pd.send(sock, np.zeros(1))
        assert values(pd.recv(sock)[0]) == 1


def check_long_list(sock):
    limit_descriptors(256)
    tensors = pd.recv(sock)
    assert [int(values(it)[-1]) for it in tensors] == list(range(2000))


def send_long_list(device, each_is_shared):
    limit_descriptors(256)
    tensors = pd.to_many([np.full(1 + it % 9, it) for it in range(2000)], device)
    if each_is_shared:
        tensors = [pd.share(it) for it in tensors]
    with peer(check_long_list) as (sock, _):
        pd.send(sock, tensors)


@pytest.mark.parametrize("each_is_shared", [False, True])
@pytest.mark.parametrize("device", DEVICES)
def test_2000_tensors_cross_under_a_limit_of_256_descriptors(device, each_is_shared):
    isolated(send_long_list, device, each_is_shared, timeout=110)


def fork_beside_a_slab():
    limit_descriptors(64)
    kept = [pd.share(np.full(4, it)) for it in range(40)]
    if (child := os.fork()) == 0:
        pd.share(np.full(4, -1))
        np.from_dlpack(kept[0])[:] = 7
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert not values(pd.empty(4, "int64", "cpu", shared=True)).any()
    assert [values(it)[0] for it in kept] == [7, *range(1, 40)]


def test_a_forked_child_shares_old_tensors_and_no_new_ones():
    isolated(fork_beside_a_slab)


def fork_beside_gpu_tensors():
    ours, theirs = socket.socketpair()
    pd.send(ours, pd.to(noise(9), 0))
    tensor, (reader, writer) = pd.recv(theirs), os.pipe()

    def gpu_descriptors():
        return sum(it.endswith(("nvidiactl", "cuda-sim (deleted)")) for it in descriptor_targets())

    if os.fork() == 0:
        with pytest.raises(RuntimeError, match="forked"):
            pd.send(ours, tensor)
        os.write(writer, bytes([gpu_descriptors()]))
        os._exit(0)
    os.close(writer)
    assert os.read(reader, 1) == bytes([gpu_descriptors() - 1])


def test_a_forked_child_keeps_no_gpu_memory_alive():
    isolated(fork_beside_gpu_tensors)


def write_later(sock, device):
    stream, shared = Stream(0), pd.empty(MIB, "uint8", device, shared=True, pinned=device == "cpu")
    source = pd.to(noise(MIB), 0)
    pd.warm_up()
    release = stream.stall(30)
    pd.copyto(shared, source, stream=stream)
    pd.send(sock, shared, stream=stream)
    pd.send(sock, [source], stream=stream)
    assert sock.recv(1)
    release()
    stream.synchronize()
    pd.synchronize()


@pytest.mark.parametrize("device", DEVICES)
def test_with_streams_neither_side_waits_on_the_host(device):
    stream = Stream(0)
    pd.warm_up()
    with peer(write_later, device) as (sock, _):
        first, (second,) = pd.recv(sock, stream=stream), pd.recv(sock, stream=stream)
        copy = pd.to(second, 0, copy=True, stream=stream)
        driver().let_work_run()
        assert not stream.is_done()
        sock.send(b"!")
        assert np.array_equal(values(first), noise(MIB))
        assert np.array_equal(values(copy), noise(MIB))


def hold_then_pass_on(sock):
    tensor = pd.recv(sock)
    pd.send(sock, tensor)
    sock.recv(1)


def lease_pooled_memory():
    _native.torch_share_pool(0, [])
    block = allocator()[0](4 * MIB, 0, None)
    tensor = Producer(block + MIB, (MIB,), (2, 0))
    assert pd.share(tensor).data_ptr() == block + MIB
    pd.copyto(tensor, noise(MIB))

    def is_held():
        pd.synchronize()
        return tensor.deleted < tensor.exports

    before = descriptors()
    with peer(hold_then_pass_on, is_killed=True) as (first, process):
        with peer(hold_then_pass_on, is_killed=True) as (second, _):
            pd.send(first, tensor)
            relayed = socket.recv_fds(first, 1 << 16, 16)
            socket.send_fds(second, [relayed[0]], relayed[1])
            for descriptor in relayed[1]:
                os.close(descriptor)
            process.kill()
            process.wait()
            # The second process has it from the first, which is dead.
            back = pd.recv(second)
            assert np.array_equal(values(back), noise(MIB))
            del back
            assert is_held()
        assert eventually(lambda: not is_held())
    # The block keeps the descriptor of its first export.
    assert eventually(lambda: descriptors() == before + 1)


def test_a_pooled_tensor_is_held_until_its_last_receiver_has_gone():
    isolated(lease_pooled_memory)


@pytest.mark.parametrize("kind", [socket.SOCK_STREAM, socket.SOCK_SEQPACKET, socket.SOCK_DGRAM])
def test_any_unix_socket_and_any_list(kind):
    ours, theirs = socket.socketpair(type=kind)
    long = [np.full((1,) * 30, it) for it in range(1000)]
    with ours, theirs:
        thread = threading.Thread(
            target=lambda: [pd.send(ours, it) for it in (long, (), [long[3]])]
        )
        thread.start()
        assert [values(it).item() for it in pd.recv(theirs)] == list(range(1000))
        assert pd.recv(theirs.fileno()) == []
        assert [it.shape for it in pd.recv(theirs)] == [(1,) * 30]
        thread.join()


def test_a_pipe_of_multiprocessing_and_each_spelling_of_a_stream():
    ours, theirs = multiprocessing.Pipe()
    for stream in (None, 0, 1, 2, Stream(0), ctypes.c_void_p(Stream(0).handle)):
        for device in DEVICES:
            pd.send(ours, pd.to(noise(99), device), stream=stream)
            assert np.array_equal(values(pd.recv(theirs, stream=stream)), noise(99))


def test_what_is_no_socket_or_no_stream_loses_no_message(tmp_path):
    ours, theirs = socket.socketpair()
    with ours, theirs, socket.socket() as tcp, (tmp_path / "file").open("w") as file:
        theirs.settimeout(0.01)
        with pytest.raises(TimeoutError):
            pd.recv(theirs)
        for wrong, error in ((tcp, ValueError), (file, ValueError), ("a", TypeError)):
            with pytest.raises(error, match="Unix socket"):
                pd.send(wrong, noise(3))
        with pytest.raises(TypeError):
            pd.send(ours, [noise(3), "a"])
        pd.send(ours, noise(3))
        with pytest.raises(ValueError, match="not a stream"):
            pd.recv(theirs, stream=77)
        assert np.array_equal(values(pd.recv(theirs)), noise(3))
        ours.close()
        with pytest.raises(EOFError):
            pd.recv(theirs)
        for closed in (ours, theirs):
            with pytest.raises(ConnectionError):
                pd.send(closed, noise(3))


def test_host_memory_and_its_descriptor_go_with_the_last_tensor():
    before = descriptors(), shared_mappings()
    first, second = pd.share([noise(5), noise(MIB)])
    assert (descriptors(), shared_mappings()) == (before[0] + 1, before[1] + 1)
    del first, second
    assert (descriptors(), shared_mappings()) == before
    with pytest.raises(MemoryError):
        pd.empty(1 << 50, "uint8", "cpu", shared=True)
    with pytest.raises(MemoryError):
        pd.empty(1 << 40, "uint8", 0, shared=True)


def test_tied_tensors_of_a_list_stay_tied():
    matrix = np.arange(4).reshape(2, 2)
    first, transposed, again = pd.share([matrix, matrix.T, matrix])
    assert first.data_ptr() == again.data_ptr() != transposed.data_ptr()
    assert np.array_equal(values(transposed), matrix.T)


def fork_during_a_recv():
    (ours, theirs), (reader, writer) = socket.socketpair(), os.pipe()
    before, thread = descriptors(), threading.Thread(target=pd.recv, args=(ours,))
    thread.start()
    assert eventually(lambda: descriptors() > before)
    if os.fork() == 0:
        ours.close()
        os.close(writer)
        os.read(reader, 1)
        os._exit(0)
    pd.send(theirs, noise(1))
    thread.join()
    ours.close()
    theirs.settimeout(10)
    assert theirs.recv(1) == b""


def test_a_child_forked_during_a_recv_does_not_keep_the_socket_open():
    isolated(fork_during_a_recv)
