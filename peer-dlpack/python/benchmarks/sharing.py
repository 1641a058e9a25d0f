"""A tensor that another process can already map, from one process to the next."""

import pickle
import statistics
import time
from multiprocessing.reduction import ForkingPickler

import torch
import torch.multiprocessing
from contenders import OURS
from measure import GIB, random_bytes
from rows import Case

import peer_dlpack as pd

PEER = "torch.multiprocessing"
REPEATS = 60


def checksum(tensor):
    return (tensor.view(torch.int64) * torch.arange(len(tensor) // 8, device="cuda")).sum().item()


def receiver(connection):
    """Each time ends with a PyTorch tensor, which is dropped before the next, off the clock."""
    torch.zeros(1, device="cuda")
    ways = {
        OURS: lambda: torch.from_dlpack(pd.recv(connection)),
        "pickled": lambda: torch.from_dlpack(pickle.loads(connection.recv_bytes())),
        PEER: connection.recv,
    }
    while way := connection.recv():
        connection.send("ready")
        connection.poll(None)
        start = time.perf_counter()
        tensor = ways[way]()
        end = time.perf_counter()
        total = checksum(tensor)
        del tensor
        pd.synchronize()
        connection.send((start, end, total))


def sharing(setup):
    context = torch.multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=receiver, args=(theirs,), daemon=True)
    process.start()
    theirs.close()
    plain = random_bytes(GIB)
    shared, expected = pd.share(plain), checksum(plain)
    ways = {
        OURS: lambda: pd.send(ours, shared),
        "pickled": lambda: ours.send_bytes(ForkingPickler.dumps(shared)),
        PEER: lambda: ours.send(plain),
    }
    receiving, whole = ({way: [] for way in ways} for _ in range(2))
    for _ in range(REPEATS):
        for way, send in ways.items():
            ours.send(way)
            ours.recv()
            sent = time.perf_counter()
            send()
            start, end, total = ours.recv()
            if total != expected:
                raise AssertionError(f"{way} gave wrong bytes")
            receiving[way].append(end - start)
            whole[way].append(end - sent)
    ours.send(None)
    process.join()

    def seconds(samples, way):
        return {OURS: statistics.median(samples[way]), PEER: statistics.median(samples[PEER])}

    yield Case("Receive a shared 1 GiB", GIB, seconds(receiving, OURS), {PEER: 1})
    yield Case("Send and receive a shared 1 GiB", GIB, seconds(whole, OURS), {})
    yield Case("The same, pickled", GIB, seconds(whole, "pickled"), {})
