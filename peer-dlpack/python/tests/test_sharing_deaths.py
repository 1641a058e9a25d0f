"""Either process may be killed at any moment."""

import functools
import itertools
import logging
import operator
import os
import random
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from producers import Producer, values
from sharing_support import DEVICES, descriptors, gpu_memory, peer, shared_mappings
from support import MIB, ON_GPU, Stream, eventually, isolated, noise
from test_allocator import allocator

import peer_dlpack as pd
from peer_dlpack import _native


def send_and_stay(sock, device):
    pd.send(sock, pd.to(noise(MIB), device))
    sock.recv(1)


@pytest.mark.parametrize("device", DEVICES)
def test_memory_outlives_its_sender(device):
    with peer(send_and_stay, device, is_killed=True) as (sock, process):
        sock.recv(1, socket.MSG_PEEK)
        process.kill()
        process.wait()
        tensor = pd.recv(sock)
        with pytest.raises(EOFError):
            pd.recv(sock)
    assert np.array_equal(values(tensor), noise(MIB))
    pd.copyto(tensor, noise(MIB, 1))
    assert np.array_equal(values(tensor), noise(MIB, 1))


def promise_and_never_write(sock):
    stream, shared = Stream(0), pd.empty(MIB, "uint8", 0, shared=True)
    stream.stall(30)
    pd.send(sock, shared, stream=stream)
    # A forked worker inherits every descriptor, and outlives this process.
    if os.fork() == 0:
        sock.recv(1)
        os._exit(0)
    sock.send(b"!")
    pd.send(sock, shared, stream=stream)
    sock.recv(1)


def kill_after(seconds, process):
    """Gives the list that gets the time of the kill."""
    killed_at = []

    def kill():
        killed_at.append(time.monotonic())
        process.kill()

    threading.Timer(seconds, kill).start()
    return killed_at


def test_every_wait_for_a_dead_sender_ends_within_a_second(caplog):
    stream = Stream(0)
    pd.warm_up()
    with peer(promise_and_never_write, is_killed=True) as (sock, process):
        tensor = pd.recv(sock, stream=stream)
        copy = pd.to(tensor, 0, copy=True, stream=stream)
        assert sock.recv(1)
        sock.recv(1, socket.MSG_PEEK)
        killed_at = kill_after(0.1, process)
        with pytest.raises(ConnectionError, match="died"):
            pd.recv(sock)
        stream.synchronize()
        assert time.monotonic() - killed_at[0] < 1
        for lost in (tensor, copy):
            for use in (pd.Tensor.wait, values, pd.Tensor.__dlpack__):
                with pytest.raises(ConnectionError, match="not valid"):
                    use(lost)
    assert eventually(lambda: pd.synchronize() or "sender died" in caplog.text)


@functools.cache
def pooled_tensor():
    _native.torch_share_pool(0, [])
    pooled = Producer(allocator()[0](2 * MIB, 0, None), (MIB,), (2, 0))
    pd.copyto(pooled, np.full(MIB, 200, np.uint8))
    return pooled


@functools.cache
def stream_of(_thread):
    return Stream(0)


def sends(sock, seed):
    """Sends each kind of tensor, without end. Each holds one byte, again and again."""
    stream, draw, pooled = stream_of(threading.get_ident()), random.Random(seed), pooled_tensor()
    while True:
        array = np.full(draw.choice([1, 999, MIB]), draw.randrange(1, 200), np.uint8)
        tensor = draw.choice([array, pd.to(array, 0), pd.share(pd.to(array, 0)), pooled])
        tensors = [tensor] * draw.choice([1, 2])
        tensors += [pd.share(array[:9]) for _ in range(draw.choice([0, 40]))]
        pd.send(sock, tensors, stream=draw.choice([None, stream]))
        yield


def send_until_killed(sock, seed):
    for _ in sends(sock, seed):
        pass


def receives(sock, seed):
    stream, draw, kept = stream_of(threading.get_ident()), random.Random(seed), []
    while True:
        kept = [*kept[-3:], pd.recv(sock, stream=draw.choice([None, stream]))]
        for tensors in kept:
            got = values(tensors[0])
            assert got.min() == got.max() > 0
        yield


def receive_until_killed(sock, seed):
    for _ in receives(sock, seed):
        sock.send(b"!")


def outlive_one_peer(seed):
    """Exchanges tensors with a process that is killed meanwhile, and counts the messages."""
    draw, count = random.Random(seed), 0
    theirs, ours = [(send_until_killed, receives), (receive_until_killed, sends)][seed % 2]
    with peer(theirs, seed, is_killed=True) as (sock, process):
        last = draw.randrange(1, 20)
        with pytest.raises((EOFError, ConnectionError)):
            for count, _ in enumerate(ours(sock, seed), 1):
                if count == last:
                    killed_at = kill_after(draw.random() * 0.003, process)
                if ours is sends and not sock.recv(1):
                    raise EOFError
        assert time.monotonic() - killed_at[0] < 1
        assert process.wait() == -signal.SIGKILL
    return count


def survive_1000_sends():
    logging.disable()
    pooled, seeds = pooled_tensor(), itertools.count()

    def in_use():
        return gpu_memory(), descriptors(), shared_mappings()

    def exchange(threads, least):
        count = 0
        while count < least:
            count += sum(threads.map(outlive_one_peer, list(itertools.islice(seeds, 12))))
        assert eventually(lambda: pooled.deleted == pooled.exports)
        return count

    with ThreadPoolExecutor(6 if ON_GPU else 1) as threads:
        # A real driver keeps the room of the most streams and registrations that it has held.
        exchange(threads, 1000 if ON_GPU else 1)
        before = in_use()
        for _ in range(2 if ON_GPU else 1):
            count = exchange(threads, 1000)
            is_flat = eventually(lambda: all(map(operator.le, in_use(), before)), 10)
            assert is_flat, f"{before} became {in_use()}"
            print(f"{count} sends: {before} became {in_use()}")
    print(f"{next(seeds)} kills")


@pytest.mark.timeout(400)
def test_1000_sends_with_kills_leave_memory_and_descriptors_flat():
    print(isolated(survive_1000_sends, timeout=390, CUDA_SIM="delay=0"))
