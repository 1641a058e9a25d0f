"""The rows of small moves and of long lists, where the host's cost shows."""

import random

import contenders
import torch
from contenders import BOUNCE, OURS, PYTORCH
from measure import KIB, MIB, Effort, beside_products, copying, race, size_name
from rows import Case

import peer_dlpack as pd
import peer_dlpack.torch as pdt


def small_staged(setup):
    for count in [KIB << shift for shift in (0, 3, 5, 6, 7, 8, 9, 10, 11, 12, 14, 16)]:
        movers = contenders.staged(setup.data, count, setup.effort, others=False)
        movers.pop(PYTORCH, None)
        seconds = race(movers, setup.data.gpu[:count], setup.effort)
        yield Case(f"GPU to GPU, staged, {size_name(count)}", count, seconds, {BOUNCE: 1})


def sizes(setup):
    targets = dict.fromkeys((1, 4 * KIB, 16 * KIB, 64 * KIB, 256 * KIB, MIB - 1, MIB), 0.9)
    targets |= {2 * MIB: 0.9, 3_000_000: 1.3, 4 * MIB: 0.9, 16 * MIB: 1.5}
    for count, target in (targets | {20_000_000: 2, 64 * MIB: 2}).items():
        for name, move in (("to GPU", contenders.upload), ("to host", contenders.download)):
            movers = move(setup.data, count, setup.effort, others=False)
            seconds = race(movers, setup.data.gpu[:count], setup.effort)
            yield Case(f"torch.to, {count:,} bytes {name}", count, seconds, {PYTORCH: target})


def viewed(setup):
    """Both sides are viewed once, off the clock."""
    data = setup.data
    for count in (5000, 64 * KIB, 300_000, MIB - 1):
        gpu, scratch = data.gpu[:count], data.scratch[:count]
        for name, dst, src in (
            ("pageable to GPU", scratch, data.host[:count]),
            ("GPU to pageable", torch.zeros(count, dtype=torch.uint8), gpu),
            ("pinned to GPU", scratch, data.pinned[:count]),
            ("GPU to pinned", data.other_pinned[:count], gpu),
            ("within a GPU", scratch, gpu),
        ):
            # There `copy_` only queues its work, so we are given its stream.
            ours = _on_default_stream if dst.is_cuda and src.is_cuda else pd.copyto
            movers = {
                OURS: copying(ours, pd.view(dst), pd.view(src)),
                PYTORCH: copying(torch.Tensor.copy_, dst, src),
            }
            seconds = race(movers, gpu, setup.effort, reset=dst.zero_)
            yield Case(f"copyto of views, {count:,} bytes {name}", count, seconds, {PYTORCH: 1})


def _on_default_stream(dst, src):
    pd.copyto(dst, src, stream=0)


def batch(setup):
    expected, sources = setup.data.rows(2000, 16 * KIB)
    movers = {
        OURS: lambda: pdt.to(sources, "cuda"),
        PYTORCH: lambda: [it.to("cuda", non_blocking=True) for it in sources],
    }
    seconds = race(movers, expected, _longer(setup))
    yield Case("to, 2,000 tensors of 16 KiB", expected.nbytes, seconds, {PYTORCH: 4})


def batch_copies(setup):
    """Into tensors that were allocated in turn, and into ones with gaps and in no order."""
    pd.warm_up()
    for tensors, size in ((2000, 16 * KIB), (250, 256 * KIB), (2000, 512)):
        expected, sources = setup.data.rows(tensors, size)
        pool = [torch.empty_like(it, device="cuda") for it in 3 * sources]
        layouts = {"": pool[:tensors], ", scattered": random.Random(0).sample(pool[::2], tensors)}
        for layout, dsts in layouts.items():
            name = f"copyto, {tensors:,} tensors of {size_name(size)}{layout}"
            movers = {
                OURS: copying(pdt.copyto, dsts, sources),
                PYTORCH: copying(_loop, dsts, sources),
            }

            def reset(dsts=dsts):
                torch._foreach_zero_(dsts)

            blocking = {"PyTorch, blocking": copying(_blocking_loop, dsts, sources)}
            seconds = race(movers | blocking, expected, _longer(setup), reset=reset)
            yield Case(name, expected.nbytes, seconds, {PYTORCH: 5 if size == 16 * KIB else 1})
            seconds = beside_products(movers, expected, reset)
            yield Case(f"{name}, busy", expected.nbytes, seconds, {PYTORCH: 1})


def _loop(dsts, srcs):
    for dst, src in zip(dsts, srcs, strict=True):
        dst.copy_(src, non_blocking=True)


def _blocking_loop(dsts, srcs):
    for dst, src in zip(dsts, srcs, strict=True):
        dst.copy_(src)


def _longer(setup):
    return Effort(2 * setup.effort.seconds, setup.effort.least)


ROWS = [small_staged, sizes, viewed, batch, batch_copies]
