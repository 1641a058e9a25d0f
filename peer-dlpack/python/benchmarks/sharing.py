"""A tensor that another process can already map, from one process to the next."""

import statistics
import time

import torch
import torch.multiprocessing
from contenders import OURS
from measure import GIB, random_bytes
from rows import Case

import peer_dlpack as pd

PEER = "torch.multiprocessing"
REPEATS = 200


def checksum(tensor):
    return (tensor.view(torch.int64) * torch.arange(len(tensor) // 8, device="cuda")).sum().item()


def receiver(connection):
    """Each tensor is dropped before the next comes, off the clock, so each is mapped anew."""
    torch.zeros(1, device="cuda")
    ways = {OURS: lambda: pd.recv(connection), "pickled": connection.recv, PEER: connection.recv}
    while way := connection.recv():
        connection.send("ready")
        connection.poll(None)
        start = time.perf_counter()
        tensor = ways[way]()
        received = time.perf_counter()
        tensor = tensor if way == PEER else torch.from_dlpack(tensor)
        end = time.perf_counter()
        total = checksum(tensor)
        del tensor
        pd.synchronize()
        connection.send((start, received, end, total))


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
        "pickled": lambda: ours.send(shared),
        PEER: lambda: ours.send(plain),
    }
    receiving, converted, whole = ({way: [] for way in ways} for _ in range(3))
    for _ in range(REPEATS):
        for way, send in ways.items():
            ours.send(way)
            ours.recv()
            sent = time.perf_counter()
            send()
            start, received, end, total = ours.recv()
            if total != expected:
                raise AssertionError(f"{way} gave wrong bytes")
            receiving[way].append(received - start)
            converted[way].append(end - start)
            whole[way].append(end - sent)
    ours.send(None)
    process.join()

    def seconds(samples, way):
        return {OURS: statistics.median(samples[way]), PEER: statistics.median(samples[PEER])}

    yield Case("Receive a shared 1 GiB", GIB, seconds(receiving, OURS), {PEER: 1})
    yield Case("The same, with torch.from_dlpack", GIB, seconds(converted, OURS), {})
    yield Case("From send to a PyTorch tensor", GIB, seconds(whole, OURS), {PEER: 1})
    yield Case("The same, pickled", GIB, seconds(whole, "pickled"), {})
