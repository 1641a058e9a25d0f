"""Messages that `recv` must refuse, made by changing real ones."""

import contextlib
import ctypes
import os
import random
import socket
import struct

import numpy as np
import pytest
from producers import values
from sharing_support import DEVICES, descriptors, limit_descriptors
from support import MIB, Stream, eventually, isolated, noise

import peer_dlpack as pd

# Where the fields of a message with one tensor lie.
VERSION, BODY_BYTES, DESCRIPTORS, SEGMENT_BYTES, OFFSET, SHAPE, STRIDE = 8, 12, 16, 84, 92, 116, 124


@contextlib.contextmanager
def captured(x, **options):
    """The bytes and descriptors of a message. Only those hold a tensor that `send` copied."""
    ours, theirs = socket.socketpair()
    with theirs:
        with ours:
            pd.send(ours, x, **options)
        pd.synchronize()
        data, opened = b"", []
        while (part := socket.recv_fds(theirs, 1 << 20, 253))[0]:
            data, opened = data + part[0], opened + part[1]
    try:
        yield data, opened
    finally:
        for descriptor in opened:
            os.close(descriptor)


def changed(data, offset, kind, value):
    data = bytearray(data)
    struct.pack_into(kind, data, offset, value)
    return bytes(data)


def receive(data, opened):
    ours, theirs = socket.socketpair()
    with theirs:
        with ours:
            socket.send_fds(ours, [data], opened) if opened else ours.sendall(data)
        return pd.recv(theirs)


@pytest.mark.parametrize("device", DEVICES)
def test_a_bad_message_is_refused_and_the_next_is_taken(device):
    ours, theirs = socket.socketpair()
    unsealed, pipe = ctypes.CDLL(None).memfd_create(b"unsealed", 0), os.pipe()
    os.ftruncate(unsealed, 4 * MIB)
    with ours, theirs, captured(pd.to(noise(999), device)) as (data, opened):
        theirs.settimeout(5)
        for message, passed, words in [
            (changed(data, VERSION, "I", 2), opened, "version 2"),
            (data, [], "short of descriptors"),
            (data, opened * 2, "more descriptors"),
            (changed(data, DESCRIPTORS, "I", 0), [], "other descriptors"),
            (data, [unsealed], "does not match its descriptors"),
            (data, [pipe[0]], "does not match its descriptors"),
            (changed(data, SEGMENT_BYTES, "Q", 4 * MIB), opened, "does not match its descriptors"),
            (changed(data, SEGMENT_BYTES, "Q", 1 << 60), opened, "does not match|more memory"),
            (changed(data, SEGMENT_BYTES, "Q", 0), opened, "more than its memory holds"),
            (changed(data, OFFSET, "Q", 2 * MIB - 998), opened, "more than its memory holds"),
            (changed(data, OFFSET, "Q", (1 << 64) - 1), opened, "more than its memory holds"),
            (changed(data, SHAPE, "q", 2 * MIB + 1), opened, "more than its memory holds"),
            (changed(data, STRIDE, "q", -1), opened, "more than its memory holds"),
            (changed(data, SHAPE, "q", -1), opened, "overflows"),
        ]:
            before = descriptors()
            socket.send_fds(ours, [message], passed) if passed else ours.sendall(message)
            socket.send_fds(ours, [data], opened)
            with pytest.raises(ValueError, match=words):
                pd.recv(theirs)
            assert descriptors() == before
            assert np.array_equal(values(pd.recv(theirs)), noise(999))
            pd.synchronize()
    for descriptor in (unsealed, *pipe):
        os.close(descriptor)


def test_an_oversized_or_foreign_message_is_refused_at_once():
    with captured(noise(9)) as (data, opened):
        for message, words in [
            (changed(data, BODY_BYTES, "I", 1 << 30), "limits"),
            (changed(data, DESCRIPTORS, "I", 1 << 30), "limits"),
            (b"hi", "did not come from `send`"),
        ]:
            ours, theirs = socket.socketpair()
            with ours, theirs:
                before = descriptors()
                theirs.settimeout(5)
                socket.send_fds(ours, [message], opened)
                with pytest.raises(ValueError, match=words):
                    pd.recv(theirs)
                assert descriptors() == before
                # Where the next message starts is unknown, so none is taken.
                with pytest.raises(ConnectionError):
                    pd.send(ours, noise(1))


def test_a_truncated_message_is_both_a_bad_message_and_a_lost_peer():
    with captured([pd.share(noise(1)) for _ in range(33)]) as (data, opened):
        before = descriptors()
        for length in [*range(1, 50), len(data) // 2, len(data) - 1]:
            with pytest.raises(ValueError, match="truncated") as refusal:
                receive(data[:length], opened[:32])
            assert isinstance(refusal.value, ConnectionError)
        del refusal
        assert descriptors() == before


def run_out_of_descriptors():
    ours, theirs = socket.socketpair()
    pd.send(ours, [pd.share(noise(1)) for _ in range(40)])
    pd.send(ours, noise(3))
    before = descriptors()
    limit_descriptors(before + 8)
    with pytest.raises(OSError, match="ulimit -n"):
        pd.recv(theirs)
    assert descriptors() == before
    assert np.array_equal(values(pd.recv(theirs)), noise(3))


def test_a_receiver_with_no_room_for_descriptors_says_so():
    isolated(run_out_of_descriptors)


def test_random_changes_give_an_error_or_tensors_that_can_be_read():
    tensors = [noise(600).reshape(20, 30).T, pd.to(noise(64).view(np.float32), 0), noise(0)]
    draw, outcomes = random.Random(14), {True: 0, False: 0}
    with captured(tensors, stream=Stream(0)) as (data, opened):
        before = descriptors()
        # A changed slot or value would be waited for, as a sender that lives may yet write it.
        places = [it for it in range(len(data)) if it not in range(24, 32)]
        for _ in range(3000):
            message, passed = bytearray(data), list(opened)
            for place in draw.choices(places, k=draw.choice([1, 1, 2, 8])):
                message[place] = draw.choice([0, 1, 2, 0x7F, 0x80, 0xFF, draw.randrange(256)])
            if draw.random() < 0.1:
                passed = draw.choices(opened, k=draw.randrange(6))
            try:
                received = receive(message, passed)
            except ValueError:
                received = None
            outcomes[received is not None] += 1
            pd.to_many([it for it in received or [] if it.nbytes < MIB], "cpu", copy=True)
            del received
        assert min(outcomes.values()) > 100, outcomes
        assert eventually(lambda: pd.synchronize() or descriptors() == before)
