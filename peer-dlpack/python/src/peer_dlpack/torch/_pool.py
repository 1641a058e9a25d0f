"""A PyTorch memory pool that named peers, other processes and NCCL can reach."""

import ctypes
import functools
import threading
from collections.abc import Iterable
from typing import Any

import torch

from peer_dlpack import _native
from peer_dlpack.torch._device import HOST, Device, ordinal


class _Pool(torch.cuda.MemPool):  # type: ignore[misc]
    """PyTorch frees nothing of a pool until it has ended, so a trim puts another in its place.

    One that has ended stands for its successor, for a program that still holds it.
    """

    def __init__(self, gpu: int) -> None:
        with torch.cuda.device(gpu):
            super().__init__(_allocator().allocator())
        self._gpu = gpu
        _keep_for_good(self)

    @property
    def id(self) -> Any:
        return super(_Pool, _pools[self._gpu]).id

    def use_count(self) -> int:
        return int(super(_Pool, _pools[self._gpu]).use_count())


_pools: dict[int, _Pool] = {}
_lock = threading.Lock()


def _keep_for_good(value: object) -> None:
    # PyTorch crashes if the allocator goes before a pool, or a pool after CUDA or after its end.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


@functools.cache
def _allocator() -> Any:
    allocator = torch.cuda.memory.CUDAPluggableAllocator(
        _native.__file__, "peer_dlpack_alloc", "peer_dlpack_free"
    )
    _keep_for_good(allocator)
    return allocator


def _gpus(*devices: Device) -> list[int]:
    gpus = [ordinal(device) for device in devices]
    if HOST in gpus:
        raise ValueError("a memory pool's device and peers must be GPUs, not the host")
    return gpus


def mem_pool(device: Device = "cuda", peers: Iterable[Device] = ()) -> torch.cuda.MemPool:
    """The pool of `device`, for `torch.cuda.use_mem_pool`, with `peers` able to reach its memory.

    Its tensors are shared with no copy, and NCCL registers them as symmetric windows. Each GPU has
    one. Peers are added and never removed. Each peer's link is proved first. If one is missing or
    broken, the error says so and nothing changes.
    """
    gpu, *accessors = _gpus(device, *peers)
    with _lock:
        _native.torch_share_pool(gpu, accessors)
        if gpu not in _pools:
            _pools[gpu] = _Pool(gpu)
        return _pools[gpu]


def trim_mem_pool(device: Device = "cuda") -> None:
    """Give back the memory of `device`'s pool that no tensor uses. It waits for the GPU.

    No other thread may enter `use_mem_pool` meanwhile. Deregister the pool from NCCL first, and
    afterwards register what `mem_pool` returns then.
    """
    (gpu,) = _gpus(device)
    with _lock:
        if (pool := _pools.get(gpu)) is None:
            return
        # Dropped tensors may wait in the release queue.
        _native.synchronize()
        has_memory = bool(pool.snapshot())
        if pool.use_count() > 1:
            raise RuntimeError(
                f"the pool of cuda:{gpu} is in use; leave `use_mem_pool` and drop its graphs first"
            )
        if has_memory:
            ended, _pools[gpu] = pool.id, _Pool(gpu)
            torch._C._cuda_releasePool(gpu, ended)
        torch.cuda.empty_cache()
