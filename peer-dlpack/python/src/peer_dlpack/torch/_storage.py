"""Keeps PyTorch from freeing the memory under a storage that is pinned.

Holding a storage does not hold its memory, which resizing and sharing replace. The driver would
then copy the old pages for whichever tensor gets their address next.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from peer_dlpack._native import torch_stays_pinned

_REPLACING = ("resize_", "_share_fd_cpu_", "_share_filename_cpu_")


def bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def guard(storage: torch.UntypedStorage, is_in_use: Callable[[], bool] = lambda: False) -> None:
    """Makes its own methods unpin it before they replace its memory, or else refuse."""
    if storage.device.type == "cpu" and not storage.is_shared():
        for name in _REPLACING:
            # By address, since a storage that holds itself is freed only by the collector.
            setattr(storage, name, functools.partial(_replace, storage._cdata, name, is_in_use))


def guard_pinned(tensor: torch.Tensor) -> None:
    """Also stops `Tensor.resize_`. Only an export to NumPy does that, and for good."""
    storage = tensor.untyped_storage()
    guard(storage)
    with contextlib.suppress(RuntimeError):
        bytes_of(storage).numpy()


def _replace(address: int, name: str, is_in_use: Callable[[], bool], *arguments: Any) -> Any:
    storage = torch.UntypedStorage._new_with_weak_ptr(address)
    if is_in_use() or torch_stays_pinned(storage.data_ptr(), storage.nbytes()):
        raise RuntimeError(
            "cannot resize or share memory that is pinned or offloaded; do that before pin() or "
            "offload(), or use a clone"
        )
    return getattr(torch.UntypedStorage, name)(storage, *arguments)
