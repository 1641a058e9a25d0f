"""Timing and byte comparison, the same for us and for every peer."""

import functools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


@dataclass
class Effort:
    """How long one contender may be timed for, and how often at least."""

    seconds: float = 0.12
    least: int = 5
    slow_peers: bool = True


def random_bytes(count):
    words = torch.empty((count + 7) // 8, dtype=torch.int64, device="cuda")
    return words.random_(-(1 << 63), None).view(torch.uint8)[:count]


def on_host(tensor, *, pinned=False):
    """A copy in memory that PyTorch allocated, as a user's would be."""
    host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=pinned)
    # Its threads touch the pages faster than the download would.
    return host.zero_().copy_(tensor) if tensor.nbytes > 32 * MIB else host.copy_(tensor)


def same(result, expected):
    """Whether `result`, of any framework, has the bytes of `expected`, which is on the GPU."""
    if isinstance(expected, dict):
        return same([result[key] for key in expected], list(expected.values()))
    if isinstance(expected, list):
        return all(same(*pair) for pair in zip(result, expected, strict=True))
    if isinstance(result, list):
        result = torch.stack(result)
    if not isinstance(result, torch.Tensor):
        result = torch.from_dlpack(result)
    result, expected = (it.cuda().contiguous().view(torch.uint8) for it in (result, expected))
    return torch.equal(result, expected)


@dataclass
class Prepared:
    """A move whose source is made anew, off the clock, for each run."""

    make_source: Callable
    move: Callable


def once(move, wait=torch.cuda.synchronize):
    if isinstance(move, Prepared):
        move = functools.partial(move.move, move.make_source())
    start = time.perf_counter()
    result = move()
    wait()
    return time.perf_counter() - start, result


def race(contenders, expected, effort, *, reset=None):
    """The median seconds of each contender, a function that returns its result.

    The first run of each is not timed, and its bytes are compared; `reset` clears a shared
    destination before it. They then take turns, so that a drift of the machine affects all alike.
    A result is freed after the clock stops and before the next run.
    """
    samples = {name: [] for name in contenders}
    for name, move in contenders.items():
        if reset:
            reset()
        torch.cuda.synchronize()
        if not same(once(move)[1], expected):
            raise AssertionError(f"{name} gave wrong bytes")
    spent = dict.fromkeys(contenders, 0.0)
    while unfinished := [it for it in contenders if _needs_more(samples[it], spent[it], effort)]:
        for name in unfinished:
            # A burst, so that a quick contender is not always the one with cold caches.
            burst_end = spent[name] + effort.seconds / 10
            while spent[name] < burst_end:
                samples[name].append(once(contenders[name])[0])
                spent[name] += samples[name][-1]
    return {name: statistics.median(times) for name, times in samples.items()}


def _needs_more(samples, spent, effort):
    is_slow = bool(samples) and samples[0] > effort.seconds
    return len(samples) < (min(effort.least, 3) if is_slow else effort.least) or (
        spent < effort.seconds
    )


def beside_products(contenders, expected, reset):
    """The median seconds of each, while another stream multiplies matrices of 16,384 squared."""
    matrix = torch.randn(16384, 16384, dtype=torch.bfloat16, device="cuda")
    side, product = torch.cuda.Stream(), min(once(lambda: matrix @ matrix)[0] for _ in range(2))

    def timed(move, products):
        reset()
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            for _ in range(products):
                matrix @ matrix
        seconds, result = once(move, torch.cuda.current_stream().synchronize)
        if side.query():
            raise AssertionError("the products ended before the move did")
        if not same(result, expected):
            raise AssertionError("a move beside the products gave wrong bytes")
        return seconds

    def median(move):
        products = int(2 * once(move)[0] / product) + 4
        return statistics.median(timed(move, products) for _ in range(5))

    return {name: median(move) for name, move in contenders.items()}


def copying(copy, dst, src):
    """A contender that returns its destination."""

    def move():
        copy(dst, src)
        return dst

    return move


def size_name(count):
    for unit, name in ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if count >= unit:
            return f"{count / unit:.3g} {name}"
    return f"{count} B"
