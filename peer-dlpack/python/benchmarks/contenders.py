"""How we, the link and each peer make the three main moves."""

import functools
import importlib
import os

import torch
from measure import GIB, MIB, Effort, Prepared, on_host, race, random_bytes

import peer_dlpack.torch as pdt

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

OURS, LINK, PYTORCH = "peer-dlpack", "link", "PyTorch"
BOUNCE = "PyTorch, pinned bounce"
UP, DOWN, DUPLEX = "up", "down", "link, both ways at once"


@functools.cache
def optional(name):
    try:
        return importlib.import_module(name)
    except ImportError as error:
        print(f"{name} is left out: {error}", flush=True)
        return None


class Data:
    """The same random bytes on the GPU and in pageable and pinned memory, made once and sliced."""

    def __init__(self):
        self.gpu = random_bytes(GIB)
        self.scratch = torch.empty_like(self.gpu)

    @functools.cached_property
    def host(self):
        return on_host(self.gpu)

    @functools.cached_property
    def pinned(self):
        return on_host(self.gpu, pinned=True)

    @functools.cached_property
    def other_pinned(self):
        return torch.empty(GIB, dtype=torch.uint8, pin_memory=True)

    def rows(self, count, size):
        """Rows on the GPU, and a pageable tensor of its own for each."""
        rows = self.gpu[: count * size].view(count, -1)
        return rows, [row.clone() for row in rows.cpu()]

    def link(self, count):
        """Raw pinned copies: up, down, and both at once on two streams."""
        gpu, pinned, scratch = self.gpu[:count], self.pinned[:count], self.scratch[:count]
        landing, side = self.other_pinned[:count], torch.cuda.Stream()

        def both():
            with torch.cuda.stream(side):
                landing.copy_(gpu, non_blocking=True)
            return scratch.copy_(pinned, non_blocking=True)

        return {
            UP: lambda: scratch.copy_(pinned, non_blocking=True),
            DOWN: lambda: landing.copy_(gpu, non_blocking=True),
            DUPLEX: both,
        }

    def race_with_link(self, movers, directions, count, effort, **options):
        """The link takes its turns among the movers, as its rate drifts on a shared host."""
        link = self.link(count)
        movers = movers | {name: link[name] for name in directions}
        seconds = race(movers, self.gpu[:count], effort, **options)
        one_way = [seconds.pop(name) for name in directions if name != DUPLEX]
        return seconds | {LINK: max(one_way)}


def link_seconds(count, *, is_upload=True):
    gpu = random_bytes(min(count, GIB))
    host = on_host(gpu, pinned=True)
    dst, src = (gpu, host) if is_upload else (host, gpu)
    seconds = race({LINK: lambda: dst.copy_(src, non_blocking=True)}, gpu.clone(), Effort())
    return seconds[LINK] * count / len(gpu)


def _peers(effort, count, others, pytorch, cupy, jax):
    """Each peer is a function from its module to its move."""
    if not effort.slow_peers:
        return {PYTORCH: pytorch} if count <= 16 * MIB else {}
    peers = {PYTORCH: pytorch}
    for name, prepare in (("CuPy", cupy), ("JAX", jax)):
        if others and prepare and (module := optional(name.lower())):
            peers[name] = prepare(module)
    return peers


def upload(data, count, effort, *, others=True):
    host = data.host[:count]
    array = host.numpy()
    return {OURS: lambda: pdt.to(host, "cuda")} | _peers(
        effort,
        count,
        others,
        lambda: host.to("cuda"),
        lambda cupy: lambda: cupy.asarray(array),
        lambda jax: lambda: jax.device_put(array).block_until_ready(),
    )


def download(data, count, effort, *, others=True):
    gpu = data.gpu[:count]

    def by_jax(jax):
        # JAX keeps an array's host copy, so each run needs a new array over the same memory.
        return Prepared(lambda: jax.numpy.from_dlpack(gpu).block_until_ready(), jax.device_get)

    return {OURS: lambda: pdt.to(gpu, "cpu")} | _peers(
        effort,
        count,
        others,
        lambda: gpu.to("cpu"),
        lambda cupy: cupy.from_dlpack(gpu).get,
        by_jax,
    )


def staged(data, count, effort, *, others=True):
    gpu = data.gpu[:count]

    def by_cupy(cupy):
        array = cupy.from_dlpack(gpu)
        return lambda: cupy.asarray(array.get())

    return {
        OURS: lambda: pdt.to(gpu, "cuda", route="staged"),
        BOUNCE: lambda: gpu.to("cpu", non_blocking=True).to("cuda", non_blocking=True),
    } | _peers(effort, count, others, lambda: gpu.cpu().cuda(), by_cupy, None)


DIRECTIONS = {upload: (UP,), download: (DOWN,), staged: (UP, DOWN, DUPLEX)}
