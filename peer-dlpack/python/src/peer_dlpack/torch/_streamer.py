"""The streamed weights of a module: their stores, and the ring that they share."""

import dataclasses
import functools
import threading
import warnings
import weakref

import torch

from peer_dlpack._native import TorchPrefetcher
from peer_dlpack.torch._storage import bytes_of, guard
from peer_dlpack.torch._to import to


class Streamer:
    """The streamed weights of one module."""

    def __init__(
        self,
        stores: list[torch.Tensor],
        ring: torch.Tensor,
        has_budget: bool,
        pin_limit: int | None,
    ) -> None:
        self.prefetcher = TorchPrefetcher(stores, ring, pin_limit)
        self.device, self.has_budget = ring.device, has_budget
        # None once it is closed.
        self.ring: torch.UntypedStorage | None = ring.untyped_storage()
        self.lock = threading.RLock()
        # The weights whose address was asked for, so a foreign kernel may have written them.
        self.exposed: set[int] = set()
        # What may still be replaced before a warning: enough for a router that a model converts.
        self._unreported_bytes = sum(len(it) for it in stores) // 16
        # The storages through which the GPU sees the pinned stores.
        self.mapped: list[torch.UntypedStorage] = []
        alive = weakref.ref(self)
        for store in stores:
            guard(store.untyped_storage(), lambda: getattr(alive(), "ring", None) is not None)

    def adopt(self, value: torch.Tensor) -> "Weight":
        """A weight that stays where `value` is, in place of one that streamed."""
        self._unreported_bytes -= value.nbytes if value.device == self.device else 0
        if self._unreported_bytes < 0 and self.ring is not None:
            warnings.warn(
                "offloaded weights whose data is replaced stay on the GPU, outside the budget; "
                "convert the module before offload(), and update it in place",
                stacklevel=3,
            )
        return Weight(self, None, bytes_of(value.untyped_storage()), True, True, True)

    def close(self) -> None:
        with self.lock:
            self.ring = None
            # A plain tensor that was given a weight's `.data` would otherwise fault the GPU.
            message = "this tensor shared an offloaded weight before remove(); take it again"
            while self.mapped:
                torch._C._set_storage_data_ptr_access_error_msg(self.mapped.pop()._cdata, message)
            self.prefetcher.close()


@dataclasses.dataclass(eq=False)
class Weight:
    """Bytes that stream as one."""

    streamer: Streamer
    # None if it does not stream: its store is then what operations use.
    index: int | None
    store: torch.Tensor
    # Whether kernels can read the store, whether they can write it, and whether anything can.
    is_reached: bool
    is_reached_writable: bool
    is_writable: bool

    @functools.cached_property
    def storage(self) -> torch.UntypedStorage:
        """The store as the GPU sees it, so that code which bypasses the dispatcher is right too."""
        if self.index is None:
            return self.store.untyped_storage()
        address = self.store.data_ptr() if self.is_reached else 0
        device, size = self.streamer.device, len(self.store)
        storage = torch._C._construct_storage_from_data_pointer(address, device, size)
        if self.is_reached:
            self.streamer.mapped.append(storage)
        else:
            torch._C._set_throw_on_mutable_data_ptr(over(storage, 0, self.store))
        return storage

    @property
    def has_address(self) -> bool:
        return self.index is None or (self.is_reached and self.streamer.ring is not None)

    @functools.cached_property
    def stored(self) -> torch.UntypedStorage:
        """Its own part of the store's storage."""
        start = self.store.storage_offset()
        return self.store.untyped_storage()[start : start + len(self.store)]

    def outside_ring(self, together: list["Weight"], is_written: bool) -> torch.UntypedStorage:
        """Where an operation finds it if the ring has no room for all that stream `together`."""
        streamer = self.streamer
        if self.index is None:
            return self.storage
        if streamer.ring is None:
            if is_written:
                raise RuntimeError("this tensor stood for a weight before remove(); take it again")
        elif self.is_reached_writable if is_written else self.is_reached:
            return self.storage
        elif streamer.has_budget or is_written:
            needed = sum(len(it.store) + 512 for it in together)
            raise RuntimeError(
                f"the budget is too small: one operation needs {needed} bytes of weights at once, "
                f"but {streamer.ring.nbytes()} bytes of the budget are for streaming"
            )
        return to(self.store, streamer.device, copy=True).untyped_storage()


def over(storage: torch.UntypedStorage, start: int, like: torch.Tensor) -> torch.Tensor:
    """A plain tensor with the dtype and layout of `like`, from the byte `start` of `storage`."""
    empty = torch.empty(0, dtype=like.dtype, device=storage.device)
    return empty.set_(storage, start // like.itemsize, like.shape, like.stride())
